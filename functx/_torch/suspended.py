"""Tensors of transforms that are suspended, as all are in the `forward` of a custom Function.

A transform that starts there counts its levels from 1 again, and would take them for its own.
"""

from collections.abc import Callable, Container

from torch import Tensor
from torch._C import _functorch


def without_suspended(
    x: Tensor, known: Container[Tensor], replace: Callable[[Tensor], Tensor], depth: int = -1
) -> Tensor:
    """`x`, with `replace` applied to the tensor of a suspended transform that it is or batches.

    A wrapper is suspended if no running transform can have made it, or if it is among `known`. No
    public call gives a wrapper's level, or puts another tensor under a `vmap`'s wrapper.
    """
    if x in known:
        return replace(x)
    outlived = _functorch.is_dead_tensor_wrapper(x)  # type: ignore[attr-defined]
    if outlived or not _functorch.is_functorch_wrapped_tensor(x):
        return x
    level = _functorch.maybe_get_level(x)
    if level > (_functorch.get_dynamic_layer_stack_depth() if depth < 0 else depth):
        return replace(x)
    if not _functorch.is_batchedtensor(x):
        return x
    inner = _functorch.get_unwrapped(x)
    new = without_suspended(inner, known, replace, level - 1)
    return (
        x if new is inner else _functorch._add_batch_dim(new, _functorch.maybe_get_bdim(x), level)
    )
