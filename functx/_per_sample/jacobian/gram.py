"""Inner products of Jacobian rows, from their factors where that is cheaper.

With `J = Σ_t l_t ⊗ r_t` and `J' = Σ_s l'_s ⊗ r'_s`, `<J, J'> = Σ_ts <l_t, l'_s> <r_t, r'_s>`.
Every result here is `[B, O, B', O']`, or `[B, 1, B', 1]` once it is traced over the outputs.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from functx._per_sample.jacobian.blocks import (
    Block,
    Factors,
    cat,
    entries,
    inner,
    tile_size,
    tiles,
    widened,
    with_small_ones_joined,
)

_PASS = 24  # what a pass over a temporary costs for each entry, in multiply-adds
_STRIP_ROWS = 64  # the fewest rows at which a matrix product comes near its full speed


def inner_products(
    rows: Sequence[Block], columns: Sequence[Block], trace: bool, dtype: torch.dtype
) -> Tensor | None:
    """`J J'ᴴ` of guarded blocks, in at least the precision of `dtype`. None stands for zeros."""
    total, joined = None, with_small_ones_joined(rows, columns)
    columns = joined if columns is rows else with_small_ones_joined(columns, rows)
    for a, b in zip(joined, columns, strict=True):
        if a is not None and b is not None:
            wide = widened(a, dtype)
            for part in _parts(wide, wide if a is b else widened(b, dtype), trace):
                total = part if total is None else total + part
    return total


def mirrored(strips: Sequence[Tensor], columns: slice) -> list[Tensor]:
    """The conjugate transposes of the tiles of `strips` in `columns`."""
    half = strips[0].ndim // 2 if strips else 0
    order = [*range(half, 2 * half), *range(half)]
    return [strip.permute(order)[columns].conj() for strip in strips]


def _parts(a: list[Factors] | Tensor, b: list[Factors] | Tensor, trace: bool) -> Iterator[Tensor]:
    """One parameter's share of the Gram matrix, in parts to be added."""
    if not (isinstance(a, list) and isinstance(b, list) and a[0].weight_shape == b[0].weight_shape):
        yield _product_of_entries(a, b, trace)
    elif not (a[0].cancels or b[0].cancels) and _factors_are_cheaper(a, b, trace):
        for x in a:
            for y in b:
                yield _product_of_factors(*(_traced(x, y) if trace else (x, y)))
    else:
        groups, height, width = a[0].weight_shape
        each = max(math.prod(a[0].lead), math.prod(b[0].lead)) * groups * height
        for part in tiles(width, each, 8 * tile_size(a[0].right.device)):
            u, v = ([Factors(x.left, x.right[..., part], height) for x in z] for z in (a, b))
            yield _product_of_entries(u, u if a is b else v, trace)


def _product_of_factors(a: Factors, b: Factors) -> Tensor:
    def pairs(x: Tensor, y: Tensor) -> Tensor:  # from [G, B, O, T, ·] to [G, B, O, T, B', O', T']
        return inner(x.flatten(1, 3), y.flatten(1, 3)).reshape(*x.shape[:4], *y.shape[1:4])

    x = a.map(lambda side: side.movedim(2, 0).contiguous())
    y = x if a is b else b.map(lambda side: side.movedim(2, 0).contiguous())

    def product(rows: slice, columns: slice) -> Tensor:
        terms = pairs(x.left[:, rows], y.left[:, columns])
        terms = terms * pairs(x.right[:, rows], y.right[:, columns])
        for dim in (0, 2, 4):  # G, T and T', as the dims before them go
            terms = terms.squeeze(dim) if terms.shape[dim] == 1 else terms.sum(dim)
        return terms

    across, tile = math.prod(b.lead) * math.prod(b.right.shape[2:4]), tile_size(b.right.device)
    limit = max(tile, min(2 * _STRIP_ROWS * across, 2**24))
    return _by_strips(product, tiles(a.lead[0], a.lead[1] * a.tokens * across, limit), a is b)


def _product_of_entries(
    a: list[Factors] | Tensor, b: list[Factors] | Tensor, trace: bool
) -> Tensor:
    x = entries(a)
    y = x if a is b else entries(b)
    if trace:
        x, y = x.flatten(1)[:, None], y.flatten(1)[:, None]

    def product(rows: slice, columns: slice) -> Tensor:
        u, v = x[rows], y[columns]
        return inner(u.flatten(0, 1), v.flatten(0, 1)).view(*u.shape[:2], *v.shape[:2])

    samples, outputs, size = x.shape
    if a is not b or size < 16 * _STRIP_ROWS:  # Mirroring would cost more than it saves.
        return inner(x.flatten(0, 1), y.flatten(0, 1)).view(*x.shape[:2], *y.shape[:2])
    strips = tiles(samples, outputs, max(_STRIP_ROWS, samples * outputs // 8))
    return _by_strips(product, strips, True)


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
    return cat(done)


def _factors_are_cheaper(a: list[Factors], b: list[Factors], trace: bool) -> bool:
    """Compare the multiply-adds of the two ways, for one group."""

    def pairs(x: Tensor, y: Tensor) -> int:  # of outputs
        return max(x.shape[1], y.shape[1]) if trace else x.shape[1] * y.shape[1]

    (samples, outputs), (other_samples, other_outputs) = a[0].lead, b[0].lead
    samples, outputs = samples * other_samples, outputs if trace else outputs * other_outputs
    by_factors = 0
    for x in a:
        for y in b:
            each = pairs(x.left, y.left) * min(x.left.shape[4], y.left.shape[4])
            each += pairs(x.right, y.right) * x.right.shape[4]
            by_factors += x.tokens * y.tokens * (each + 2 * _PASS * (1 if trace else outputs))
    terms = a if a is b else [*a, *b]
    building = sum([math.prod(x.lead) * (_PASS + (0 if x.is_lookup else x.tokens)) for x in terms])
    return samples * by_factors <= (samples * outputs + building) * math.prod(a[0].weight_shape[1:])


def _traced(a: Factors, b: Factors) -> tuple[Factors, Factors]:
    """Factors with one output, whose inner products are summed over the outputs of `a` and `b`."""

    def fold(side: Tensor) -> Tensor:
        if a.left.shape[1] == b.left.shape[1]:  # The outputs lengthen the rows of one side.
            return side.movedim(1, 3).flatten(3)[:, None]
        return side.expand(-1, a.lead[1], -1, -1, -1).flatten(1, 2)[:, None]  # or become groups

    x = a.map(fold)
    return x, x if a is b else b.map(fold)
