"""The two linear maps under every reduction: summing into segments, and spreading back out."""

import torch
from torch import Tensor

from functx._segments import kernels
from functx._segments.rules import Rule
from functx._segments.segments import SMALL, Segments


def summed(x: Tensor, segments: Segments) -> Tensor:
    """`[..., N, ...] -> [..., size, ...]`."""
    pays = segments.by_rules and (torch.compiler.is_compiling() or x.numel() >= SMALL)
    return _SUM.apply(x, segments) if pays else segments.scatter(x)


def spread(y: Tensor, segments: Segments) -> Tensor:
    """`[..., size, ...] -> [..., N, ...]`: each entry gets the value of its segment."""
    free = segments.by_rules and not (torch.compiler.is_compiling() or y.requires_grad)
    if free and segments.ids.ndim == 1:
        return kernels.gather(y, segments)
    return y.gather(segments.dim, segments.expanded(y))


def lengths(segments: Segments, ndim: int) -> Tensor:
    """The length of each segment, to broadcast against a result of `ndim` dims."""
    ids = segments.aligned(segments.ids, ndim)
    return summed(ones_for(ids), Segments(ids, *segments[1:]))


def ones_for(ids: Tensor) -> Tensor:
    """Ones to count `ids` with. `scatter_add` is fastest where a row of them is really stored."""
    shape = ids.shape
    ones = torch.ones(shape[-1] if shape[-1] <= 2**16 else 1, dtype=torch.int64, device=ids.device)
    return ones if ones.shape == shape else ones.expand(shape)


_SUM = Rule("sum", kernels.scatter, spread)
