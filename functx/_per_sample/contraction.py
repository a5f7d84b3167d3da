"""Inner products of Jacobian rows, from their factors where that is cheaper.

With `J = Σ_t l_t ⊗ r_t` and `J' = Σ_s l'_s ⊗ r'_s`, `<J, J'> = Σ_ts <l_t, l'_s> <r_t, r'_s>`.
Every result here is `[B, O, B', O']`, or `[B, 1, B', 1]` once it is traced over the outputs.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._per_sample.blocks import (
    CACHED,
    Block,
    Factors,
    are_plain_values,
    cat,
    entries,
    inner,
    tiles,
    widened,
)

_PASS = 24  # what a pass over a temporary costs for each entry, in multiply-adds
_PANEL = 2**21  # entries of J to build at once
_STRIP_ROWS = 64  # the fewest rows at which a matrix product comes near its full speed


def inner_products(
    rows: Sequence[Block], columns: Sequence[Block], trace: bool, dtype: torch.dtype
) -> Tensor | None:
    """`J J'ᴴ`, in at least the precision of `dtype`. None stands for zeros."""
    if are_plain_values([*rows, *columns]):
        rows, columns = _with_biases_absorbed(rows, columns)
    total = None
    for a, b in zip(rows, columns, strict=True):
        if a is not None and b is not None:
            wide = widened(a, dtype)
            for term in _terms(wide, wide if a is b else widened(b, dtype), trace):
                total = term if total is None else total + term
    return total


def _terms(a: Factors | Tensor, b: Factors | Tensor, trace: bool) -> Iterator[Tensor]:
    """One parameter's part of the kernel, in pieces to be added."""
    if not (isinstance(a, Factors) and isinstance(b, Factors) and a.weight_shape == b.weight_shape):
        yield _product_of_entries(a, b, trace)
    elif not (a.cancels or b.cancels) and _factors_are_cheaper(a, b, trace):
        x = _traced(a) if trace else a
        yield _product_of_factors(x, x if a is b else _traced(b) if trace else b)
    else:
        groups, height, width = a.weight_shape
        each = max(math.prod(a.lead), math.prod(b.lead)) * groups * height
        for part in tiles(width, each, _PANEL):
            x = a._replace(right=a.right[..., part])
            y = x if a is b else b._replace(right=b.right[..., part])
            yield _product_of_entries(x, y, trace)


def _product_of_entries(a: Factors | Tensor, b: Factors | Tensor, trace: bool) -> Tensor:
    x = entries(a)
    y = x if a is b else entries(b)
    if trace:
        x, y = x.flatten(1)[:, None], y.flatten(1)[:, None]

    def product(rows: slice, columns: slice) -> Tensor:
        u, v = x[rows], y[columns]
        return inner(u.flatten(0, 1), v.flatten(0, 1)).view(*u.shape[:2], *v.shape[:2])

    samples, outputs, size = x.shape
    if a is not b or size < 16 * _STRIP_ROWS:  # Mirroring would cost more than it saves.
        return product(slice(None), slice(None))
    strips = tiles(samples, outputs, max(_STRIP_ROWS, samples * outputs // 8))
    return _by_strips(product, strips, True)


def _product_of_factors(a: Factors, b: Factors) -> Tensor:
    def pairs(x: Tensor, y: Tensor) -> Tensor:  # from [G, B, O, T, ·] to [G, B, O, T, B', O', T']
        return inner(x.flatten(1, 3), y.flatten(1, 3)).view(*x.shape[:4], *y.shape[1:4])

    x = a.map(lambda side: side.movedim(2, 0).contiguous())
    y = x if a is b else b.map(lambda side: side.movedim(2, 0).contiguous())

    def product(rows: slice, columns: slice) -> Tensor:
        terms = pairs(x.left[:, rows], y.left[:, columns])
        terms = terms * pairs(x.right[:, rows], y.right[:, columns])
        for dim in (0, 2, 4):  # G, T and T', as the dims before them go
            terms = terms.squeeze(dim) if terms.shape[dim] == 1 else terms.sum(dim)
        return terms

    across = math.prod(b.lead) * math.prod(b.right.shape[2:4])
    limit = min(max(CACHED, 2 * _STRIP_ROWS * across), 8 * _PANEL)
    return _by_strips(
        product, tiles(a.lead[0], a.lead[1] * a.right.shape[3] * across, limit), a is b
    )


def _by_strips(
    product: Callable[[slice, slice], Tensor], strips: list[slice], hermitian: bool
) -> Tensor:
    """The product of all samples with all. Below the diagonal a Hermitian one is mirrored."""
    done: list[Tensor] = []
    for rows in strips:
        if hermitian:
            done.append(cat([*mirrored(done, rows), product(rows, slice(rows.start, None))], 2))
        else:
            done.append(product(rows, slice(None)))
    return cat(done, 0)


def mirrored(strips: Sequence[Tensor], columns: slice) -> list[Tensor]:
    """The conjugate transposes of the tiles of `strips` in `columns`."""
    return [strip[:, :, columns].permute(2, 3, 0, 1).conj() for strip in strips]


def _factors_are_cheaper(a: Factors, b: Factors, trace: bool) -> bool:
    """Compare the multiply-adds of the two ways, for one group."""
    shared = [[side.shape[1] == 1 for side in x[:2]] for x in (a, b)]
    if a.is_lookup != b.is_lookup or (trace and shared[0] != shared[1]):
        return False

    def pairs(x: int, y: int) -> int:  # of outputs
        return x if trace else x * y

    outputs, samples = pairs(a.lead[1], b.lead[1]), a.lead[0] * b.lead[0]
    sides = zip(a[:2], b[:2], strict=True)
    per_token_pair = sum(pairs(x.shape[1], y.shape[1]) * x.shape[4] for x, y in sides)
    per_token_pair += 2 * _PASS * (1 if trace else outputs)
    building = sum(
        math.prod(x.lead) * (_PASS + (0 if x.is_lookup else x.right.shape[3]))
        for x in ([a] if a is b else [a, b])
    )
    by_entries = (samples * outputs + building) * a.height * a.right.shape[4]
    return samples * a.right.shape[3] * b.right.shape[3] * per_token_pair <= by_entries


def _traced(block: Factors) -> Factors:
    """Factors with one output, whose inner products are summed over the outputs of `block`."""
    if block.left.shape[1] > 1 and block.right.shape[1] > 1:
        return block.map(lambda side: side.flatten(1, 2)[:, None])
    return block.map(lambda side: side.movedim(1, 3).flatten(3)[:, None])


def _with_biases_absorbed(
    rows: Sequence[Block], columns: Sequence[Block]
) -> tuple[list[Block], list[Block]]:
    """Treat a bias as the weight of one more input, 1, where its block equals a factor's side."""
    rows, columns = list(rows), list(columns)
    for at in range(len(rows) - 1):
        a, b, a_next, b_next = rows[at], columns[at], rows[at + 1], columns[at + 1]
        if not (isinstance(a, Factors) and isinstance(b, Factors)):
            continue
        side = _side_equal_to(a, a_next)
        if side is not None and (
            a is b or (a.weight_shape == b.weight_shape and side == _side_equal_to(b, b_next))
        ):
            rows[at] = _with_ones(a, 1 - side)
            columns[at] = rows[at] if a is b else _with_ones(b, 1 - side)
            rows[at + 1] = columns[at + 1] = None
    return rows, columns


def _side_equal_to(block: Factors, other: Block) -> int | None:
    if isinstance(other, Tensor) and not (block.is_lookup or other.is_meta):
        for side, x in enumerate((block.left, block.right)):
            if x.shape[2:4] == (1, 1) and x.dtype == other.dtype and x[:, :, 0, 0].equal(other):
                return side
    return None


def _with_ones(block: Factors, side: int) -> Factors:
    if side == 0:
        return block._replace(left=F.pad(block.left, (0, 1), value=1), height=block.height + 1)
    return block._replace(right=F.pad(block.right, (0, 1), value=1))
