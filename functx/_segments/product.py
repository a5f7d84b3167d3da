"""The product of each segment, with derivatives that hold at zeros."""

from typing import NamedTuple

import torch
from torch import Tensor

from functx._core.log import log_slow_path
from functx._segments.rules import Rule
from functx._segments.segments import Segments
from functx._segments.sums import lengths, spread, summed
from functx._torch.questions import can_read_values, may_be_differentiated
from functx._torch.running import outside_transforms
from functx._torch.wrappers import whole_batch


def product(x: Tensor, segments: Segments) -> Tensor:
    """1 for an empty segment."""
    if segments.by_rules:
        return _PRODUCT.apply(x, segments)
    return _by_pairs(x, segments) if may_be_differentiated(x) else _values(x, segments)


def _values(x: Tensor, segments: Segments) -> Tensor:
    return segments.scatter(x, "prod", 1)


def _keep_if_divisible(segments: Segments, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None]:
    if not x.is_meta and (y.isfinite() & (y.abs() >= torch.finfo(y.dtype).tiny)).all():
        return x, y
    log_slow_path("a segment's product is 0 or not finite, so its derivative sorts the ids")
    return x, None


def _vjp(cotangent: Tensor, segments: Segments, x: Tensor, y: Tensor | None) -> Tensor:
    others = _of_the_others(x, segments) if y is None else spread(y, segments) / x
    return spread(cotangent, segments) * others.conj()


_PRODUCT = Rule("prod", _values, _vjp, reads="xy", keep=_keep_if_divisible)


class _Sorted(NamedTuple):
    """The entries in order of their ids, for formulas that multiply neighbours and never divide."""

    x: Tensor
    order: Tensor
    before: Tensor  # how many entries of its segment precede each
    after: Tensor
    gaps: list[int]  # the powers of two below the length of the longest segment


def _sorted(x: Tensor, segments: Segments, counts: Tensor) -> _Sorted:
    dim, longest = segments.dim, segments.length()
    ids, order = segments.aligned(segments.ids, x.ndim).sort(dim=dim, stable=True)
    along = torch.arange(longest, device=x.device).view(longest, *[1] * (x.ndim - 1 - dim))
    before = along - (counts.cumsum(dim) - counts).gather(dim, ids)
    after, order = counts.gather(dim, ids) - 1 - before, order.expand(x.shape)
    if can_read_values(counts):
        counts = whole_batch(counts)
        with outside_transforms():
            longest = int(counts.max()) if counts.numel() else 0
    gaps = [2**power for power in range(63) if 2**power < longest]
    return _Sorted(x.gather(dim, order), order, before, after, gaps)


def _by_pairs(x: Tensor, segments: Segments) -> Tensor:
    """A tree of multiplications, which every transform can differentiate."""
    dim, counts = segments.dim, lengths(segments, x.ndim)
    if segments.length() == 0:
        return summed(x, segments) + 1
    x, _, before, after, gaps = _sorted(x, segments, counts)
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
    x, order, before, after, gaps = _sorted(x, segments, lengths(segments, x.ndim))
    dim, sides = segments.dim, []
    for room, sign in ((before, 1), (after, -1)):
        side = torch.where(room > 0, x.roll(sign, dim), 1)
        for gap in gaps:
            side = side * torch.where(room > gap, side.roll(sign * gap, dim), 1)
        sides.append(side)
    return torch.zeros_like(x).scatter(dim, order, sides[0] * sides[1])
