"""The values that a mask selects, as the masked transforms find them."""

from functx._masked import call_and_choose


def select(outputs, mask):
    """`out[..., *mask]` for each leaf of `outputs`."""
    chosen, values, _ = call_and_choose(lambda: outputs, mask, has_aux=False, prune=False)
    return chosen.tree(values)
