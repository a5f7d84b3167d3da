"""The product of each segment, with derivatives that hold at zeros."""

from typing import Any

import torch
from torch import Tensor

from functx._segments.segments import Segments
from functx._torch.questions import may_be_differentiated, only_autograd
from functx._torch.running import is_traced, outside_transforms
from functx._torch.wrappers import whole_batch


def product(x: Tensor, segments: Segments) -> Tensor:
    """1 for an empty segment."""
    if not may_be_differentiated(x):
        return segments.reduce_values(x, "prod", 1)
    if only_autograd(x) and not x.is_meta:
        y = segments.reduce_values(x, "prod", 1)
        if (y.isfinite() & (y.abs() >= torch.finfo(y.dtype).tiny)).all():
            return _Divisible.apply(x, y, *segments)
    return _by_pairs(x, segments)


class _Divisible(torch.autograd.Function):
    """Products that are neither 0 nor infinite, so that each cofactor is a quotient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, ids: Tensor, size: int, dim: int) -> Tensor:
        y = y.clone()
        ctx.save_for_backward(x, y, ids)
        ctx.layout = size, dim
        return y

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        x, y, ids = ctx.saved_tensors
        segments = Segments(ids, *ctx.layout)
        return segments.spread(cotangent) * (segments.spread(y) / x).conj(), *[None] * 4


def _by_pairs(x: Tensor, segments: Segments) -> Tensor:
    """A tree of multiplications, since any formula that divides by an entry fails at a zero."""
    dim, length = segments.dim, x.shape[segments.dim]
    if length == 0:
        return segments.sum(x) + 1
    ids, order = segments.aligned(segments.ids, x.ndim).sort(dim=dim, stable=True)
    x = x.gather(dim, order.expand(x.shape))
    counts = segments.counts(x.ndim)
    starts = counts.cumsum(dim) - counts
    along = torch.arange(length, device=x.device).view(length, *[1] * (x.ndim - 1 - dim))
    rank, count = along - starts.gather(dim, ids), counts.gather(dim, ids)

    # After each round, an entry whose rank is a multiple of `2 * gap` holds the product of that
    # many entries from itself on. Masking both sides keeps an `inf` out of other derivatives.
    gap, longest = 1, _longest(counts, length)
    while gap < longest:
        joins = (rank & (2 * gap - 1) == 0) & (rank + gap < count)
        x = torch.where(joins, x * torch.where(joins, x.roll(-gap, dim), 1), x)
        gap *= 2
    shape = [segments.size if d == dim else extent for d, extent in enumerate(x.shape)]
    return torch.where(counts == 0, 1, x.gather(dim, starts.clamp(max=length - 1).expand(shape)))


def _longest(counts: Tensor, length: int) -> int:
    """A bound on the length of any segment of the whole batch."""
    if is_traced() or counts.is_meta:
        return length
    counts = whole_batch(counts)
    with outside_transforms():
        return int(counts.max()) if counts.numel() else 0
