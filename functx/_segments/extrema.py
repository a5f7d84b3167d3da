"""The largest and smallest entry of each segment, and where it is."""

import math
from functools import partial
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from functx._core.dtypes import is_integer
from functx._segments import kernels
from functx._segments.rules import Rule
from functx._segments.segments import SMALL, Segments
from functx._segments.sums import spread, summed
from functx._torch.questions import can_read_values, may_be_differentiated
from functx._torch.running import is_functionalized
from functx._torch.wrappers import is_batched

Which: TypeAlias = Literal["amax", "amin"]

_BLOCK = 32  # The entries that are ruled out together in the search for winners.


def extreme(x: Tensor, segments: Segments, which: Which = "amax") -> Tensor:
    """The extreme of each segment, with the derivative of the mean of the entries that reach it."""
    if segments.by_rules:
        return _EXTREME[which].apply(x, segments)
    top = _values(which, x, segments)
    if not may_be_differentiated(x):
        return top
    shape = top.shape
    if _shapes_may_vary(x, segments.ids) and _has_few_winners(x, segments):
        at, segments = _contenders(x.detach(), segments, top, which)
        x, top = x.flatten().gather(0, at), top.flatten()
    # `top` again, bit for bit, less the mean distance of its winners below it.
    finite, rivals = top.nan_to_num(0.0, 0.0, 0.0), spread(top, segments)
    wins = _wins(x.detach(), rivals)
    winners = summed(wins, segments)
    offsets = summed(torch.where(wins == 0, 0, rivals.nan_to_num(0.0, 0.0, 0.0) - x), segments)
    return torch.where(winners == 0, top, finite - offsets / winners.clamp(min=1)).view(shape)


def best(x: Tensor, segments: Segments, which: Which = "amax") -> Tensor:
    """`extreme`, with no derivative."""
    return (
        extreme(x.detach(), segments, which) if segments.by_rules else _values(which, x, segments)
    )


def position(x: Tensor, segments: Segments, which: Which) -> Tensor:
    """The first position along `dim` of each extreme, or -1. As in torch, a NaN beats all."""
    x, length = x.detach(), segments.length()
    won = (x == spread(best(x, segments, which), segments)) | x.isnan()
    dtype = torch.int32 if length < 2**31 else torch.int64  # MPS may lack a minimum of int64.
    along = segments.aligned(torch.arange(length, dtype=dtype, device=x.device), x.ndim)
    first = best(torch.where(won, along, length), segments, "amin").long()
    return torch.where(first >= length, -1, first)


def _values(which: Which, x: Tensor, segments: Segments) -> Tensor:
    """An empty segment gives the value that beats no other."""
    lowest, highest = (False, True) if x.dtype == torch.bool else (-math.inf, math.inf)
    if is_integer(x.dtype):
        lowest, highest = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    return kernels.scatter(x, segments, which, highest if which == "amin" else lowest)


def _wins(x: Tensor, rivals: Tensor) -> Tensor:
    """1 for a winner and 0 for a loser. All entries of a NaN's segment get NaN, as from `amax`."""
    return torch.where(rivals.isnan(), rivals, x == rivals)


def _keep_winners(which: Which, segments: Segments, x: Tensor, top: Tensor) -> tuple[Tensor, ...]:
    """`_wins` of all entries, or of the `_contenders` with their positions and ids."""
    if _has_few_winners(x, segments):
        at, few = _contenders(x, segments, top, which)
        return _wins(x.take(at), top.take(few.ids)), at, few.ids
    rivals = spread(top, segments)
    quick = x.is_cpu and torch.equal(top, top)  # With no NaN, compare into floats: vectorised.
    return (rivals.eq_(x) if quick else _wins(x, rivals),)


def _vjp(cotangent: Tensor, segments: Segments, wins: Tensor, *contenders: Tensor) -> Tensor:
    if contenders:
        (at, ids), shape = contenders, segments.shape(cotangent, segments.length())
        shares = _vjp(cotangent.reshape(-1), Segments(ids, cotangent.numel(), 0), wins)
        return shares.new_zeros(math.prod(shape)).scatter_(0, at, shares).view(shape)
    shares = spread(cotangent / summed(wins, segments).clamp_(min=1), segments)
    # This is `where(wins <= 0, 0, shares)`. A product would give the losers 0 × inf.
    return torch.ops.aten.threshold_backward(shares, wins, 0)


_EXTREME = {
    which: Rule(which, partial(_values, which), _vjp, "xy", partial(_keep_winners, which))
    for which in get_args(Which)
}


def _has_few_winners(x: Tensor, segments: Segments) -> bool:
    """Whether segments are so long, on average, that a list of the winners beats a mask."""
    return x.is_cpu and x.numel() >= SMALL and segments.length() >= _BLOCK * segments.size


def _shapes_may_vary(*tensors: Tensor) -> bool:
    """Whether a shape may depend on the values of `tensors`."""
    if not can_read_values(*tensors) or any(map(is_batched, tensors)):
        return False
    return not is_functionalized()


def _contenders(
    x: Tensor, segments: Segments, top: Tensor, which: Which
) -> tuple[Tensor, Segments]:
    """A few flat positions in `x` that include all winners, and their segments in the flat `top`.

    If a sample shows that few entries reach the weakest extreme of all, no id need be read.
    """
    flat, bar = x.flatten(), top.min() if which == "amax" else top.max()
    sample = flat[:: len(flat) // 2**14 | 1]
    if 4 * _BLOCK * int((~_loses(sample, bar, which)).sum()) <= len(sample):
        at = _reaching(flat, bar, which)
    else:
        rivals = spread(top, segments)
        compare = rivals.gt_ if which == "amax" else rivals.lt_  # Not all transforms have these.
        lost = compare(x) if segments.by_rules else _loses(x, rivals, which)
        at = _reaching(lost.flatten(), 0, "amin")
    length, inner = segments.length(), math.prod(x.shape[segments.dim + 1 :])
    ids = segments.ids[at // inner % length] if segments.ids.ndim == 1 else segments.ids.take(at)
    ids = (at // (length * inner) * segments.size + ids) * inner + at % inner
    return at, Segments(ids, top.numel(), 0)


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
