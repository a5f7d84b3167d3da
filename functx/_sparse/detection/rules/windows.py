"""Pooling and interpolation, in which each output reads a box of the input.

The geometry is one *table* for each spatial dim: `[outputs, K]` positions, with -1 for none.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functx._sparse.detection.rules.moves import kernel_of
from functx._sparse.detection.step import Step, rule
from functx._sparse.setting import check_entries
from functx._torch.operators import name_of

_POOLS = [
    name.format(n)
    for name in [
        "avg_pool{}d",
        "_adaptive_avg_pool{}d",
        "max_pool{}d_with_indices",
        "adaptive_max_pool{}d",
    ]
    for n in (2, 3)
]
_INTERPOLATIONS = [
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
]
_NEAREST = [
    f"{mode}{n}d" for mode in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"
]


def sliding(inputs: Sequence[int], outputs: Sequence[int], *window: Sequence[int]) -> list[Tensor]:
    """The tables of a window's size, stride, padding and dilation, each given once or per dim."""
    per_dim = [list(values) * (len(inputs) // len(values)) for values in window]
    tables = []
    for n, count, size, stride, padding, dilation in zip(inputs, outputs, *per_dim, strict=True):
        table = torch.arange(count)[:, None] * stride + torch.arange(size) * dilation - padding
        tables.append(torch.where((table >= 0) & (table < n), table, -1))
    return tables


def flat_windows(tables: list[Tensor], inputs: Sequence[int]) -> Tensor:
    """One table for all spatial dims, flattened."""
    flat = torch.zeros(1, 1, dtype=torch.int64)
    for table, n in zip(tables, inputs, strict=True):
        outer, inner = flat[:, None, :, None], table[None, :, None, :]
        flat = (
            torch.where((outer < 0) | (inner < 0), -1, outer * n + inner).flatten(2).flatten(0, 1)
        )
    return flat


def _adaptive(n: int, count: int) -> Tensor:
    starts, ends = (
        torch.arange(count) * n // count,
        (torch.arange(1, count + 1) * n + count - 1) // count,
    )
    table = starts[:, None] + torch.arange(n // max(count, 1) + 2)
    return torch.where(table < ends[:, None], table, -1)


def _pool_tables(step: Step, x: Tensor, pooled: Tensor) -> list[Tensor]:
    ndim = 3 if "3d" in name_of(step.op) else 2
    inputs, outputs = x.shape[-ndim:], pooled.shape[-ndim:]
    if "kernel_size" not in step.arguments:
        return list(map(_adaptive, inputs, outputs))
    size, stride, padding = (step.arguments[key] for key in ("kernel_size", "stride", "padding"))
    dilation = step.arguments.get("dilation", [1])
    return sliding(inputs, outputs, size, stride or size, padding, dilation)


def _through(step: Step, x: Tensor, tables: list[Tensor], backward: bool) -> Tensor:
    labels = step.labels(x)
    for dim, table in enumerate(tables, start=-len(tables)):
        outputs, inputs = (table >= 0).nonzero()[:, 0], table[table >= 0]
        sources, targets = (outputs, inputs) if backward else (inputs, outputs)
        labels = step.graph.spread(labels, dim, sources, targets, step.shape[dim])
    return labels


@rule(" ".join(_POOLS))
def pool(step: Step, x: Tensor, *_: Any) -> Tensor:
    tables = _pool_tables(step, x, step.results[0])
    if len(step.results) == 2:  # The maximum may be anywhere in its window.
        taps = flat_windows(tables, x.shape[-len(tables) :])
        taps = torch.where(taps < 0, taps.amax(1, keepdim=True), taps)
        step.options = taps.unflatten(0, step.shape[-len(tables) :])
    return _through(step, x, tables, backward=False)


@rule(" ".join(f"{name}_backward" for name in [*_POOLS, "max_pool2d"]))
def pool_backward(step: Step, grad: Tensor, x: Tensor, *_: Any) -> Tensor:
    tables = _pool_tables(step, x, grad)
    labels = _through(step, grad, tables, backward=True)
    if "indices" in step.arguments:
        moved = _through(step, step.arguments["indices"], tables, backward=True)
        return step.graph.union(labels, moved)
    if "max" in name_of(step.op):  # The kernel finds the maxima again.
        return step.graph.union(labels, step.graph.union_over(step.labels(x)))
    return labels


def _interpolation_tables(
    step: Step, x: Tensor, inputs: Sequence[int], outputs: Sequence[int]
) -> list[Tensor]:
    """Found by interpolating combs along each dim, which gets torch's rounding right.

    The teeth of a comb are so far apart that an output can only see the one nearest to it.
    """
    scales = [value for key, value in step.arguments.items() if key.startswith("scales")]
    corners = step.arguments["align_corners"]
    tables = []
    for dim, (n, count) in enumerate(zip(inputs, outputs, strict=True)):

        def only(value: Any, otherwise: Any, dim: int = dim) -> list[Any]:
            return [value if d == dim else otherwise for d in range(len(inputs))]

        spacing = 1 / scales[dim] if scales[dim] and not corners else n / count
        reach = 6 * math.ceil(spacing) + 4
        period = min(2 * reach + 1, n)
        check_entries(period * max(n, count))
        combs = torch.arange(n) % period == torch.arange(period)[:, None]
        combs = combs.to(x.device, x.dtype).view(period, 1, *only(n, 1))
        seen = kernel_of(step)(combs, only(count, 1), corners, *only(scales[dim], None))
        centres = ((torch.arange(count).double() + 0.5) * spacing).long()
        near = (centres - reach).clamp(0, n - period)[:, None] + torch.arange(period)
        weights = seen.view(period, count).T.cpu().gather(1, near % period)
        # Where the extent stays, the probe is a mere copy, but some kernels apply the scale anyway.
        unsure = n == count and spacing != 1
        tables.append(torch.where((weights != 0) | unsure, near, -1))
    return tables


@rule(" ".join(_INTERPOLATIONS))
def interpolate(step: Step, x: Tensor, *_: Any) -> Tensor:
    tables = _interpolation_tables(step, x, x.shape[2:], step.shape[2:])
    return _through(step, x, tables, backward=False)


@rule(" ".join(f"{name}_backward" for name in _INTERPOLATIONS))
def interpolate_backward(step: Step, grad: Tensor, *_: Any) -> Tensor:
    tables = _interpolation_tables(step, grad, step.shape[2:], grad.shape[2:])
    return _through(step, grad, tables, backward=True)


def _nearest_tables(
    step: Step, x: Tensor, inputs: Sequence[int], outputs: Sequence[int]
) -> list[Tensor]:
    """For each output, the inputs that torch's forward and backward kernels read, in each layout.

    At some sizes these round differently, and evaluating a matrix may run any.
    """
    scales = [value for key, value in step.arguments.items() if key.startswith("scales")]
    forward, dtype = kernel_of(step), torch.promote_types(x.dtype, torch.float32)
    backward = kernel_of(step, suffix="_backward")

    def in_each_layout(image: Tensor) -> list[Tensor]:
        """Channels count as last from four on."""
        image = image.to(x.device, dtype).contiguous()[None]
        return [image[None], torch.stack([image] * 4, -1).movedim(-1, 1)]

    ones = in_each_layout(torch.ones(tuple(outputs)))
    counts = [backward(y, outputs, (*y.shape[:2], *inputs), *scales)[0, 0] for y in ones]
    tables = []
    for dim, (n, count) in enumerate(zip(inputs, outputs, strict=True)):
        ramps = in_each_layout(
            torch.arange(n).view(-1, *[1] * (len(inputs) - 1 - dim)).expand(*inputs)
        )
        read = [forward(y, outputs, *scales)[0, 0].movedim(dim, 0) for y in ramps]
        read = [y.reshape(count, -1)[:, 0].cpu().long() for y in read]
        # Sources rise with the outputs, so it is enough to know how often each is used.
        uses = [y.cpu().long().movedim(dim, 0).reshape(n, -1).sum(1) for y in counts]
        read += [torch.repeat_interleave(y * count // math.prod(outputs)) for y in uses]
        tables.append(torch.stack(read, 1))
    return tables


@rule(" ".join(_NEAREST))
def nearest(step: Step, x: Tensor, *_: Any) -> Tensor:
    return _through(step, x, _nearest_tables(step, x, x.shape[2:], step.shape[2:]), backward=False)


@rule(" ".join(f"{name}_backward" for name in _NEAREST))
def nearest_backward(step: Step, grad: Tensor, *_: Any) -> Tensor:
    tables = _nearest_tables(step, grad, step.shape[2:], grad.shape[2:])
    return _through(step, grad, tables, backward=True)
