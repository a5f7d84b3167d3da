"""Values that carry no derivative, and that `grad` and `jvp` nevertheless refuse to let go."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from functx._portable.rules import Function, surrounds
from functx._torch.kernels import is_held_elsewhere
from functx._torch.running import in_transform, outside_transforms
from functx._torch.wrappers import is_batched, whole_batch


class NumpyCannotReadError(RuntimeError):
    """A transform batches or tracks the tensor."""


def _is_in_a_transform(_: Sequence[Tensor]) -> bool:
    return in_transform() and not is_compiling()


@surrounds(Tensor.numpy, Tensor.__array__, when=_is_in_a_transform)
def _numpy(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if is_batched(input):
        raise NumpyCannotReadError(
            "NumPy cannot read a tensor that vmap batches; functx.vmap runs such a function on "
            "one sample at a time"
        )
    if input.requires_grad and not kwargs.get("force"):
        raise NumpyCannotReadError("NumPy cannot read a tensor that requires grad; detach it first")
    plain = whole_batch(input)
    with outside_transforms():
        return func(plain, *args, **kwargs)


def _is_an_outside_counter(tensors: Sequence[Tensor]) -> bool:
    """A backward pass would not notice that it had changed, so none may have saved it."""
    x = tensors[0] if len(tensors) == 1 else None
    if x is None or x.dtype != torch.int64 or x.ndim or is_compiling() or not in_transform():
        return False
    return torch.func.debug_unwrap(x) is x and not is_held_elsewhere(x)


@surrounds("add_", when=_is_an_outside_counter)
def _count(func: Function, *args: Any, **kwargs: Any) -> Any:
    """BatchNorm counts its batches. Its kernel writes the running statistics unnoticed."""
    with outside_transforms():
        return func(*args, **kwargs)
