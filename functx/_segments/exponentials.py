"""The logsumexp and softmax of each segment."""

import math

import torch
from torch import Tensor

from functx._segments.extrema import best
from functx._segments.rules import Rule
from functx._segments.segments import Segments
from functx._segments.sums import spread, summed

# Within this, `exp` is a normal float32 number, and so is the sum of any count of them.
_MODEST = 40


def logsumexp(x: Tensor, segments: Segments) -> Tensor:
    """`-inf`, with a derivative of 0, for a segment that is empty or holds only `-inf`."""
    top = best(x.real, segments)
    void, shift = top == -math.inf, top.nan_to_num(0.0, 0.0, 0.0)
    total = summed((x - spread(shift, segments)).exp(), segments)
    return torch.where(void, -math.inf, torch.where(void, 1, total).log() + shift)


def softmax(x: Tensor, segments: Segments) -> Tensor:
    """0 throughout a segment that holds only `-inf`."""
    if segments.by_rules:
        return _SOFTMAX.apply(x, segments)
    shift, void = _shift(x, segments)
    terms = (x - spread(shift, segments)).exp()
    return terms / spread(summed(terms, segments) + void, segments)


def _shift(x: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
    """What to subtract in each segment so that `exp` stays in range, and where all is `-inf`."""
    top = best(x, segments)
    void = top == -math.inf
    return torch.where(void, 0, top), void


def _needs_no_shift(x: Tensor) -> bool:
    """One vectorised pass, which can spare the much slower search for each segment's maximum."""
    if not x.is_cpu or x.numel() == 0:
        return False
    low, high = x.aminmax()
    return float(low) >= -_MODEST and float(high) <= _MODEST


def _softmax_in_place(x: Tensor, segments: Segments) -> Tensor:
    if _needs_no_shift(x):
        y = x.contiguous().exp()
        return y.div_(spread(summed(y, segments), segments))
    shift, void = _shift(x, segments)
    y = spread(-shift, segments).add_(x).exp_()
    return y.div_(spread(summed(y, segments) + void, segments))


def _softmax_vjp(cotangent: Tensor, segments: Segments, y: Tensor) -> Tensor:
    weighted = cotangent * y
    totals = spread(summed(weighted, segments), segments)
    if torch.is_grad_enabled() or not segments.by_rules:
        return weighted - y * totals
    return weighted.addcmul_(totals, y, value=-1)


_SOFTMAX = Rule("softmax", _softmax_in_place, _softmax_vjp, reads="y", per_entry=True)
