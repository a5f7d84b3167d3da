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
from functx._sparse.indices import Indices, pairs, summed
from functx._sparse.pattern import Sparsity
from functx._sparse.setting import check_entries, plain_tensors

_BYTES_PER_TERM = 64  # three indices, and the sort that finds the third
# How many shapes of outer product get a group of their own, and the fewest terms that repay one.
_GROUPS, _GROUP_TERMS = 4, 2**14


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
    pattern, targets = _merged(a.shape, [x._rows * a.shape[1] + x._columns for x in (a, b)])
    return Result(pattern, Indices(*targets))


@_once
def product(a: Sparsity, b: Sparsity) -> Result:
    """The pattern of `a @ b`, and three tensors of positions for each group of its terms.

    The terms are `a.values[left] * b.values[right]`, which broadcast, and go to `targets`. They are
    the outer products of each column of `a` with that row of `b`. Those of a frequent shape
    `[p, q]` form a group, which gathers `p + q` numbers for `p * q` terms. The rest form the last.
    """
    inner = a.shape[1]
    heights, starts = a._columns.bincount(minlength=inner), b._row_starts()
    widths = starts.diff()
    terms = int((heights * widths).sum())
    what, fix = f"the {terms:,} terms of this product", "apply the two in turn, as A @ (B @ v)"
    check_fits(terms * _BYTES_PER_TERM, starts.device, what, fix)

    _, shape_of = (heights * (b.shape[1] + 1) + widths).unique(return_inverse=True)
    sizes, shapes = summed(heights * widths, shape_of, inner).topk(min(_GROUPS, inner))
    frequent, groups = shapes[sizes >= _GROUP_TERMS], []
    by_column, tops = a._columns.argsort(stable=True), heights.cumsum(0) - heights
    for shape in frequent:
        k = (shape_of == shape).nonzero()[:, :, None]
        down, across = torch.arange(heights[k[0]].item()), torch.arange(widths[k[0]].item())
        groups.append((by_column[tops[k] + down[:, None]], starts[k] + across))
    rare = torch.isin(shape_of, frequent, invert=True)
    rest = rare[a._columns].nonzero()[:, 0]
    left, right = pairs(a._columns[rest], b._rows, inner)
    if len(left) or not groups:
        groups.append((rest[left], right))

    keys = [(a._rows[left] * b.shape[1] + b._columns[right]).flatten() for left, right in groups]
    pattern, targets = _merged((a.shape[0], b.shape[1]), keys)
    triples = [(*group, own) for group, own in zip(groups, targets, strict=True)]
    return Result(pattern, Indices(*[x for triple in triples for x in triple]))


def _merged(shape: tuple[int, int], keys: list[Tensor]) -> tuple[Sparsity, tuple[Tensor, ...]]:
    """The pattern of flat positions in the matrix that may repeat, and where in it each one is."""
    flat, targets = torch.cat(keys).unique(return_inverse=True)
    check_entries(len(flat))
    width = max(shape[1], 1)
    return Sparsity._of(shape, flat // width, flat % width), targets.split([*map(len, keys)])
