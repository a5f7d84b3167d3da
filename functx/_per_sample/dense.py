"""Assembling `per_sample_jacrev`'s result from the Jacobians of pieces of the batch."""

import math

import torch
from torch import Tensor

from functx._core import pytree
from functx._core.dtypes import cast
from functx._core.memory import on_huge_pages
from functx._core.pytree import Flat, Tree
from functx._per_sample.blocks import cat, may_work_in_place
from functx._per_sample.call import Mapped, Piece, Rows


class Matrices:
    """Builds `[B, O, P]`, for each parameter or, if `flat`, for all together."""

    def __init__(self, params: Flat, samples: int, flat: bool) -> None:
        self.params, self.samples, self.flat = params, samples, flat
        self.groups = [params.leaves] if flat else [[leaf] for leaf in params.leaves]
        self.whole: list[Tensor] = []

    def add(self, piece: Piece) -> list[Tensor] | Rows:
        """The piece's matrices, or else its rows if it has been written straight to the result."""
        J, rows = piece.jacobian, piece.rows
        if not (self.flat or J.shape[0] < self.samples) or not may_work_in_place(J._blocks):
            columns = J._columns()
            if self.flat:
                return [cat([x.to(piece.outputs.dtype(self.groups[0])) for x in columns], 2)]
            return columns
        if not self.whole:
            for group in self.groups:
                shape = self.samples, piece.outputs.rows, sum([x.numel() for x in group])
                matrix = group[0].new_empty(shape, dtype=piece.outputs.dtype(group))
                self.whole.append(on_huge_pages(matrix))
        targets = [x[rows] for x in self.whole]  # copies, unless `rows` is a slice
        sizes = [x.numel() for x in self.params.leaves]
        J._write_columns(targets[0].split(sizes, 2) if self.flat else targets)
        if isinstance(rows, list):
            for matrix, target in zip(self.whole, targets, strict=True):
                matrix[rows] = target
        return rows

    def result(self, mapped: Mapped) -> Tree:
        """One tensor, or as from `jacrev` a tree like the outputs, of trees like the parameters."""
        matrices, outputs = self._joined(mapped), mapped.outputs
        if self.flat:
            return matrices[0].reshape(self.samples, *outputs.shape, matrices[0].shape[2])
        trees, start = [], 0
        for shape, is_complex in zip(outputs.shapes, outputs.are_complex, strict=True):
            stop, leaves = start + math.prod(shape), []
            for matrix, leaf in zip(matrices, self.params.leaves, strict=True):
                part = matrix if len(outputs.shapes) == 1 else matrix[:, start:stop]
                part = part.reshape(self.samples, *shape, *leaf.shape)
                if is_complex:
                    leaves.append(cast(part, torch.promote_types(leaf.dtype, torch.complex64)))
                else:
                    leaves.append(cast(part.real if part.is_complex() else part, leaf.dtype))
            trees.append(pytree.unflatten(self.params.skeleton, leaves))
            start = stop
        return pytree.unflatten(outputs.skeleton, trees)

    def _joined(self, mapped: Mapped) -> list[Tensor]:
        def is_written(result: list[Tensor] | Rows) -> bool:
            return isinstance(result, slice) or isinstance(result[0], int)

        if all(is_written(result) for result in mapped.results):
            return self.whole
        pieces = [[x[r] for x in self.whole] if is_written(r) else r for r in mapped.results]
        return [mapped.joined(parts) for parts in zip(*pieces, strict=True)]
