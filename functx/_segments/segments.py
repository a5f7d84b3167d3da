"""The two linear maps under every reduction: summing into segments, and spreading back out."""

import math
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.memory import on_huge_pages
from functx._torch.questions import only_autograd


class Segments(NamedTuple):
    """A partition of the entries along `dim` into `size` segments.

    `ids` is 1-D or shaped like the data, and lies in `range(size)`.
    """

    ids: Tensor
    size: int
    dim: int

    def sum(self, x: Tensor) -> Tensor:
        """`[..., N, ...] -> [..., size, ...]`."""
        if self.ids.ndim == 1 and only_autograd(x):
            return _Sum.apply(x, self.ids, self.size, self.dim)
        return self._scatter(x)

    def spread(self, y: Tensor) -> Tensor:
        """`[..., size, ...] -> [..., N, ...]`: each entry gets the value of its segment."""
        if self.ids.ndim == 1 and only_autograd(y):
            return _Spread.apply(y, self.ids, self.size, self.dim)
        return y.gather(self.dim, self._index(y))

    def counts(self, ndim: int) -> Tensor:
        """The length of each segment, to broadcast against a result of `ndim` dims."""
        ids = self.aligned(self.ids, ndim)
        return self._replace(ids=ids)._scatter(ones_for(ids))

    def reduce_values(
        self, x: Tensor, how: Literal["amax", "amin", "prod"], start: float
    ) -> Tensor:
        """torch's own scatter reduction, without its faulty derivatives."""
        x = x.detach()
        return x.new_full(self._shape(x, self.size), start).scatter_reduce(
            self.dim, self._index(x), x, how
        )

    def aligned(self, along: Tensor, ndim: int) -> Tensor:
        """`along`, which is shaped like `ids`, with the `ndim` dims of the data."""
        if along.ndim == ndim:
            return along
        return along.view([along.shape[0] if d == self.dim else 1 for d in range(ndim)])

    def _scatter(self, x: Tensor) -> Tensor:
        zeros = x.new_zeros(()).expand(self._shape(x, self.size))
        return zeros.scatter_add(self.dim, self._index(x), x)

    def _index(self, x: Tensor) -> Tensor:
        ids = self.aligned(self.ids, x.ndim)
        return ids.expand(self._shape(x, ids.shape[self.dim]))

    def _shape(self, x: Tensor, extent: int) -> list[int]:
        return [*x.shape[: self.dim], extent, *x.shape[self.dim + 1 :]]


def ones_for(ids: Tensor) -> Tensor:
    """Ones to count `ids` with. `scatter_add` is fastest where a row of them is really stored."""
    stored = ids.shape[-1] if ids.shape[-1] <= 2**16 else 1
    return torch.ones(stored, dtype=torch.int64, device=ids.device).expand(ids.shape)


# Autograd pairs `scatter_add` with `gather` and `index_select` with `index_add`. With 1-D ids the
# faster of each pair is the first, and these two Functions pair those.


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, size: int, dim: int) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.layout = size, dim
        if dim == 0 and _is_table_of_long_rows(x, size):
            return _sum_sorted_rows(x, ids, size)
        return Segments(ids, size, dim)._scatter(x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None, None]:
        return Segments(*ctx.saved_tensors, *ctx.layout).spread(cotangent), None, None, None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, ids: Tensor, size: int, dim: int) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.layout = size, dim
        if type(y) is not Tensor:  # A subclass may not support `out`.
            return y.index_select(dim, ids)
        entries = y.new_empty(Segments(ids, size, dim)._shape(y, len(ids)))
        return torch.index_select(y.contiguous(), dim, ids, out=on_huge_pages(entries))

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None, None]:
        return Segments(*ctx.saved_tensors, *ctx.layout).sum(cotangent), None, None, None


def _is_table_of_long_rows(x: Tensor, size: int) -> bool:
    """Whether torch's radix sort and its vectorised `embedding_bag` both apply."""
    return (
        x.device.type == "cpu"
        and x.dtype == torch.float32
        and x.is_contiguous()
        and x.shape[0] >= 2**15
        and math.prod(x.shape[1:]) >= 16
        and size < 2**31
    )


def _sum_sorted_rows(x: Tensor, ids: Tensor, size: int) -> Tensor:
    """Sum one segment at a time, so that its running total stays in registers."""
    order = ids.int().argsort(stable=True)
    counts = torch.bincount(ids, minlength=size)
    sums = F.embedding_bag(order, x.detach().flatten(1), counts.cumsum(0) - counts, mode="sum")
    return sums.view(size, *x.shape[1:]).detach()  # A Function's output should not be a view.
