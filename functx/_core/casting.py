"""Changing a tensor's type, for calls so small that a microsecond counts."""

import torch
from torch import Tensor


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without the cost of that call where it would do nothing."""
    return x if x.dtype == dtype else x.to(dtype)
