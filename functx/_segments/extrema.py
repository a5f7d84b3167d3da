"""The largest and smallest entry of each segment, and where it is."""

import math
from functools import partial
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from functx._segments.rules import Rule
from functx._segments.segments import SMALL, Segments
from functx._segments.sums import lengths, spread, summed
from functx._torch.questions import can_read_values, may_be_differentiated
from functx._torch.running import running_transforms
from functx._torch.wrappers import is_batched

Which: TypeAlias = Literal["amax", "amin"]

_BLOCK = 32  # The entries that are ruled out together in the search for winners.


def worst(dtype: torch.dtype, which: Which) -> float:
    """The value that beats no other, which an empty segment gives."""
    if dtype == torch.bool:
        return which == "amin"
    if dtype.is_floating_point:
        return -math.inf if which == "amax" else math.inf
    return torch.iinfo(dtype).min if which == "amax" else torch.iinfo(dtype).max


def best(x: Tensor, segments: Segments, which: Which = "amax") -> Tensor:
    """The extreme of each segment, with no derivative."""
    if segments.by_rules:
        return _EXTREME[which].apply(x.detach(), segments)
    return _values(which, x, segments)


def extreme(x: Tensor, segments: Segments, which: Which) -> Tensor:
    """The extreme of each segment, with the derivative of the mean of the entries that reach it."""
    if segments.by_rules:
        return _EXTREME[which].apply(x, segments)
    top = _values(which, x, segments)
    if not may_be_differentiated(x):
        return top
    if _shapes_may_vary(x, segments.ids) and _has_few_winners(x, segments):
        at, bins = _few_winners(x.detach(), segments, top, which)
        winners = Segments(bins, top.numel(), 0)
        offsets = spread(_finite(top).flatten(), winners) - x.flatten().gather(0, at)
        return _mean_of_winners(
            top.flatten(), summed(offsets, winners), lengths(winners, 1)
        ).view_as(top)
    rivals = spread(top, segments)
    lost = _loses(x, rivals, which)
    wins = torch.where(lost, 0, x.new_ones(()))
    offsets = torch.where(lost, 0, _finite(rivals) - x)
    return _mean_of_winners(top, summed(offsets, segments), summed(wins, segments))


def position(x: Tensor, segments: Segments, which: Which) -> Tensor:
    """The first position along `dim` of each extreme, or -1. As in torch, a NaN beats all."""
    x, length = x.detach(), segments.length()
    won = (x == spread(best(x, segments, which), segments)) | x.isnan()
    dtype = torch.int32 if length < 2**31 else torch.int64  # MPS may lack a minimum of int64.
    along = segments.aligned(torch.arange(length, dtype=dtype, device=x.device), x.ndim)
    first = best(torch.where(won, along, length), segments, "amin").long()
    return torch.where(first >= length, -1, first)


def _values(which: Which, x: Tensor, segments: Segments) -> Tensor:
    return segments.scatter(x, which, worst(x.dtype, which))


def _mean_of_winners(top: Tensor, offsets: Tensor, winners: Tensor) -> Tensor:
    """`top` again, bit for bit, from the summed distances of its winners below `_finite(top)`."""
    return torch.where(winners == 0, top, _finite(top) - offsets / _sharers(top, winners))


def _sharers(top: Tensor, winners: Tensor) -> Tensor:
    """Every entry ties with a NaN, and gets a NaN gradient as it does from `amax`."""
    return torch.where(top.isnan(), top, winners.clamp(min=1))


def _finite(top: Tensor) -> Tensor:
    return top.nan_to_num(0.0, 0.0, 0.0)


def _keep_winners(which: Which, segments: Segments, x: Tensor, top: Tensor) -> tuple[Tensor, ...]:
    """How many share each extreme; and a mask of the winners, or their positions and bins."""
    x, top = x.detach(), top.detach()
    if _has_few_winners(x, segments):
        at, bins = _few_winners(x, segments, top, which)
        return _sharers(top, torch.bincount(bins, minlength=top.numel()).view_as(top)), at, bins
    rivals = spread(top, segments)
    if x.is_cpu and not math.isnan(top.sum()):
        wins = rivals.eq_(x)  # With a float result the comparison is vectorised.
        return summed(wins, segments).clamp_(min=1), wins
    wins = (~_loses(x, rivals, which)).to(x.dtype)
    return _sharers(top, summed(wins, segments)), wins


def _vjp(
    cotangent: Tensor, segments: Segments, sharers: Tensor, wins: Tensor, bins: Tensor | None = None
) -> Tensor:
    shares = cotangent / sharers
    if bins is None:  # This is `where(wins > 0, ...)`. A product would give the losers 0 × inf.
        return torch.ops.aten.threshold_backward(spread(shares, segments), wins, 0)
    shape = segments.shape(shares, segments.length())
    zeros = shares.new_zeros(math.prod(shape))
    return zeros.scatter_(0, wins, shares.reshape(-1).gather(0, bins)).view(shape)


_EXTREME = {
    which: Rule(which, partial(_values, which), _vjp, "xy", partial(_keep_winners, which))
    for which in get_args(Which)
}


def _has_few_winners(x: Tensor, segments: Segments) -> bool:
    """Whether segments are so long, on average, that a list of the winners beats a mask."""
    return x.is_cpu and x.numel() >= SMALL and segments.length() >= _BLOCK * segments.size


def _shapes_may_vary(*tensors: Tensor) -> bool:
    """Whether a shape may depend on the values of `tensors`."""
    if torch.jit.is_tracing() or not can_read_values(*tensors) or any(map(is_batched, tensors)):
        return False
    return all(transform.kind != "Functionalize" for transform in running_transforms())


def _few_winners(x: Tensor, segments: Segments, top: Tensor, which: Which) -> tuple[Tensor, Tensor]:
    """The flat positions in `x` that reach their extreme, and those of the extremes in `top`."""
    flat, top_of = x.flatten(), top.flatten()
    at = _contenders(flat, top_of, which)
    if at is None:
        at = _winners(x, segments, top, which)
    length, inner = segments.length(), math.prod(x.shape[segments.dim + 1 :])
    ids = segments.ids[at // inner % length] if segments.ids.ndim == 1 else segments.ids.take(at)
    bins = (at // (length * inner) * segments.size + ids) * inner + at % inner
    won = ~_loses(flat[at], top_of[bins], which)
    return at[won], bins[won]


def _contenders(flat: Tensor, top: Tensor, which: Which) -> Tensor | None:
    """The positions that reach the weakest extreme of all, or None if a sample shows many.

    They include all winners, and are found without reading the ids.
    """
    bar = top.min() if which == "amax" else top.max()
    sample = flat[:: len(flat) // 2**14 | 1]
    reaching = len(sample) - int(_loses(sample, bar, which).sum())
    return _reaching(flat, bar, which) if 4 * _BLOCK * reaching <= len(sample) else None


def _winners(x: Tensor, segments: Segments, top: Tensor, which: Which) -> Tensor:
    """The flat positions that reach the extreme of their own segment."""
    lost = spread(top, segments).contiguous()
    if segments.by_rules:  # With a float result the comparison is vectorised.
        lost = lost.gt_(x) if which == "amax" else lost.lt_(x)
    else:  # Not every transform has a rule for comparing in place.
        lost = _loses(x, lost, which).contiguous()
    return _reaching(lost.view(-1), 0, "amin")


def _reaching(flat: Tensor, bar: Tensor | int, which: Which) -> Tensor:
    """The few positions that do not lose to `bar`. `nonzero` alone would visit each entry twice."""
    whole = len(flat) // _BLOCK * _BLOCK
    blocks = flat[:whole].view(-1, _BLOCK)
    leaders = blocks.amax(1) if which == "amax" else blocks.amin(1)
    suspects = (~_loses(leaders, bar, which)).nonzero().squeeze(1)
    row, column = (~_loses(blocks.index_select(0, suspects), bar, which)).nonzero().unbind(1)
    rest = (~_loses(flat[whole:], bar, which)).nonzero().squeeze(1)
    return torch.cat([suspects[row] * _BLOCK + column, whole + rest])


def _loses(x: Tensor, rivals: Tensor | int, which: Which) -> Tensor:
    """False at a tie, and wherever either is NaN."""
    return x < rivals if which == "amax" else x > rivals
