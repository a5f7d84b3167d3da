"""A partition of entries by their ids, and the scatter under every reduction."""

from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from functx._core.guards import checked
from functx._core.log import log_slow_path
from functx._torch.questions import is_plain

How: TypeAlias = Literal["sum", "amax", "amin", "prod"]

SMALL = 2**13  # With fewer elements, a call's time goes to Python and not to its kernels.
_LARGE = 2**16
LONG_ROW = 16  # From this length on, torch's kernels take a row at a time.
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
    complaint: str = "the id {value} is outside range({0})"
    by_rules: bool = False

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


def _has_short_rows(x: Tensor, segments: Segments) -> bool:
    table = segments.dim == 0 and segments.ids.ndim == 1 and x.is_cpu and x.is_contiguous()
    return table and is_plain(x) and segments.size <= len(x) < x.numel() < LONG_ROW * len(x)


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
