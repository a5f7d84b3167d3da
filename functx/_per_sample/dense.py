"""Assembling `per_sample_jacrev`'s result from the Jacobians of pieces of the batch."""

import math

import torch
from torch import Tensor

from functx._core import pytree
from functx._core.dtypes import cast
from functx._core.memory import on_huge_pages
from functx._core.pytree import Tree
from functx._per_sample.arguments.batch import Batch
from functx._per_sample.jacobian.blocks import cat, may_work_in_place
from functx._per_sample.sweep import Linearized, PieceResults, Sweep
from functx._vmap import Rows


def matrices_of(sweep: Sweep, batch: Batch, flat: bool) -> tuple[list[Tensor], PieceResults]:
    """`[B, O, P]` for each parameter or, if `flat`, for all together.

    Pieces that carry no derivative are written straight to the result.
    """
    sizes = sweep.problem.layout.sizes
    whole: list[Tensor] = []

    def add(piece: Linearized) -> tuple[Rows, list[Tensor] | None]:
        J, rows = piece.jacobian, piece.rows
        dtype = J._empty.dtype
        if not (flat or J.shape[0] < batch.size) or not may_work_in_place(J._blocks):
            return rows, [cat([x.to(dtype) for x in J._columns()], 2)] if flat else J._columns()
        if not whole:
            dtypes = (
                [dtype]
                if flat
                else [_like(own, dtype.is_complex) for own in sweep.problem.layout.dtypes]
            )
            for size, own in zip([sum(sizes)] if flat else sizes, dtypes, strict=True):
                matrix = J._empty.new_empty(batch.size, J._lead[1], size, dtype=own)
                whole.append(on_huge_pages(matrix))
        targets = [x[rows] for x in whole]  # copies, unless `rows` is a slice
        J._write_columns(targets[0].split(sizes, 2) if flat else targets)
        if isinstance(rows, list):
            for matrix, target in zip(whole, targets, strict=True):
                matrix[rows] = target
        return rows, None

    swept = sweep.map(add, batch)
    if all(own is None for _, own in swept.results):
        return whole, swept
    pieces = [own or [x[rows] for x in whole] for rows, own in swept.results]
    return [swept.joined(parts) for parts in zip(*pieces, strict=True)], swept


def as_trees(matrices: list[Tensor], sweep: Sweep, swept: PieceResults) -> Tree:
    """As from `jacrev`: a tree like the outputs, of trees like the parameters."""
    outputs, trees, start = swept.outputs, [], 0
    for shape, is_complex in zip(outputs.shapes, outputs.are_complex, strict=True):
        stop, leaves = start + math.prod(shape), []
        for matrix, leaf in zip(matrices, sweep.problem.params.leaves, strict=True):
            part = matrix if len(outputs.shapes) == 1 else matrix[:, start:stop]
            part = part.real if part.is_complex() and not is_complex else part
            part = part.reshape(matrix.shape[0], *shape, *leaf.shape)
            leaves.append(cast(part, _like(leaf.dtype, is_complex)))
        trees.append(pytree.unflatten(sweep.problem.params.skeleton, leaves))
        start = stop
    return pytree.unflatten(outputs.skeleton, trees)


def _like(dtype: torch.dtype, is_complex: bool) -> torch.dtype:
    return torch.promote_types(dtype, torch.complex64) if is_complex else dtype
