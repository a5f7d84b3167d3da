"""The product of each segment, with derivatives that hold at zeros."""

import torch
from torch import Tensor

from functx._core.log import log_slow_path
from functx._segments import kernels
from functx._segments.rules import Rule
from functx._segments.segments import Segments, largest
from functx._segments.sums import lengths, spread, summed
from functx._torch.questions import can_read_values, may_be_differentiated


def product(x: Tensor, segments: Segments) -> Tensor:
    """1 for an empty segment."""
    if segments.by_rules:
        return _PRODUCT.apply(x, segments)
    return _by_pairs(x, segments) if may_be_differentiated(x) else _values(x, segments)


def _values(x: Tensor, segments: Segments) -> Tensor:
    return kernels.scatter(x, segments, "prod", 1)


def _keep_if_divisible(segments: Segments, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None]:
    if not x.is_meta and (y.isfinite() & (y.abs() >= torch.finfo(y.dtype).tiny)).all():
        return x, y
    log_slow_path("a segment's product is 0 or not finite, so its derivative sorts the ids")
    return x, None


def _vjp(cotangent: Tensor, segments: Segments, x: Tensor, y: Tensor | None) -> Tensor:
    others = _of_the_others(x, segments) if y is None else spread(y, segments) / x
    return spread(cotangent, segments) * others.conj()


_PRODUCT = Rule("prod", _values, _vjp, reads="xy", keep=_keep_if_divisible)


def _sorted(segments: Segments, counts: Tensor) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """For formulas that multiply neighbours and never divide: the order that sorts the ids.

    With it come how many entries of its segment lie before and after each in that order, and the
    powers of two below the length of the longest segment.
    """
    dim, length = segments.dim, segments.length()
    ids, order = segments.aligned(segments.ids, counts.ndim).sort(dim=dim, stable=True)
    along = segments.aligned(torch.arange(length, device=ids.device), ids.ndim)
    before = along - (counts.cumsum(dim) - counts).gather(dim, ids)
    longest = largest(counts) if can_read_values(counts) else length
    gaps = [2**power for power in range(63) if 2**power < longest]
    return order, before, counts.gather(dim, ids) - 1 - before, gaps


def _by_pairs(x: Tensor, segments: Segments) -> Tensor:
    """A tree of multiplications, which every transform can differentiate."""
    dim, counts = segments.dim, lengths(segments, x.ndim)
    if segments.length() == 0:
        return summed(x, segments) + 1
    order, before, after, gaps = _sorted(segments, counts)
    x = x.gather(dim, order.expand(x.shape))
    # After each round, an entry at a multiple of `2 * gap` in its segment holds the product of that
    # many entries from itself on. Masking both sides keeps an `inf` out of other derivatives.
    for gap in gaps:
        joins = (before & (2 * gap - 1) == 0) & (after >= gap)
        x = torch.where(joins, x * torch.where(joins, x.roll(-gap, dim), 1), x)
    starts = (counts.cumsum(dim) - counts).clamp(max=segments.length() - 1)
    firsts = x.gather(dim, starts.expand(segments.shape(x, segments.size)))
    return torch.where(counts == 0, 1, firsts)


def _of_the_others(x: Tensor, segments: Segments) -> Tensor:
    """For each entry, the product of those before it in its segment and of those after it."""
    order, before, after, gaps = _sorted(segments, lengths(segments, x.ndim))
    dim, order, sides = segments.dim, order.expand(x.shape), []
    x = x.gather(dim, order)
    for room, sign in ((before, 1), (after, -1)):
        side = torch.where(room > 0, x.roll(sign, dim), 1)
        for gap in gaps:
            side = side * torch.where(room > gap, side.roll(sign * gap, dim), 1)
        sides.append(side)
    return torch.zeros_like(x).scatter(dim, order, sides[0] * sides[1])
