"""The patterns of transposes, sums and products, with the indices that fill in their values.

Each is worked out once, and is kept for as long as its operands are.
"""

from collections.abc import Callable
from functools import wraps
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from functx._core.memory import check_fits
from functx._sparse.indices import Indices
from functx._sparse.pattern import Sparsity
from functx._sparse.setting import check_entries, plain_tensors

_BYTES_PER_TERM = 64  # three indices, and the sort that finds the third


class Result(NamedTuple):
    """The pattern of an operation's result, and indices into `values`, as the operation says."""

    pattern: Sparsity
    indices: Indices


def _once(operation: Callable[..., Result]) -> Callable[..., Result]:
    """Keep the result with the first operand, which stands in for an equal pattern."""

    @wraps(operation)
    def kept(*operands: Sparsity) -> Result:
        first, last = operands[0], operands[-1]
        known = first._results.setdefault(operation.__name__, WeakKeyDictionary())
        with plain_tensors():
            if (found := known.get(last)) is None:
                pattern, indices = operation(*operands)
                # A pattern that held itself would have to wait for the garbage collector.
                found = known[last] = (None if pattern == first else pattern), indices
        return Result(first if found[0] is None else found[0], found[1])

    return kept


@_once
def transposed(a: Sparsity) -> Result:
    """The transpose, and the position in `a` of each of its entries."""
    rows, order = a._columns.sort(stable=True)
    return Result(Sparsity._of((a.shape[1], a.shape[0]), rows, a._rows[order]), Indices(order))


@_once
def diagonal(a: Sparsity) -> Result:
    """A whole diagonal, and the positions and row indices of the entries that `a` has on it."""
    whole, positions = torch.arange(min(a.shape)), (a._rows == a._columns).nonzero()[:, 0]
    return Result(Sparsity._of(a.shape, whole, whole), Indices(positions, a._rows[positions]))


@_once
def union(a: Sparsity, b: Sparsity) -> Result:
    """The pattern of `a + b`, and the positions in it of the entries of `a` and of `b`."""
    rows, columns = torch.cat([a._rows, b._rows]), torch.cat([a._columns, b._columns])
    pattern, targets = _merged(a.shape, rows, columns)
    return Result(pattern, Indices(targets[: a.nnz], targets[a.nnz :]))


@_once
def product(a: Sparsity, b: Sparsity) -> Result:
    """The pattern of `a @ b`, and for each term `a[i, k] * b[k, j]` its positions in the three."""
    starts = b._row_starts()
    counts = starts.diff()[a._columns]  # Each entry of `a` meets one row of `b`.
    terms = int(counts.sum())
    what, fix = f"the {terms:,} terms of this product", "apply the two in turn, as A @ (B @ v)"
    check_fits(terms * _BYTES_PER_TERM, counts.device, what, fix)
    left = torch.repeat_interleave(counts)
    right = torch.arange(terms) + (starts[a._columns] - (counts.cumsum(0) - counts))[left]
    pattern, targets = _merged((a.shape[0], b.shape[1]), a._rows[left], b._columns[right])
    return Result(pattern, Indices(left, right, targets))


def _merged(shape: tuple[int, int], rows: Tensor, columns: Tensor) -> tuple[Sparsity, Tensor]:
    """The pattern of entries that may repeat, and the position in it of each."""
    width = max(shape[1], 1)
    flat, targets = (rows * width + columns).unique(return_inverse=True)
    check_entries(len(flat))
    return Sparsity._of(shape, flat // width, flat % width), targets
