"""A partition of entries by their ids, and torch's scatter over it."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from functx._core.guards import checked
from functx._core.log import log_slow_path
from functx._torch.running import outside_transforms
from functx._torch.wrappers import whole_batch

Names: TypeAlias = tuple[str, str]  # what a public function calls its ids, and their number

SMALL = 2**13  # With fewer elements, a call's time goes to Python and not to its kernels.


class Segments(NamedTuple):
    """A partition of the entries along `dim` into `size` segments."""

    ids: Tensor  # 1-D, or shaped like the data
    size: int
    dim: int
    by_rules: bool = False  # whether at most plain reverse mode runs, so that a `Rule` may be used
    names: Names = ("ids", "num_segments")

    def scatter(self, x: Tensor, how: str = "sum", start: float = 0) -> Tensor:
        """torch's own scatter reduction, whose derivatives are right only for a sum."""
        ids, size, dim, by_rules, _ = self
        shape = self.shape(x, size)
        try:
            if how != "sum":
                x = x if by_rules else x.detach()  # A rule runs under `no_grad`.
                return _scatter_reduce(x.new_full(shape, start), dim, self.expanded(x), x, how)
            if not by_rules:
                return x.new_zeros(()).expand(shape).scatter_add(dim, self.expanded(x), x)
            if dim == 0 and ids.ndim == 1 and x.numel() < SMALL and not x.requires_grad:
                return x.new_zeros(*shape).index_add_(0, ids, x)
            return x.new_zeros(*shape).scatter_add_(dim, self.expanded(x), x)
        except (RuntimeError, IndexError):
            self.checked()
            raise

    def add_to(self, total: Tensor, x: Tensor) -> None:
        """`total += scatter(x)`."""
        try:
            total.scatter_add_(self.dim, self.expanded(x), x)
        except (RuntimeError, IndexError):
            self.checked()
            raise

    def checked(self, unless: Tensor | None = None) -> Tensor:
        """`ids`, if all are in range, apart from those that `unless` marks."""
        bad = (self.ids < 0) | (self.ids >= self.size)
        message = (
            f"{self.names[0]} holds the id {{value}}, which is outside range({{0}}); ids must be "
            f"at least 0 and below {self.names[1]}, or equal to ignore_index"
        )
        bad = bad if unless is None else bad & ~unless
        return checked(self.ids, bad, self.ids, message, [self.size], "IndexError")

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


def largest(counts: Tensor, eager: bool = False) -> int:
    """The largest of `counts` in any example of any running `vmap`, or -1 if there are none."""
    if eager:
        return int(counts.max().item()) if counts.numel() else -1
    counts = whole_batch(counts)
    with outside_transforms():
        return largest(counts, eager=True)


def _scatter_reduce(start: Tensor, dim: int, index: Tensor, x: Tensor, how: str) -> Tensor:
    """`scatter_reduce`, also for the types and modes that the device has no kernel for."""
    if not (x.is_cpu or x.is_meta):
        if x.dtype == torch.bool:  # CUDA has no kernel for it.
            return start.byte().scatter_reduce(dim, index, x.byte(), how).bool()
        lacks_int64 = x.dtype == torch.int64 and x.device.type not in ("cuda", "xpu")
        unordered = how == "prod" and torch.are_deterministic_algorithms_enabled()
        if x.is_complex() or lacks_int64 or unordered:
            log_slow_path("%s of %s segments must go to the CPU from %s", how, x.dtype, x.device)
            return start.cpu().scatter_reduce(dim, index.cpu(), x.cpu(), how).to(x.device)
    return start.scatter_reduce(dim, index, x, how)
