"""From patches back to the tensor that they tile."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functx._core.checks import TensorLike, as_tensor, describe
from functx._core.dtypes import accumulation_dtype, cast, is_inexact
from functx._patches.geometry import (
    Axis,
    Ints,
    Padding,
    as_shape,
    axes_of,
    padded_shape,
    patches_shape,
    resolve_dims,
)
from functx._patches.kernels import overlap_add
from functx._patches.padding import check_extents_fit, crop
from functx._patches.windows import Blend, check_window, divided, weights_of
from functx._torch.questions import only_autograd

_SMALL = 2**14
_MOST_REMEMBERED = 256
_CHECKED: dict[tuple[Any, ...], tuple[list[Axis], "_Layout"]] = {}


def fold(
    patches: TensorLike,
    /,
    shape: Sequence[int],
    dim: Ints,
    step: Ints = 1,
    *,
    dilation: Ints = 1,
    padding: Padding = 0,
    reduce: str = "sum",
    window: TensorLike | str | None = None,
) -> Tensor:
    """Put patches back in their places, adding or averaging them where they overlap.

    The sum is the adjoint of zero-padded `unfold`: `vjp(lambda x: unfold(x, ...), x)[1](patches)`.
    The mean is `fold(patches * window) / fold(ones_like(patches) * window)`, or 0 where there is no
    weight, so it inverts `unfold` wherever there is a patch.

    Examples:
        >>> patches = [[1.0, 2.0, 3.0], [7.0, 8.0, 9.0]]
        >>> fold(patches, (5,), 0, 2)
        tensor([ 1.,  2., 10.,  8.,  9.])
        >>> fold(patches, (5,), 0, 2, reduce="mean")
        tensor([1., 2., 5., 8., 9.])

    Args:
        patches: Laid out as `unfold` returns them. The last dims give the size of a patch.
        shape: The whole shape of the result.
        dim: One dim of `shape`, or a tuple of different ones.
        step: As in `unfold`.
        dilation: As in `unfold`.
        padding: As in `unfold`. What lies in the padding is dropped.
        reduce: `"sum"` or `"mean"`. Integers are summed in int64, as by `torch.sum`.
        window: The weights of the mean: `"hann"`, `"gaussian"`, or a tensor shaped like one patch,
            with no negative entry. The named ones are positive everywhere.

    Raises:
        TypeError: For the mean of integers.
        ValueError: If `patches` does not fit `shape`, or `window` is given with `"sum"`.
    """
    if not isinstance(reduce, str) or reduce not in ("sum", "mean"):
        raise ValueError(f'reduce must be "sum" or "mean", got {describe(reduce)}')
    if window is not None and reduce == "sum":
        raise ValueError('window weights a mean, but reduce is "sum"; pass reduce="mean"')
    patches = as_tensor(patches, "patches")
    if not is_inexact(patches.dtype):
        if reduce == "mean":
            raise TypeError(f'reduce="mean" needs floats, got {describe(patches)}; use .float()')
        patches = patches.long()
    geometry = shape, dim, step, dilation, padding
    if only_autograd(patches) and patches.numel() < _SMALL:
        axes, layout = _remembered(patches, geometry)
    else:
        axes, layout = _checked_axes(patches, *geometry), None
    if window is not None:
        check_window(window, [axis.size for axis in axes])

    if reduce == "sum":
        x = crop(overlap_add(patches, axes) if layout is None else layout.add(patches), axes)
    elif layout is None:
        blend = Blend(window, axes, patches)
        x = blend.mean(blend.summed(patches, axes))
    else:
        weights = weights_of(window, axes, patches).expand(patches.shape)
        x = crop(divided(layout.add(patches * weights), layout.add(weights), window), axes)
    return cast(x, patches.dtype).contiguous()


def _checked_axes(
    patches: Tensor, shape: Sequence[int], dim: Ints, step: Ints, dilation: Ints, padding: Padding
) -> list[Axis]:
    shape = as_shape(shape)
    dims = resolve_dims(dim, len(shape), of="shape")
    if patches.ndim != len(shape) + len(dims):
        raise ValueError(
            f"patches must have {len(shape) + len(dims)} dims, those of shape {tuple(shape)} and "
            f"one more for each in dim={dim}, got {describe(patches)}; pass the whole shape"
        )
    axes = axes_of(shape, dim, list(patches.shape[len(shape) :]), step, dilation, padding)
    if list(patches.shape) != (wanted := patches_shape(shape, axes)):
        raise ValueError(
            f"patches must have shape {tuple(wanted)} to tile shape {tuple(shape)}, got "
            f"{describe(patches)}; pass the step, dilation and padding that unfold was given"
        )
    check_extents_fit(shape, axes, patches, "the result", "use a smaller shape and step")
    return axes


class _Layout(NamedTuple):
    """The padded shape of a small result, and the strides that view it as patches."""

    extents: list[int]
    strides: tuple[int, ...]

    def add(self, patches: Tensor) -> Tensor:
        """`overlap_add` in the fewest calls: one scatter, through an index of every element."""
        count, flat = math.prod(self.extents), patches.flatten()
        index = torch.arange(count, device=flat.device).as_strided(patches.shape, self.strides)
        flat = cast(flat, accumulation_dtype(flat.dtype))
        return flat.new_zeros(count).scatter_add(0, index.flatten(), flat).view(self.extents)


def _remembered(patches: Tensor, geometry: tuple[Any, ...]) -> tuple[list[Axis], _Layout | None]:
    """The checks of a small call cost many times its sum, so each geometry is checked once."""
    key = patches.shape, repr(geometry)  # As a tuple, it would take True and 1.0 for 1.
    if (known := _CHECKED.get(key)) is not None:
        return known
    axes = _checked_axes(patches, *geometry)
    extents = padded_shape(patches.shape[: patches.ndim - len(axes)], axes)
    if math.prod(extents) >= 4 * _SMALL:
        return axes, None
    strides = [math.prod(extents[d + 1 :]) for d in range(len(extents))]
    for axis in axes:
        strides.append(strides[axis.dim] * axis.dilation)
        strides[axis.dim] *= axis.step
    if len(_CHECKED) >= _MOST_REMEMBERED:
        _CHECKED.clear()
    known = _CHECKED[key] = axes, _Layout(extents, tuple(strides))
    return known
