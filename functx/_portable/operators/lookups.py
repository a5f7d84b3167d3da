"""Operators that fetch values by position: embeddings, resampling and unpooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.dtypes import accumulation_dtype
from functx._portable.rules import (
    always,
    beyond_one_reverse_pass,
    differentiated,
    differentiates,
    looks_inside,
    replaces,
    widened,
)
from functx._torch.intercepting import is_watched

# Older kernels have no second derivative, which plain autograd may ask for later.
_GRID_FAULT = differentiated if torch.__version__ < "2.13" else beyond_one_reverse_pass

looks_inside(F.embedding_bag, F.max_unpool1d, F.max_unpool2d, F.max_unpool3d, when=differentiated)
looks_inside(F.grid_sample, when=_GRID_FAULT)

_BAG_MODES = ("sum", "mean", "max")
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@replaces(F.embedding, when=always, only=lambda *_, sparse=False, **__: sparse)
def _sparse_embedding(*args: Any, **kwargs: Any) -> Tensor:
    """No transform carries a sparse gradient."""
    return F.embedding(*args, **{**kwargs, "sparse": False})


def _has_true_derivative(
    weight: Tensor, indices: Any, offsets: Any, scale_grad_by_freq: bool = False, *_: Any, **__: Any
) -> bool:
    return not scale_grad_by_freq


@differentiates("embedding_bag", when=differentiated, only=_has_true_derivative)
def _embedding_bag(
    _: Any,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor]:
    count = len(offsets) - include_last_offset
    positions = torch.arange(len(indices), dtype=offsets.dtype, device=offsets.device)
    bags = torch.searchsorted(offsets.contiguous(), positions, right=True) - 1
    if padding_idx is not None:
        bags = torch.where(indices == padding_idx % len(weight), count, bags)  # a spare bag
    rows = widened(F.embedding(indices, weight))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    empty = rows.new_zeros(count + 1, rows.shape[1])
    sizes = empty[:, :1].index_add(0, bags, torch.ones_like(rows[:, :1]))
    if _BAG_MODES[mode] == "max":
        largest = (empty - math.inf).scatter_reduce(0, bags[:, None].expand_as(rows), rows, "amax")
        return (torch.where(sizes > 0, largest, 0)[:count],)
    sums = empty.index_add(0, bags, rows)
    return ((sums / sizes.clamp(min=1) if _BAG_MODES[mode] == "mean" else sums)[:count],)


@differentiates("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", when=_GRID_FAULT)
def _grid_sample(
    value: Tensor,
    input: Tensor,
    grid: Tensor,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Tensor:
    """A weighted sum of the pixels around each point. The weights are a product over the axes."""
    points = grid.flatten(1, -2)  # [N, P, axes], the last axis of the image first
    pixels = torch.zeros_like(points[..., :1], dtype=torch.int64)
    weights = torch.ones_like(points[..., :1])
    for size, x in zip(input.shape[2:], points.unbind(-1)[::-1], strict=True):
        x = (x + 1) * (size - 1) / 2 if align_corners else ((x + 1) * size - 1) / 2
        if interpolation_mode == _BICUBIC:
            at, shares = _taps(x[..., None], interpolation_mode)
            at = _padded(at, size, padding_mode, align_corners).round()
        else:
            x = _padded(x, size, padding_mode, align_corners)
            at, shares = _taps(x[..., None], interpolation_mode)
        inside = (at >= 0) & (at < size)
        at, shares = torch.where(inside, at, 0).long(), torch.where(inside, shares, 0)
        pixels = (pixels[..., None] * size + at[..., None, :]).flatten(2)
        weights = (weights[..., None] * shares[..., None, :]).flatten(2)
    around = input.flatten(2).gather(2, pixels.flatten(1)[:, None].expand(-1, input.shape[1], -1))
    return (around.unflatten(2, weights.shape[1:]) * weights[:, None]).sum(-1).reshape(value.shape)


def _taps(x: Tensor, mode: int) -> tuple[Tensor, Tensor]:
    """The pixels along one axis that are interpolated at `x`, and their weights."""
    if mode == _NEAREST:
        return x.detach().round(), torch.ones_like(x)
    low = x.detach().floor()
    t = x - low
    if mode == _BILINEAR:
        return low + torch.arange(2, device=x.device), torch.cat([1 - t, t], -1)
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]  # Keys' kernel, with a = -0.75
    far = [((-0.75 * d + 3.75) * d - 6) * d + 3 for d in (1 + t, 2 - t)]
    return low + torch.arange(-1, 3, device=x.device), torch.cat([far[0], *near, far[1]], -1)


def _padded(x: Tensor, size: int, mode: int, align_corners: bool) -> Tensor:
    if mode == _REFLECTION and size > 1:
        start, span = (0, size - 1) if align_corners else (-0.5, size)
        x = start + span - ((x - start) % (2 * span) - span).abs()
    return x if mode == _ZEROS else F.hardtanh(x, 0, size - 1)


@differentiates("max_unpool2d", "max_unpool3d", when=differentiated)
def _max_unpool(
    value: Tensor, input: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any, **__: Any
) -> Tensor:
    start = -len(output_size)
    zeros = torch.zeros_like(value.flatten(start))
    return zeros.scatter_add(-1, indices.flatten(start), input.flatten(start)).reshape(value.shape)


def _is_nearest_and_uneven(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **_: Any
) -> bool:
    given = size if scale_factor is None else scale_factor
    # Sparsity detection keeps the kernel, so that a pattern covers the pixels of both roundings.
    if not mode.startswith("nearest") or given is None or is_watched():
        return False
    extents = input.shape[2:]
    each = given if isinstance(given, list | tuple) else [given] * len(extents)
    units = extents if scale_factor is None else [1] * len(extents)
    return any(x % unit != 0 for x, unit in zip(each, units, strict=False))


@differentiates(F.interpolate, when=differentiated, only=_is_nearest_and_uneven)
def _nearest(_: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """At some sizes the backward kernel rounds to other pixels than the forward one.

    The rounding also follows the dtype, so the coordinates are interpolated in that of the input.
    """
    like = {"dtype": accumulation_dtype(input.dtype), "device": input.device}
    grid = torch.meshgrid([torch.arange(n, **like) for n in input.shape[2:]], indexing="ij")  # type: ignore[call-overload]
    sources = F.interpolate(torch.stack(grid)[None], *args, **kwargs)[0].long()
    index: tuple[Any, ...] = (..., *sources.unbind())
    return input[index]
