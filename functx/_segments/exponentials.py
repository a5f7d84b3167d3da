"""The logsumexp and softmax of each segment."""

import math
from typing import Any

import torch
from torch import Tensor

from functx._core.tracking import only_autograd
from functx._segments.extrema import best
from functx._segments.segments import Segments


def logsumexp(x: Tensor, segments: Segments) -> Tensor:
    """`-inf`, with a derivative of 0, for a segment that is empty or holds only `-inf`."""
    top = best(x.real, segments)
    void, shift = top == -math.inf, top.nan_to_num(0.0, 0.0, 0.0)
    total = segments.sum((x - segments.spread(shift)).exp())
    return torch.where(void, -math.inf, torch.where(void, 1, total).log() + shift)


def softmax(x: Tensor, segments: Segments) -> Tensor:
    """0 throughout a segment that holds only `-inf`."""
    top = best(x, segments)
    void = top == -math.inf
    shift = torch.where(void, 0, top)
    if only_autograd(x):
        return _SoftmaxInPlace.apply(x, shift, void, *segments)
    terms = (x - segments.spread(shift)).exp()
    return terms / segments.spread(segments.sum(terms) + void)


class _SoftmaxInPlace(torch.autograd.Function):
    """The same in two buffers each way, keeping only the result for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shift: Tensor, void: Tensor, ids: Tensor, size: int, dim: int
    ) -> Tensor:
        segments = Segments(ids, size, dim)
        y = segments.spread(-shift).add_(x).exp_()
        y.div_(segments.spread(segments.sum(y) + void))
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
            return weighted - y * totals, *[None] * 5
        return weighted.sub_(totals.mul_(y)), *[None] * 5
