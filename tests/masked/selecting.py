"""The values that a mask selects, as the masked transforms find them."""

from functx._masked import choose, take


def select(outputs, mask):
    """`out[..., *mask]` for each leaf of `outputs`."""
    chosen = choose(outputs, mask)
    return chosen.tree([take(choice.leaf, choice.positions) for choice in chosen.choices])
