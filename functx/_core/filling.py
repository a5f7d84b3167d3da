"""The number that pads a result."""

import math
from numbers import Complex, Real
from typing import Any

import torch

from functx._core.checks import describe
from functx._core.dtypes import is_inexact


def as_fill_value(fill_value: Any, dtype: torch.dtype, fix: str = "use another value") -> Any:
    """`fill_value` as a Python number, if a tensor of `dtype` can hold it."""
    # The built-in types come first, as the compiler cannot ask the abstract ones about a symbol.
    if not isinstance(fill_value, int | float | Complex):
        raise TypeError(f"fill_value must be a number, got {describe(fill_value)}")
    value: Any = fill_value
    if not isinstance(fill_value, int | float | Real):
        value = complex(value)
        fits = dtype.is_complex and _in_range(value.real, dtype) and _in_range(value.imag, dtype)
    elif is_inexact(dtype):
        value = float(value)
        fits = _in_range(value, dtype)
    else:
        info = None if dtype == torch.bool else torch.iinfo(dtype)
        low, high = (0, 1) if info is None else (info.min, info.max)
        fits = low <= value <= high and value == int(value)
        value = int(value) if fits else value
    if not fits:
        raise ValueError(f"a {dtype} result cannot hold fill_value={fill_value}; {fix}")
    return value


def _in_range(value: float, dtype: torch.dtype) -> bool:
    return not torch.finfo(dtype).max < abs(value) < math.inf
