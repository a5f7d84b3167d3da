"""The two linear maps under every reduction: summing into segments, and spreading back out."""

import math
from typing import Literal, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.guards import checked
from functx._core.log import log_slow_path
from functx._core.memory import on_huge_pages
from functx._segments.rules import Rule
from functx._torch.questions import is_plain

How: TypeAlias = Literal["sum", "amax", "amin", "prod"]

SMALL = 2**13  # With fewer elements, a call's time goes to Python and not to its kernels.
_LARGE = 2**16
_LONG_ROW = 16  # From this length on, torch's kernels take a row at a time.
_PAIRS = {torch.float32: torch.complex64, torch.float64: torch.complex128}


class Segments(NamedTuple):
    """A partition of the entries along `dim` into `size` segments.

    Attributes:
        ids: 1-D, or shaped like the data.
        complaint: What to say of an id outside `range(size)`. On the CPU, a scatter finds it.
        by_rules: Whether at most plain reverse mode is running, so that a `Rule` may be used.
    """

    ids: Tensor
    size: int
    dim: int
    complaint: str
    by_rules: bool

    def sum(self, x: Tensor) -> Tensor:
        """`[..., N, ...] -> [..., size, ...]`."""
        return _SUM.apply(x, self) if self._pairs_kernels(x) else self.scatter(x)

    def spread(self, y: Tensor) -> Tensor:
        """`[..., size, ...] -> [..., N, ...]`: each entry gets the value of its segment."""
        return _SPREAD.apply(y, self) if self._pairs_kernels(y) else _gather(y, self)

    def counts(self, ndim: int) -> Tensor:
        """The length of each segment, to broadcast against a result of `ndim` dims."""
        ids = self.aligned(self.ids, ndim)
        return Segments(ids, *self[1:]).sum(ones_for(ids))

    def scatter(self, x: Tensor, how: How = "sum", start: float = 0) -> Tensor:
        """torch's own scatter reduction, whose derivatives are right only for a sum."""
        if self.by_rules and x.numel() >= _LARGE and _has_short_rows(x, self):
            return _scatter_by_columns(x, self, how, start)
        shape, index = self.shape(x, self.size), self.expanded(x)
        try:
            if how != "sum":
                return _scatter_reduce(x.new_full(shape, start), self.dim, index, x.detach(), how)
            if self.by_rules:
                return x.new_zeros(*shape).scatter_add_(self.dim, index, x)
            return x.new_zeros(()).expand(shape).scatter_add(self.dim, index, x)
        except (RuntimeError, IndexError):
            self.checked((self.ids < 0) | (self.ids >= self.size))
            raise

    def checked(self, bad: Tensor) -> Tensor:
        """`ids`, unless any is `bad`."""
        return checked(self.ids, bad, self.ids, self.complaint, [self.size], "IndexError")

    def aligned(self, along: Tensor, ndim: int) -> Tensor:
        """`along`, which is shaped like `ids`, with the `ndim` dims of the data."""
        if along.ndim == ndim:
            return along
        return along.view(*[1] * self.dim, along.shape[0], *[1] * (ndim - 1 - self.dim))

    def expanded(self, x: Tensor) -> Tensor:
        """The id of each element of data that has the other extents of `x`."""
        ids = self.ids
        if ids.ndim == x.ndim:
            return ids
        if not self.by_rules:
            return self.aligned(ids, x.ndim).expand(self.shape(x, ids.shape[0]))
        strides = [0] * x.ndim  # The same in one call, which the transforms may not follow.
        strides[self.dim] = ids.stride(0)
        return ids.as_strided(self.shape(x, ids.shape[0]), strides)

    def length(self) -> int:
        """The number of entries."""
        return self.ids.shape[self.dim if self.ids.ndim > 1 else 0]

    def shape(self, x: Tensor, extent: int) -> list[int]:
        shape = list(x.shape)
        shape[self.dim] = extent
        return shape

    def _pairs_kernels(self, x: Tensor) -> bool:
        """Autograd pairs `scatter_add` with `gather`, and `index_select` with `index_add`.

        With 1-D ids the first of each pair is the faster, and two rules pair those.
        """
        if not self.by_rules:
            return False
        if torch.compiler.is_compiling():
            return True
        ids = self.ids
        return ids.ndim == 1 and x.numel() * ids.numel() >= SMALL * x.shape[self.dim]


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
    return torch.index_select(y.contiguous(), segments.dim, segments.ids, out=entries)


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
    if not (rows and math.prod(x.shape[1:]) >= _LONG_ROW):
        return False
    low, high = ids.aminmax()
    return 0 <= int(low) <= int(high) < size < 2**31


_SUM = Rule("sum", _sum_values, lambda cotangent, segments: segments.spread(cotangent))
_SPREAD = Rule(
    "spread", _spread_values, lambda cotangent, segments: segments.sum(cotangent), per_entry=True
)


def _has_short_rows(x: Tensor, segments: Segments) -> bool:
    table = segments.dim == 0 and segments.ids.ndim == 1 and x.is_cpu and x.is_contiguous()
    return table and is_plain(x) and segments.size <= len(x) < x.numel() < _LONG_ROW * len(x)


def _scatter_by_columns(x: Tensor, segments: Segments, how: How, start: float) -> Tensor:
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


def _scatter_reduce(start: Tensor, dim: int, index: Tensor, x: Tensor, how: str) -> Tensor:
    """`scatter_reduce`, also for the types and modes that the device has no kernel for."""
    if x.is_cpu or x.is_meta:
        return start.scatter_reduce(dim, index, x, how)
    if x.dtype == torch.bool:  # CUDA has no kernel for it.
        return start.byte().scatter_reduce(dim, index, x.byte(), how).bool()
    lacks_int64 = x.dtype == torch.int64 and x.device.type not in ("cuda", "xpu")
    unordered = how == "prod" and torch.are_deterministic_algorithms_enabled()
    if x.is_complex() or lacks_int64 or unordered:
        log_slow_path("segments of %s go to the CPU: %s has no such %s", x.dtype, x.device, how)
        return start.cpu().scatter_reduce(dim, index.cpu(), x.cpu(), how).to(x.device)
    return start.scatter_reduce(dim, index, x, how)
