"""The mean, variance and standard deviation of each segment."""

import math

import torch
from torch import Tensor

from functx._segments.extrema import best
from functx._segments.segments import Segments
from functx._segments.sums import lengths, spread, summed


def mean(x: Tensor, segments: Segments) -> Tensor:
    """0 for an empty segment."""
    return summed(x, segments) / lengths(segments, x.ndim).clamp(min=1)


def variance(x: Tensor, segments: Segments, correction: float) -> Tensor:
    """0 for a segment of at most `correction` entries."""
    if x.is_complex():
        return variance(x.real, segments, correction) + variance(x.imag, segments, correction)
    counts, top = lengths(segments, x.ndim), best(x, segments)
    short = too_short(counts, correction)
    undefined = (top == -math.inf) & ~short
    # Measured from one of its own entries, a segment loses no digits to a large mean, and a
    # constant one has a spread of exactly 0.
    x = torch.where(spread(short | undefined, segments), 0, x - spread(top, segments))
    deviations = x - spread(summed(x, segments) / counts.clamp(min=1), segments)
    freedom = torch.where(short, 1, counts.to(x.dtype) - correction)
    return torch.where(undefined, math.nan, summed(deviations * deviations, segments) / freedom)


def deviation(x: Tensor, segments: Segments, correction: float) -> Tensor:
    """The root of `variance`, with a derivative of 0 where that is 0."""
    # Dividing by a power of two is exact, and keeps the squares from overflowing or vanishing.
    largest = best(x.abs(), segments)
    tiny = torch.finfo(largest.dtype).tiny
    unit = largest.log2().nan_to_num(0, 0, 0).floor().exp2().clamp(tiny, 1 / tiny)
    squared = variance(x / spread(unit, segments), segments, correction)
    flat = squared == 0
    return unit * torch.where(flat, 0, torch.where(flat, 1, squared).sqrt())


def too_short(counts: Tensor, correction: float) -> Tensor:
    """Which segments have no variance."""
    return counts <= math.floor(max(correction, 0))
