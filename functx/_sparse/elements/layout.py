"""Multiplying a chain out on its indices alone: which numbers of the blocks meet, and where."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functx._core import pytree
from functx._core.memory import check_fits
from functx._sparse.elements.axes import Axis, Shape
from functx._sparse.elements.chain import Chain, Value
from functx._sparse.elements.rules import Move, Saved
from functx._sparse.indices import pairs

# The number of a block, and positions in it once it is flattened. None is all of them, in order.
Factor = tuple[int, Tensor | None]


class Term(NamedTuple):
    """A sparse matrix whose entries may repeat. Their values are `scale` times all factors."""

    rows: Tensor
    columns: Tensor
    factors: dict[int, Tensor]
    scale: float = 1


class Layout(NamedTuple):
    """The indices of an assembly. The pattern's `nnz` entries come first, then any that it lacks.

    Attributes:
        terms: The scale and the factors of each term that has any.
        targets: The entry to which each value of these terms is added.
        constant: For each entry, the sum of the other terms.
        columns: Each entry's column, or None if the pattern lacks none.
    """

    terms: list[tuple[float, list[Factor]]]
    targets: Tensor
    constant: Tensor
    columns: Tensor | None
    nnz: int


class TooLargeError(Exception):
    """A term would have more entries than the limit."""


def multiplied_out(chain: Chain, indices: dict[int, Tensor], limit: float) -> list[Term]:
    """The Jacobian as one term for each path from the input, given the `indices` of the cuts.

    Blocks are numbered in the order of the stages and their sources.

    Raises:
        TooLargeError: If a term would have more than `limit` entries.
    """
    every = torch.arange(chain.size(chain.x))
    of_cut = {chain.x: [Term(every, every, {})]}
    of_stage: dict[Value, list[Term]] = {}

    def times(left: Term, terms: list[Term], inner: int) -> list[Term]:
        products = [_product(left, right, inner, limit) for right in terms]
        return [term for term in products if len(term.rows)]

    def jacobian_of(cut: Value) -> list[Term]:
        if cut not in of_cut:
            of_cut[cut] = []
            for value, move in chain.moves(cut):
                moved = _moved(move, chain.shape(cut), chain.shape(value), indices)
                of_cut[cut] += times(moved, of_stage[value], chain.size(value))
        return of_cut[cut]

    number = 0
    for value, stage in chain.stages.items():
        terms = of_stage[value] = []
        for cut, axis in stage.blocks.items():
            block = _block(number, stage.products, axis, chain.size(cut))
            terms += times(block, jacobian_of(cut), chain.size(cut))
            number += 1
        for cut, scale in stage.constants.items():
            terms += [term._replace(scale=term.scale * scale) for term in jacobian_of(cut)]
    return of_stage[chain.y]


def laid_out(
    chain: Chain,
    terms: list[Term],
    rows: Tensor,
    columns: Tensor,
    dtype: torch.dtype,
    device: torch.device,
) -> Layout:
    """Where `terms` land in the pattern with these `rows` and `columns`."""
    width = chain.size(chain.x)
    sizes = [s.products * chain.size(cut) for s in chain.stages.values() for cut in s.blocks]
    varying = [_in_order(term) for term in terms if term.factors]
    terms = varying + [term for term in terms if not term.factors]
    keys = torch.cat([rows[:0], *(term.rows * width + term.columns for term in terms)])
    known = torch.cat([rows * width + columns, torch.tensor([torch.iinfo(torch.int64).max])])
    targets = torch.searchsorted(known, keys)
    is_lacking = known[targets] != keys
    lacking, ranks = keys[is_lacking].unique(return_inverse=True)
    targets[is_lacking] = len(rows) + ranks

    constant = torch.zeros(len(rows) + len(lacking), dtype=dtype)
    for term, own in zip(terms, targets.split([len(t.rows) for t in terms]), strict=False):
        if not term.factors:
            constant.index_add_(0, own, constant.new_full(own.shape, term.scale))

    def factor(number: int, positions: Tensor) -> Factor:
        is_whole = positions.equal(torch.arange(sizes[number]))
        return number, None if is_whole else positions.to(device)

    return Layout(
        [(term.scale, [factor(*item) for item in term.factors.items()]) for term in varying],
        targets[: sum([len(term.rows) for term in varying])].to(device, copy=True),
        constant.to(device),
        torch.cat([columns, lacking % width]).to(device) if len(lacking) else None,
        len(rows),
    )


def _block(number: int, products: int, axis: Axis, width: int) -> Term:
    """The matrix whose values are `[products, width]`, the products of a stage in one source."""
    product, columns = torch.arange(products)[:, None], torch.arange(width)
    size, stride = axis.size, axis.result_stride
    element = columns // axis.source_stride % size
    rows = (product // stride * size * stride + product % stride + element * stride).flatten()
    return Term(rows, columns.repeat(products), {number: torch.arange(len(rows))})


def _moved(move: Move, result: Shape, source: Shape, indices: dict[int, Tensor]) -> Term:
    """The Jacobian of a cut in one operand, from its own indexing applied to positions."""
    rows, columns = (torch.arange(math.prod(shape)).view(shape) for shape in (result, source))

    def filled(argument: Any) -> Any:
        return indices[argument.number] if isinstance(argument, Saved) else argument

    def take(positions: Tensor) -> Tensor:
        operator = getattr(torch.ops.aten, move.operator)
        return operator(positions, *pytree.tree_map(filled, move.arguments))

    if move.kind == "gather":
        columns = take(columns).flatten()
        rows, columns = rows.flatten()[columns >= 0], columns[columns >= 0]
    elif move.kind == "scatter":
        rows = take(rows)
        if rows.numel() != columns.numel():
            rows, columns = torch.broadcast_tensors(rows, columns)
    elif move.kind == "spare":
        rows = columns = rows[~torch.isin(rows, take(rows))]
    return Term(rows.flatten(), columns.flatten(), {}, move.scale)


def _product(left: Term, right: Term, inner: int, limit: float) -> Term:
    """`left @ right` over the extent `inner`, with an entry for each pair that meets."""
    if (total := int(right.rows.bincount(minlength=inner)[left.columns].sum())) > limit:
        raise TooLargeError
    what, fix = "the indices of this assembly", "call the transform outside torch.compile"
    check_fits(64 * total, left.rows.device, what, fix)
    ours, theirs = pairs(left.columns, right.rows, inner)
    factors = {number: positions[ours] for number, positions in left.factors.items()}
    factors |= {number: positions[theirs] for number, positions in right.factors.items()}
    return Term(left.rows[ours], right.columns[theirs], factors, left.scale * right.scale)


def _in_order(term: Term) -> Term:
    """`term` in the order of its largest block, which then often needs no gathering."""
    order = max(term.factors.values(), key=lambda positions: int(positions.max())).argsort()
    factors = {number: positions[order] for number, positions in term.factors.items()}
    return Term(term.rows[order], term.columns[order], factors, term.scale)
