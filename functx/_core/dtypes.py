"""Kinds of dtype, and changing a tensor's."""

import torch
from torch import Tensor


def is_integer(dtype: torch.dtype) -> bool:
    """Whether `dtype` is an integer type other than bool."""
    return not (is_inexact(dtype) or dtype == torch.bool)


def is_inexact(dtype: torch.dtype) -> bool:
    """Whether tensors of `dtype` can carry derivatives."""
    return dtype.is_floating_point or dtype.is_complex


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which to sum values of `dtype`."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without the cost of that call where it would do nothing."""
    return x if x.dtype == dtype else x.to(dtype)
