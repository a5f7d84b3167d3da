"""Operators that fetch values by position: embeddings, resampling and unpooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.dtypes import accumulation_dtype, cast
from functx._core.guards import checked
from functx._portable.rules import (
    always,
    beyond_one_reverse_pass,
    differentiated,
    differentiates,
    looks_inside,
    may_be_batched,
    replaces,
    transformed,
    widened,
)
from functx._torch.running import in_forward_ad

# Older kernels have no second derivative, which plain autograd may ask for later.
_GRID_FAULT = differentiated if torch.__version__ < "2.13" else beyond_one_reverse_pass

looks_inside(F.embedding, F.embedding_bag, when=always)
looks_inside(F.max_unpool1d, F.max_unpool2d, F.max_unpool3d, when=differentiated)
looks_inside(F.grid_sample, when=_GRID_FAULT)

_SUM, _MEAN, _MAX = range(3)
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _needs_mending(
    weight: Tensor, ids: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> bool:
    return sparse or (padding >= 0 and _forgets_padding(weight))


def _forgets_padding(weight: Tensor) -> bool:
    """Forward mode moves the row at `padding_idx`, and so does `vmap` in all tables but one."""
    return in_forward_ad() or may_be_batched([weight])


@replaces("embedding", when=always, only=_needs_mending)
def _embedding(
    weight: Tensor, ids: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Tensor:
    """No transform carries a sparse gradient."""
    rows = torch.embedding(weight, ids, padding, by_frequency)
    if padding >= 0 and _forgets_padding(weight):
        return torch.where((ids == padding)[..., None], rows.detach(), rows)
    return rows


def _has_true_derivative(
    weight: Tensor, indices: Any, offsets: Any, scale_grad_by_freq: bool = False, *_: Any, **__: Any
) -> bool:
    return not scale_grad_by_freq


@replaces("embedding_bag", when=transformed, only=_has_true_derivative)
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """Like the kernel, it also returns each id's bag, the bags' sizes and the winners' ids."""
    count, end = len(offsets) - include_last_offset, len(indices)
    misplaced = torch.cat([offsets[:1] != 0, offsets[1:] > end])
    message = "offsets must start at 0 and end by {0}, the number of ids, got {value}"
    offsets = checked(offsets, misplaced, offsets, message, [end])
    positions = torch.arange(end, dtype=offsets.dtype, device=offsets.device)
    bags = torch.searchsorted(offsets.contiguous(), positions, right=True) - 1
    if padding_idx is not None:
        bags = torch.where(indices == padding_idx % len(weight), count, bags)  # a spare bag
    rows = widened(F.embedding(indices, weight))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
    shape, winners = (count + 1, rows.shape[1]), sizes
    if mode == _MAX:
        wins = _is_first_largest(rows.detach(), bags, shape)
        rows = torch.where(wins, rows, 0)
        winners = indices.new_zeros(shape).index_add(0, bags, wins * indices[:, None])
    result = rows.new_zeros(shape).index_add(0, bags, rows)
    result = result / sizes[:, None].clamp(min=1) if mode == _MEAN else result
    return cast(result[:count], weight.dtype), bags, sizes[:count], winners[:count]


def _is_first_largest(rows: Tensor, bags: Tensor, shape: tuple[int, int]) -> Tensor:
    """Of the entries that tie for a bag's maximum, torch gives the first the whole gradient."""
    index = bags[:, None].expand_as(rows)
    largest = rows.new_full(shape, -math.inf).scatter_reduce(0, index, rows, "amax")
    positions = torch.arange(len(rows), device=rows.device)[:, None]
    tied = torch.where((rows == largest[bags]) | rows.isnan(), positions, len(rows))
    return positions == tied.new_full(shape, len(rows)).scatter_reduce(0, index, tied, "amin")[bags]


@differentiates("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", when=_GRID_FAULT)
def _grid_sample(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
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
    return (torch.unflatten(around, 2, weights.shape[1:]) * weights[:, None]).sum(-1)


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
    input: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any, **__: Any
) -> Tensor:
    """Of the values that go to one pixel the last stays, but torch gives each a derivative."""
    values, pixels = input.flatten(-len(output_size)), indices.flatten(-len(output_size))
    order = torch.arange(values.shape[-1], device=pixels.device).expand_as(pixels)
    shape = (*values.shape[:-1], math.prod(output_size))
    last = pixels.new_zeros(shape).scatter_reduce(-1, pixels, order, "amax").gather(-1, pixels)
    return values.new_zeros(shape).scatter_add(-1, pixels, torch.where(last == order, values, 0))


def _is_nearest_and_uneven(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **_: Any
) -> bool:
    given = size if scale_factor is None else scale_factor
    if not mode.startswith("nearest") or given is None:
        return False
    extents = input.shape[2:]
    each = given if isinstance(given, list | tuple) else [given] * len(extents)
    units = extents if scale_factor is None else [1] * len(extents)
    return any(x % unit != 0 for x, unit in zip(each, units, strict=False))


@differentiates(F.interpolate, when=differentiated, only=_is_nearest_and_uneven)
def _nearest(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """At some sizes the backward kernel rounds to other pixels than the forward one.

    The rounding also follows the dtype and the layout, so the coordinates are interpolated in those
    of the input. Channels count as last from four on.
    """
    like: Any = {"dtype": accumulation_dtype(input.dtype), "device": input.device}
    grid = torch.meshgrid([torch.arange(n, **like) for n in input.shape[2:]], indexing="ij")
    if input.shape[1] > 3 and input.movedim(1, -1).is_contiguous():
        coordinates = torch.stack([*grid, *grid, *grid, *grid][:4], -1)[None].movedim(-1, 1)
    else:
        coordinates = torch.stack(grid)[None]
    sources = F.interpolate(coordinates, *args, **kwargs)[0, : len(grid)].long()
    index: tuple[Any, ...] = (..., *sources.unbind())
    return input[index]
