"""Padding a tensor along any dims, and taking the padding off again."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from functx._core.dtypes import accumulation_dtype
from functx._core.memory import check_fits
from functx._patches.geometry import Axis, padded_shape
from functx._torch.questions import may_be_differentiated


def pad(x: Tensor, axes: Sequence[Axis], mode: str) -> Tensor:
    """`F.pad`, along any dims and for any dtype."""
    axes = [axis for axis in axes if axis.padded != axis.extent]
    if not axes:
        return x
    check_extents_fit(x.shape, axes, x, "the padded tensor", "use less padding, or a smaller input")
    if mode != "constant":
        for axis in axes:
            x = take(x, axis.dim, axis.sources(mode, x.device))
        return x
    margins = [0] * (2 * x.ndim)
    for axis in axes:
        at = 2 * (x.ndim - 1 - axis.dim)
        margins[at], margins[at + 1] = axis.before, axis.after
    return F.pad(x, margins)


def check_extents_fit(
    shape: Sequence[int], axes: Sequence[Axis], like: Tensor, what: str, fix: str
) -> None:
    """Refuse a tensor `like` another, of `shape` with its `axes` padded, that cannot be held."""
    needed = math.prod(padded_shape(shape, axes)) * like.element_size()
    check_fits(needed, like.device, what, fix, [like])


def crop(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """`x` without its padding."""
    for axis in axes:
        if axis.padded != axis.extent:
            x = x.narrow(axis.dim, axis.before, axis.extent)
    return x


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`, whose batched backward pass the compiler gets wrong."""
    return x[(slice(None),) * dim + (index,)]


def widened(x: Tensor) -> Tensor:
    """`x` in the type in which its gradient is to be summed."""
    return x.to(accumulation_dtype(x.dtype)) if may_be_differentiated(x) else x
