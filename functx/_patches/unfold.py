"""Patches of a tensor, and how often each element is in one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from functx._core.checks import TensorLike, as_tensor
from functx._core.memory import check_fits
from functx._patches.geometry import Axis, Ints, Padding, as_shape, axes_of
from functx._patches.kernels import extract
from functx._patches.numbers import factor_dtype
from functx._patches.padding import pad, widened
from functx._patches.scale_grad import rescaled
from functx._torch.questions import may_be_differentiated


def unfold(
    x: TensorLike,
    /,
    dim: Ints,
    size: Ints,
    step: Ints = 1,
    *,
    dilation: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "constant",
) -> Tensor:
    """Cut `x` into sliding patches along any number of dims.

    This is `x.unfold(d, k, s)` for each dim in turn, after `F.pad`: the positions of the patches
    stay in place and their contents are appended. The result may share memory with `x`.

    Examples:
        >>> unfold(torch.arange(5), 0, 3, 2)
        tensor([[0, 1, 2],
                [2, 3, 4]])
        >>> unfold(torch.ones(8, 3, 32, 32), (2, 3), 5, 2, padding="same").shape
        torch.Size([8, 3, 16, 16, 5, 5])

    Args:
        x: A tensor of any dtype.
        dim: One dim of `x`, or a tuple of different ones.
        size: The elements in a patch. Like the next three, it is one value or one per dim.
        step: The distance between patches.
        dilation: The distance between the elements of a patch.
        padding: An int for both ends, `(before, after)`, `"same"` for `ceil(n / step)` patches, or
            `"cover"` to pad the end until the last element is reached. Pairs are nested when `dim`
            is a tuple.
        padding_mode: `"constant"` (zeros), `"reflect"`, `"replicate"` or `"circular"`.

    Raises:
        IndexError: If a dim is out of range.
        ValueError: If a patch is larger than its padded dim, or another argument is out of range.
    """
    x = as_tensor(x, "x")
    axes = axes_of(x.shape, dim, size, step, dilation, padding, padding_mode)
    # Padding that copies elements sums their gradients.
    wide = widened(x) if padding_mode != "constant" else x
    return extract(pad(wide, axes, padding_mode), axes).to(x.dtype)


def normalized_unfold(
    x: TensorLike,
    /,
    dim: Ints,
    size: Ints,
    step: Ints = 1,
    *,
    dilation: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "constant",
) -> Tensor:
    """`unfold`, with each element's derivative divided by the number of times that it is used.

    This is `unfold(scale_grad(x, 1 / patch_counts(x.shape, ...).clamp(min=1)), ...)`, so a loss on
    the patches weighs all elements alike. The arguments and errors are those of `unfold`.

    Examples:
        >>> loss = lambda x: normalized_unfold(x, 0, 3, 2).square().sum()
        >>> torch.func.grad(loss)(torch.ones(6))
        tensor([2., 2., 2., 2., 2., 0.])
    """
    x = as_tensor(x, "x")
    axes = axes_of(x.shape, dim, size, step, dilation, padding, padding_mode)
    wide = widened(x)
    if may_be_differentiated(x):
        counts = _counts(axes, x.ndim, padding_mode, x.device)
        wide = rescaled(wide, counts.clamp(min=1).to(factor_dtype(x)).reciprocal(), may_alias=True)
    return extract(pad(wide, axes, padding_mode), axes).to(x.dtype)


def patch_counts(
    shape: Sequence[int],
    /,
    dim: Ints,
    size: Ints,
    step: Ints = 1,
    *,
    dilation: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "constant",
    device: torch.device | str | None = None,
) -> Tensor:
    """How many times `unfold` uses each element of a tensor of this `shape`.

    This is the gradient of `unfold(x, ...).sum()`, as int64, with extent 1 along the dims that
    `dim` leaves out. The other arguments and the errors are those of `unfold`.

    Examples:
        >>> patch_counts((4, 6), 1, 3, 2)
        tensor([[1, 1, 2, 1, 1, 0]])
    """
    shape = as_shape(shape)
    axes = axes_of(shape, dim, size, step, dilation, padding, padding_mode)
    return _counts(axes, len(shape), padding_mode, None if device is None else torch.device(device))


def _counts(axes: Sequence[Axis], ndim: int, mode: str, device: torch.device | None) -> Tensor:
    """The outer product of the counts along each axis."""
    counts = torch.ones([1] * ndim, dtype=torch.int64, device=device)
    cells = max([math.prod([axis.extent for axis in axes]), *[axis.padded for axis in axes]])
    check_fits(8 * cells, counts.device, "the counts", "use a smaller shape, or less padding")
    for axis in axes:
        counts = counts * axis.counts(mode, device).view(axis.extent, *[1] * (ndim - 1 - axis.dim))
    return counts
