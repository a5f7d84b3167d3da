"""Labels, their unions, and the sets of outputs that they stand for.

A union of different live labels is a new label that only records its parts. The sets are worked
out at the end, for the labels that reached the inputs, and each is dropped after its last use.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array, vstack
from torch import Tensor

from functx._sparse import setting
from functx._sparse.setting import check_entries

# Labels are int64 tensors on the CPU. Each of these outranks the one before it in a union.
FIXED, VARYING, FIRST_LIVE = 0, 1, 2

Array: TypeAlias = np.ndarray[Any, Any]


def is_live(labels: Tensor) -> bool:
    """Whether any of `labels` follows the seed."""
    return highest(labels) >= FIRST_LIVE


def highest(labels: Tensor) -> int:
    """The label that outranks the others. It is `FIXED` only if all are."""
    return int(labels.max()) if labels.numel() else FIXED


class Graph:
    """The live labels of one detection."""

    def __init__(self) -> None:
        self._outputs = 0
        self._size = FIRST_LIVE
        self._depths = np.zeros(FIRST_LIVE, np.int32)  # the longest chain of unions below a label
        self._edges: list[Array] = []  # each [2, count]: a union, and one of its parts

    def seed(self, outputs: int) -> Tensor:
        """The first live labels, one for each output."""
        self._outputs, self._size = outputs, FIRST_LIVE + outputs
        self._depths = np.zeros(self._size, np.int32)
        return torch.arange(FIRST_LIVE, self._size, device="cpu")

    def union(self, first: Tensor, *others: Tensor) -> Tensor:
        """The union element by element, with broadcasting."""
        for other in others:
            low, first = torch.minimum(first, other), torch.maximum(first, other)
            if is_live(low):
                new = (low >= FIRST_LIVE) & (low != first)
                parts = torch.cat([low[new], first[new]])
                count = len(parts) // 2
                first[new] = self._join(parts, torch.arange(count).repeat(2), count)
        return first

    def union_by(self, labels: Tensor, groups: Tensor, count: int) -> Tensor:
        """`[count]`, the union of the labels in each group. An empty group is `FIXED`."""
        labels, groups = (x.flatten() for x in torch.broadcast_tensors(labels, groups))
        high = labels.new_zeros(count).scatter_reduce_(0, groups, labels, "amax")
        if is_live(high):
            live = labels >= FIRST_LIVE
            labels, groups = labels[live], groups[live]
            new = high.scatter_reduce(0, groups, labels, "amin") != high
            inside = new[groups]
            ranks = new.cumsum(0) - 1
            high[new] = self._join(labels[inside], ranks[groups[inside]], int(new.sum()))
        return high

    def union_over(self, labels: Tensor, dims: Sequence[int] | None = None) -> Tensor:
        """The union along `dims`, which are kept with extent 1; by default of all, as 0-d."""
        if labels.ndim == 0:
            return labels
        if dims is None:
            return self.union_over(labels, range(labels.ndim)).reshape(())
        dims = [dim % labels.ndim for dim in dims]
        shape = [1 if dim in dims else size for dim, size in enumerate(labels.shape)]
        if dims and labels.numel() and not is_live(labels):
            return labels.amax(dims, keepdim=True)
        return self.union_by(labels, positions(shape), math.prod(shape)).view(shape)

    def spread(
        self, labels: Tensor, dim: int, sources: Tensor, targets: Tensor, size: int
    ) -> Tensor:
        """Send the slice at each of `sources` along `dim` to its target, among `size` slices."""
        labels = labels.movedim(dim, 0)
        rest = math.prod(labels.shape[1:])
        check_entries(len(sources) * rest)
        groups = targets[:, None] * rest + torch.arange(rest)
        sent = labels.reshape(len(labels), rest)[sources]
        return (
            self.union_by(sent, groups, size * rest).view(size, *labels.shape[1:]).movedim(0, dim)
        )

    def sets(self, labels: Tensor) -> csr_array:
        """`[len(labels), outputs]`, the outputs that each label stands for."""
        wanted = labels.numpy()
        unions, parts = np.concatenate([np.zeros((2, 0), np.int32), *self._edges], axis=1)
        edges = csr_array((np.ones(len(parts), bool), (unions, parts)), (self._size, self._size))
        depths = self._depths[: self._size]
        order = np.argsort(depths, kind="stable")
        levels = np.split(order, np.flatnonzero(np.diff(depths[order])) + 1)

        last_use = np.zeros(self._size, np.int64)  # the level, or 0 for never
        last_use[wanted] = len(levels)
        steps = []
        for level in range(len(levels) - 1, 0, -1):
            used = levels[level][last_use[levels[level]] > 0]
            if len(used):
                steps.append((level, used, step := edges[used]))
                last_use[step.indices] = np.maximum(last_use[step.indices], level)

        held = levels[0]  # the label of each row of the table
        table = eye_array(len(held), self._outputs, k=-FIRST_LIVE, dtype=bool, format="csr")
        row_of = np.arange(self._size)
        for level, used, step in reversed(steps):
            parts = (step.data, row_of[step.indices], step.indptr)
            joined = _product(csr_array(parts, (len(used), len(held))), table)
            kept = np.flatnonzero(last_use[held] > level)
            table = vstack([table[kept], joined], format="csr")
            check_entries(table.nnz)
            held = np.concatenate([held[kept], used])
            row_of[held] = np.arange(len(held))
        check_entries(int(np.diff(table.indptr)[row_of[wanted]].sum()))
        return table[row_of[wanted]]

    def _join(self, parts: Tensor, groups: Tensor, count: int) -> Tensor:
        """`count` new labels, each for the union of its group of `parts`."""
        start, self._size = self._size, self._size + count
        if self._size > len(self._depths):
            self._depths = np.pad(self._depths, (0, self._size))
        if count:
            edges = np.stack([groups.numpy() + start, parts.numpy()])
            np.maximum.at(self._depths, edges[0], self._depths[edges[1]] + 1)
            self._edges.append(edges.astype(np.int32) if self._size < 2**31 else edges)
        return torch.arange(start, self._size)


def positions(shape: Sequence[int]) -> Tensor:
    """Each element's position in a flattened tensor of `shape`."""
    return torch.arange(math.prod(shape)).view(tuple(shape))


def _product(step: csr_array, table: csr_array) -> csr_array:
    """`step @ table`, refused as soon as it is known to be too large. No row of `step` is empty."""
    sizes = np.diff(table.indptr).astype(np.int64)[step.indices]
    check_entries(int(np.maximum.reduceat(sizes, step.indptr[:-1]).sum()))
    at_most = np.minimum(np.add.reduceat(sizes, step.indptr[:-1]), table.shape[1]).cumsum()
    if at_most[-1] <= setting.MAX_ENTRIES:
        return step @ table
    cuts = np.flatnonzero(np.diff(4 * at_most // setting.MAX_ENTRIES)) + 1
    pieces = []
    for start, stop in pairwise([0, *cuts, step.shape[0]]):
        pieces.append(step[start:stop] @ table)
        check_entries(sum(piece.nnz for piece in pieces))
    return vstack(pieces, format="csr")
