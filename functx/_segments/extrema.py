"""The largest and smallest entry of each segment, and where it is."""

import math
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from functx._segments.segments import Segments
from functx._torch.questions import may_be_differentiated, only_autograd
from functx._torch.running import is_traced, running_transforms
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
    return segments.reduce_values(x, which, worst(x.dtype, which))


def extreme(x: Tensor, segments: Segments, which: Which) -> Tensor:
    """The extreme of each segment, with the derivative of the mean of the entries that reach it."""
    top = best(x, segments, which)
    if not may_be_differentiated(x):
        return top
    if _has_few_winners(x, segments):
        return _from_winners_alone(x, segments, top, which)
    if only_autograd(x) and not (x.is_meta or top.isnan().any()):
        return _SharedAmongWinners.apply(x, top, *segments)
    rivals = segments.spread(top)
    lost = _loses(x, rivals, which)
    wins = torch.where(lost, 0, x.new_ones(()))
    offsets = torch.where(lost, 0, _finite(rivals) - x)
    return _mean_of_winners(top, segments.sum(offsets), segments.sum(wins))


def position(x: Tensor, segments: Segments, which: Which) -> Tensor:
    """The first position along `dim` of each extreme, or -1. As in torch, a NaN beats all."""
    x, length = x.detach(), x.shape[segments.dim]
    won = (x == segments.spread(best(x, segments, which))) | x.isnan()
    along = torch.arange(length, device=x.device).view(length, *[1] * (x.ndim - 1 - segments.dim))
    first = segments.reduce_values(torch.where(won, along, length), "amin", length)
    return torch.where(first == length, -1, first)


def _mean_of_winners(top: Tensor, offsets: Tensor, winners: Tensor) -> Tensor:
    """`top` again, bit for bit, from the summed distances of its winners below `_finite(top)`."""
    # Every entry ties with a NaN, and gets a NaN gradient as it does from `amax`.
    share = torch.where(top.isnan(), top, winners.clamp(min=1))
    return torch.where(winners == 0, top, _finite(top) - offsets / share)


def _finite(top: Tensor) -> Tensor:
    return top.nan_to_num(0.0, 0.0, 0.0)


class _SharedAmongWinners(torch.autograd.Function):
    """`top`, which holds no NaN, with the derivative of `extreme` in vectorised passes alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, top: Tensor, ids: Tensor, size: int, dim: int) -> Tensor:
        segments = Segments(ids, size, dim)
        wins = segments.spread(top).eq_(x)  # ones and zeros, as floats
        ctx.save_for_backward(wins, segments.sum(wins).clamp(min=1), ids)
        ctx.layout = size, dim
        return top.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        wins, winners, ids = ctx.saved_tensors
        shares = Segments(ids, *ctx.layout).spread(cotangent / winners)
        # This is `where(wins > 0, shares, 0)`. A product would give the losers 0 × inf.
        return torch.ops.aten.threshold_backward(shares, wins, 0), *[None] * 4


def _has_few_winners(x: Tensor, segments: Segments) -> bool:
    """Whether segments are long on average, and a shape may depend on the values."""
    return (
        not is_traced()
        and x.shape[segments.dim] >= _BLOCK * segments.size
        and x.numel() > 0
        and not (x.is_meta or is_batched(x) or is_batched(segments.ids))
        and all(transform.kind != "Functionalize" for transform in running_transforms())
    )


def _from_winners_alone(x: Tensor, segments: Segments, top: Tensor, which: Which) -> Tensor:
    """`extreme`, differentiated through only the entries that reach `top`."""
    flat, top_of = x.flatten(), top.flatten()
    at = _contenders(flat.detach(), top_of, which)
    if at is None:
        at = _winners(x, segments, top, which)

    length, inner = x.shape[segments.dim], math.prod(x.shape[segments.dim + 1 :])
    ids = segments.ids[at // inner % length] if segments.ids.ndim == 1 else segments.ids.take(at)
    bins = (at // (length * inner) * segments.size + ids) * inner + at % inner
    won = ~_loses(flat.detach()[at], top_of[bins], which)
    winners = Segments(bins[won], top.numel(), 0)
    offsets = winners.spread(_finite(top_of)) - flat.gather(0, at[won])
    return _mean_of_winners(top_of, winners.sum(offsets), winners.counts(1)).view(top.shape)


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
    lost = segments.spread(top).contiguous()
    if running_transforms():  # Not every transform has a rule for comparing in place.
        lost = _loses(x, lost, which).contiguous()
    else:  # With a float result the comparison is vectorised.
        lost = lost.gt_(x.detach()) if which == "amax" else lost.lt_(x.detach())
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
