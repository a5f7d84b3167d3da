"""Quicker ways to scatter and gather a large tensor on the CPU. None has a derivative."""

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.memory import on_huge_pages
from functx._segments.segments import Segments
from functx._torch.questions import is_plain

_LARGE = 2**16  # elements
LONG_ROW = 16  # From this length on, torch's kernels take a row at a time.
_PARTS = 16  # torch gives a row to one thread, so a long vector is taken as this many.
_BLOCK = 2**19  # elements, which stay in the cache
_PAIRS = {torch.float32: torch.complex64, torch.float64: torch.complex128}


def scatter(x: Tensor, segments: Segments, how: str = "sum", start: float = 0) -> Tensor:
    """`segments.scatter`."""
    if segments.by_rules and x.numel() >= _LARGE and _is_table(x, segments):
        width = x.numel() // len(x)
        if 1 < width < LONG_ROW and segments.size <= len(x) and x.is_contiguous():
            return _by_columns(x, segments, how, start)
        if how == "sum" and width >= LONG_ROW and _suits_sorting(x, segments):
            return _by_sorting(x, segments.ids, segments.size)
    return segments.scatter(x, how, start)


def sum_in_blocks(x: Tensor, segments: Segments, dtype: torch.dtype) -> Tensor:
    """The sums, in the wider `dtype`, to which one block of `x` is converted at a time."""
    ids, size, dim = segments[:3]
    width = max(x.numel() // x.shape[dim], 1)
    if ids.ndim == 1 and 1 < width < LONG_ROW and dim < x.ndim - 1:  # as in `_by_columns`
        columns = sum_in_blocks(x.movedim(dim, -1), segments._replace(dim=x.ndim - 1), dtype)
        return columns.movedim(-1, dim)
    if x.ndim == 1 and len(x) >= max(8 * _PARTS * size, _LARGE):
        (ids, last_ids), (rows, rest) = _in_parts(ids), _in_parts(x)
        total = sum_in_blocks(rows, segments._replace(ids=ids, dim=1), dtype).sum(0)
        segments._replace(ids=last_ids).add_to(total, rest.to(dtype))
        return total
    step = min(max(_BLOCK // width, 1), x.shape[dim])
    total, wide = (x.new_zeros(segments.shape(x, n), dtype=dtype) for n in (size, step))
    for block, own in zip(x.split(step, dim), ids.split(step, min(dim, ids.ndim - 1)), strict=True):
        segments._replace(ids=own).add_to(total, wide.narrow(dim, 0, block.shape[dim]).copy_(block))
    return total


def gather(y: Tensor, segments: Segments) -> Tensor:
    """The value in `y` of each entry's segment, for 1-D ids."""
    ids, dim = segments.ids, segments.dim
    if ids.numel() * y.numel() < _LARGE * segments.size or not is_plain(y):
        return y.index_select(dim, ids)
    entries = on_huge_pages(y.new_empty(segments.shape(y, len(ids))))
    if y.ndim > 1 or not y.is_cpu or torch.get_num_threads() == 1:
        return torch.index_select(y.contiguous(), dim, ids, out=entries)
    (ids, last_ids), (rows, rest) = _in_parts(ids), _in_parts(entries)
    torch.gather(y.expand(_PARTS, -1), 1, ids, out=rows)
    torch.index_select(y, 0, last_ids, out=rest)
    return entries


def _is_table(x: Tensor, segments: Segments) -> bool:
    return segments.dim == 0 and segments.ids.ndim == 1 and x.is_cpu and is_plain(x)


def _in_parts(vector: Tensor) -> tuple[Tensor, Tensor]:
    even = len(vector) // _PARTS * _PARTS
    return vector[:even].view(_PARTS, -1), vector[even:]


def _by_columns(x: Tensor, segments: Segments, how: str, start: float) -> Tensor:
    """torch scatters short rows a column at a time, and gives each thread some of the columns.

    In a transposed result the threads share no cache line. And the sum of two columns takes one
    pass, as the sum of complex numbers.
    """
    rows = x.view(len(x), -1)
    if how == "sum" and x.dtype in _PAIRS and rows.shape[1] % 2 == x.storage_offset() % 2 == 0:
        rows = rows.resolve_neg().view(_PAIRS[x.dtype])
    columns = segments._replace(dim=1).scatter(rows.T, how, start)
    result = x.new_empty(segments.shape(x, segments.size))
    result.view(segments.size, -1).view(rows.dtype).copy_(columns.T)
    return result


def _suits_sorting(x: Tensor, segments: Segments) -> bool:
    """Whether torch's radix sort and its vectorised `embedding_bag` both apply."""
    if not (x.dtype == torch.float32 and x.is_contiguous() and len(x) >= 2**15):
        return False
    low, high = segments.ids.aminmax()
    return 0 <= int(low) <= int(high) < segments.size < 2**31


def _by_sorting(x: Tensor, ids: Tensor, size: int) -> Tensor:
    """Long rows are summed a segment at a time, so that its running total stays in registers."""
    order = ids.to(torch.int16 if size <= 2**15 else torch.int32).argsort(stable=True)
    bounds = F.pad(torch.bincount(ids, minlength=size).cumsum(0), (1, 0))
    rows = x.detach().flatten(1)
    sums = F.embedding_bag(order, rows, bounds, mode="sum", include_last_offset=True)
    return sums.view(size, *x.shape[1:]).detach()  # A Function's output should not be a view.
