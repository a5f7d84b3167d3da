"""The logsumexp and softmax of each segment."""

import math
from typing import Any

import torch
from torch import Tensor

from functx._segments.extrema import best
from functx._segments.segments import Segments
from functx._torch.questions import only_autograd

# Within this, `exp` is a normal float32 number, and so is the sum of any count of them.
_MODEST = 40


def logsumexp(x: Tensor, segments: Segments) -> Tensor:
    """`-inf`, with a derivative of 0, for a segment that is empty or holds only `-inf`."""
    top = best(x.real, segments)
    void, shift = top == -math.inf, top.nan_to_num(0.0, 0.0, 0.0)
    total = segments.sum((x - segments.spread(shift)).exp())
    return torch.where(void, -math.inf, torch.where(void, 1, total).log() + shift)


def softmax(x: Tensor, segments: Segments) -> Tensor:
    """0 throughout a segment that holds only `-inf`."""
    if only_autograd(x):
        return _SoftmaxInPlace.apply(x, *segments)
    shift, void = _shift(x, segments)
    terms = (x - segments.spread(shift)).exp()
    return terms / segments.spread(segments.sum(terms) + void)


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


class _SoftmaxInPlace(torch.autograd.Function):
    """The same in two buffers each way, keeping only the result for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, size: int, dim: int) -> Tensor:
        x, segments = x.detach(), Segments(ids, size, dim)
        if _needs_no_shift(x):
            y = x.contiguous().exp()
            totals = segments.sum(y)
        else:
            shift, void = _shift(x, segments)
            y = segments.spread(-shift).add_(x).exp_()
            totals = segments.sum(y) + void
        y.div_(segments.spread(totals))
        ctx.save_for_backward(y, ids)
        ctx.layout = size, dim
        return y

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        y, ids = ctx.saved_tensors
        segments = Segments(ids, *ctx.layout)
        weighted = cotangent * y
        totals = segments.spread(segments.sum(weighted))
        if torch.is_grad_enabled() or not only_autograd(cotangent):
            return weighted - y * totals, None, None, None
        return weighted.sub_(totals.mul_(y)), None, None, None
