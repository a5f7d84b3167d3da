"""The two linear maps under every reduction: summing into segments, and spreading back out."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.memory import on_huge_pages
from functx._segments.rules import Rule
from functx._segments.segments import LONG_ROW, SMALL, Segments
from functx._torch.questions import is_plain


def summed(x: Tensor, segments: Segments) -> Tensor:
    """`[..., N, ...] -> [..., size, ...]`."""
    return _SUM.apply(x, segments) if _pairs_kernels(x, segments) else segments.scatter(x)


def spread(y: Tensor, segments: Segments) -> Tensor:
    """`[..., size, ...] -> [..., N, ...]`: each entry gets the value of its segment."""
    return _SPREAD.apply(y, segments) if _pairs_kernels(y, segments) else _gather(y, segments)


def lengths(segments: Segments, ndim: int) -> Tensor:
    """The length of each segment, to broadcast against a result of `ndim` dims."""
    ids = segments.aligned(segments.ids, ndim)
    return summed(ones_for(ids), Segments(ids, *segments[1:]))


def _pairs_kernels(x: Tensor, segments: Segments) -> bool:
    """Autograd pairs `scatter_add` with `gather`, and `index_select` with `index_add`.

    With 1-D ids the first of each pair is the faster, and two rules pair those.
    """
    ids, _, dim, _, by_rules = segments
    if not by_rules or torch.compiler.is_compiling():
        return by_rules
    return x.numel() * ids.numel() >= SMALL * x.shape[dim] and ids.ndim == 1


def ones_for(ids: Tensor) -> Tensor:
    """Ones to count `ids` with. `scatter_add` is fastest where a row of them is really stored."""
    if ids.numel() < SMALL:
        return torch.ones(ids.shape, dtype=torch.int64, device=ids.device)
    stored = ids.shape[-1] if ids.shape[-1] <= 2**16 else 1
    return torch.ones(stored, dtype=torch.int64, device=ids.device).expand(ids.shape)


def _gather(y: Tensor, segments: Segments) -> Tensor:
    if segments.by_rules and segments.ids.ndim == 1:
        return y.index_select(segments.dim, segments.ids)
    return y.gather(segments.dim, segments.expanded(y))


def _spread_values(y: Tensor, segments: Segments) -> Tensor:
    if segments.ids.ndim > 1 or not is_plain(y):  # A subclass may not support `out`.
        return _gather(y, segments)
    entries = on_huge_pages(y.new_empty(segments.shape(y, segments.length())))
    ids, threads = segments.ids, torch.get_num_threads()
    if y.ndim > 1 or not y.is_cpu or threads == 1 or len(ids) < 4 * SMALL * threads:
        return torch.index_select(y.contiguous(), segments.dim, ids, out=entries)
    # `index_select` of single numbers runs on one thread, and `gather` on one for each row.
    even = len(ids) // threads * threads
    rows = entries[:even].view(threads, -1)
    torch.gather(y.expand(threads, -1), 1, ids[:even].reshape(rows.shape), out=rows)
    torch.index_select(y, 0, ids[even:], out=entries[even:])
    return entries


def _sum_values(x: Tensor, segments: Segments) -> Tensor:
    """Long rows are summed a segment at a time, so that its running total stays in registers."""
    ids, size = segments.ids, segments.size
    if segments.dim != 0 or ids.ndim > 1 or not _suits_sorting(x, ids, size):
        return segments.scatter(x)
    order = ids.int().argsort(stable=True)
    counts = torch.bincount(ids, minlength=size)
    sums = F.embedding_bag(order, x.flatten(1), counts.cumsum(0) - counts, mode="sum")
    return sums.view(size, *x.shape[1:]).detach()  # A Function's output should not be a view.


def _suits_sorting(x: Tensor, ids: Tensor, size: int) -> bool:
    """Whether torch's radix sort and its vectorised `embedding_bag` both apply."""
    rows = x.is_cpu and x.dtype == torch.float32 and x.is_contiguous() and len(x) >= 2**15
    if not (rows and math.prod(x.shape[1:]) >= LONG_ROW):
        return False
    low, high = ids.aminmax()
    return 0 <= int(low) <= int(high) < size < 2**31


_SUM = Rule("sum", _sum_values, spread)
_SPREAD = Rule("spread", _spread_values, summed, per_entry=True)
