"""Real factors, such as scales and windows, at the precision of the tensor that they multiply."""

import torch
from torch import Tensor

from functx._core.checks import TensorLike, as_tensor, describe


def factor_dtype(x: Tensor) -> torch.dtype:
    """The real type in which to scale `x`."""
    return torch.float64 if x.dtype in (torch.float64, torch.complex128) else torch.float32


def as_real(value: TensorLike, name: str, like: Tensor) -> Tensor:
    """`value` as a factor for `like`."""
    if isinstance(value, int | float):  # A product lets the compiler keep the number symbolic.
        return torch.ones((), dtype=factor_dtype(like), device=like.device) * value
    tensor = as_tensor(value, name, like.device, like.dtype)
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, got {describe(tensor)}; pass its .real or .abs()")
    return tensor.to(factor_dtype(like))
