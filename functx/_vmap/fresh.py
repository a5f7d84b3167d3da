"""Tensors that `f` makes, such as `torch.zeros(3)`, and then fills with a sample's values.

`vmap` refuses that write, as all samples would share the tensor. So `f` starts again, and each
tensor that has the same *maker*, a function and a dtype, is made once for each sample.
"""

from typing import Any

from torch import Tensor

from functx._portable import PortableKernels
from functx._torch.calls import tensors_in
from functx._torch.constants import only_inlined
from functx._torch.substituting import batched_by_all
from functx._torch.wrappers import storage_id


def is_fresh(result: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the result of a call has memory of its own."""
    own = storage_id(result)
    return all(storage_id(x) != own for x in tensors_in(args, kwargs))


def batched_as(marker: Tensor, x: Tensor) -> Tensor:
    """A copy of `x` for each sample of the `vmap`s that batch `marker`."""
    return marker.new_empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)


class BatchingFresh(PortableKernels):
    """Does the same with known `makers`, for a checkpoint that runs a part of `f` again."""

    def __init__(self, makers: set[Any]) -> None:
        super().__init__()
        self.makers = makers

    def again(self) -> PortableKernels:
        return BatchingFresh(self.makers)

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        is_made = isinstance(result, Tensor) and (func, result.dtype) in self.makers
        if is_made and is_fresh(result, args, kwargs or {}):
            return batched_as(batched_by_all(), result)
        return result
