"""The two linear maps under every reduction: summing into segments, and spreading back out.

A scatter adds entries one after another, where `torch.sum` adds them in a tree. Long segments of
float32 are therefore added in float64.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from functx._core.devices import widest_float
from functx._segments import kernels
from functx._segments.rules import Rule
from functx._segments.segments import SMALL, Segments, largest
from functx._torch.constants import while_tracing
from functx._torch.questions import can_read_values, is_plain, may_be_differentiated

_LONG = 2**10  # A running float32 total of more entries than this loses more than two digits.
_DOUBLES = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def summed(x: Tensor, segments: Segments) -> Tensor:
    """`[..., N, ...] -> [..., size, ...]`."""
    if segments.by_rules and (torch.compiler.is_compiling() or x.numel() >= SMALL):
        return _SUM.apply(x, segments)
    if _needs_doubles(x, segments):
        return _in_doubles(Segments.scatter, x, segments)
    return segments.scatter(x)


def spread(y: Tensor, segments: Segments) -> Tensor:
    """`[..., size, ...] -> [..., N, ...]`: each entry gets the value of its segment."""
    free = segments.by_rules and not (torch.compiler.is_compiling() or y.requires_grad)
    if free and segments.ids.ndim == 1:
        return kernels.gather(y, segments)
    if may_be_differentiated(y) and _needs_doubles(y, segments):  # The backward pass is a sum.
        return _in_doubles(_gather, y, segments)
    return _gather(segments, y)


def _gather(segments: Segments, y: Tensor) -> Tensor:
    return y.gather(segments.dim, segments.expanded(y))


def _needs_doubles(x: Tensor, segments: Segments) -> bool:
    """Whether a segment may be too long to add up in the type of `x`, one entry after another."""
    if x.dtype not in _DOUBLES:
        return False
    if not can_read_values(x, segments.ids):
        return _widest_float(x.device) == torch.float64
    if x.is_cpu and segments.length() <= _LONG:  # Elsewhere, the kernels do not depend on sizes.
        return False
    width = x.numel() // max(x.shape[segments.dim], 1) if segments.ids.ndim == 1 else 1
    counting_pays = width >= kernels.LONG_ROW or widest_float(x.device) != torch.float64
    along_ids = segments._replace(dim=0) if segments.ids.ndim == 1 else segments
    return not counting_pays or largest(lengths(along_ids, segments.ids.ndim)) > _LONG


_widest_float = while_tracing(lambda device: widest_float(device))


def _in_doubles(f: Callable[[Segments, Tensor], Tensor], x: Tensor, segments: Segments) -> Tensor:
    device = x.device if _widest_float(x.device) == torch.float64 else "cpu"
    wide = x.to(device).to(_DOUBLES[x.dtype])
    return f(segments._replace(ids=segments.ids.to(device)), wide).to(x.dtype).to(x.device)


def _sum_by_rule(x: Tensor, segments: Segments) -> Tensor:
    if not _needs_doubles(x, segments):
        return kernels.scatter(x, segments)
    if x.is_cpu and is_plain(x):
        total = kernels.sum_in_blocks(x, segments, _DOUBLES[x.dtype])
        return total.to(x.dtype, memory_format=torch.contiguous_format)
    return _in_doubles(Segments.scatter, x, segments)


def lengths(segments: Segments, ndim: int) -> Tensor:
    """The length of each segment, to broadcast against a result of `ndim` dims."""
    ids = segments.aligned(segments.ids, ndim)
    return summed(ones_for(ids), Segments(ids, *segments[1:]))


def ones_for(ids: Tensor) -> Tensor:
    """Ones to count `ids` with. `scatter_add` is fastest where a row of them is really stored."""
    shape = ids.shape
    ones = torch.ones(shape[-1] if shape[-1] <= 2**16 else 1, dtype=torch.int64, device=ids.device)
    return ones if ones.shape == shape else ones.expand(shape)


_SUM = Rule("sum", _sum_by_rule, spread)
