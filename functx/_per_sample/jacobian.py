"""Per-sample Jacobians, entry by entry."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from functx._core import pytree
from functx._core.checks import named_after
from functx._core.chunking import chunked
from functx._core.memory import on_huge_pages
from functx._core.modes import full_precision
from functx._core.pytree import Flat, Tree
from functx._masked.masks import Mask
from functx._per_sample.blocks import (
    Block,
    are_plain_values,
    cat,
    entries,
    write_entries,
)
from functx._per_sample.inputs import as_batch, as_params, check_fits
from functx._per_sample.job import Job, Outputs, widest
from functx._per_sample.passes import Passes


def per_sample_jacrev(
    f: Callable[..., Any],
    /,
    mask: Mask = None,
    *,
    flat: bool = False,
    has_aux: bool = False,
    chunk_size: int | None = None,
    randomness: str = "error",
    progress: bool = False,
) -> Callable[..., Any]:
    """The Jacobian of `f` with respect to its parameters, for each sample of a batch.

    Plain spelling: `vmap(masked_jacrev(f, mask), (None, 0, ...))(params, *batch)`. For a complex
    output it is `J(real) + 1j * J(imag)`.

    Examples:
        >>> from functx import params_of
        >>> model = torch.nn.Linear(4, 3)
        >>> x, labels = torch.randn(100, 4), torch.randint(3, (100,))
        >>> per_sample_jacrev(model)(params_of(model), x)["weight"].shape
        torch.Size([100, 3, 3, 4])
        >>> logits = lambda params, x, label: torch.func.functional_call(model, params, x)
        >>> own_logit = per_sample_jacrev(logits, lambda x, label: label, flat=True)
        >>> own_logit(params_of(model), x, labels).shape
        torch.Size([100, 15])

    Args:
        f: `f(params, *sample)`, or a module that takes a batch along dim 0.
        mask: The outputs to keep, as in `masked_jacrev`, or a function `mask(*sample)` that
            returns them.
        flat: Return one tensor `[B, *out, P]`, which `unravel(J, params)` turns into the tree.
        has_aux: `f` returns `(output, aux)`, and the result is `(jacobian, aux)`.
        chunk_size: How many samples to differentiate at once. By default all.
        randomness: What random operations in `f` do, as in `vmap`.
        progress: Show a bar that counts the chunks.

    Returns:
        A function of `(params, *batch)`.

    Raises:
        ValueError: If the batch's lengths differ, `params` do not fit the module, BatchNorm or
            dropout is in training mode, or the result is larger than the machine's memory.
        TypeError: If a parameter is not a real floating-point tensor.
    """
    job = Job("per_sample_jacrev", f, mask, chunk_size, randomness, has_aux, flat).checked()

    def jacobians(params: Tree, /, *batch: Any) -> Any:
        tree = as_params(params, f)
        samples = as_batch(batch, widest(tree.leaves))
        width = sum([leaf.numel() for leaf in tree.leaves])
        auxes = []

        def admit(outputs: Outputs) -> None:
            check_fits(
                [samples.size, outputs.rows, width],
                outputs.dtype(tree.leaves),
                [*tree.leaves, *samples.leaves],
                "the Jacobian",
                "use ntk or per_sample_norms, which do not build it, or pass a mask",
            )

        passes, sink = Passes(job, tree, samples, admit), _Matrices(tree, samples.size, flat)
        with chunked(samples.size, job.chunk_size, progress, job.name) as pieces:
            for rows in pieces:
                blocks, outputs, aux = passes(rows)
                auxes.append(aux)
                with full_precision(tree.leaves[0].device):
                    sink.add(rows, blocks, outputs)
                del blocks  # before the next are computed
        matrices = sink.result()
        if flat:
            result = matrices[0].reshape(samples.size, *outputs.shapes[0], width)
        else:
            result = _as_tree(matrices, outputs, tree)
        if not has_aux:
            return result
        aux = [cat(parts, 0) for parts in zip(*auxes, strict=True)]
        return result, pytree.unflatten(outputs.aux_skeleton, aux)

    return named_after(f, jacobians)


class _Matrices:
    """Builds `[B, O, P]`, for each parameter or for all together, from chunks of blocks."""

    def __init__(self, params: Flat, samples: int, flat: bool) -> None:
        self.groups = [params.leaves] if flat else [[leaf] for leaf in params.leaves]
        self.samples, self.flat = samples, flat
        self.written: list[Tensor] = []
        self.parts: list[list[Tensor]] = []

    def add(self, rows: slice, blocks: list[Block], outputs: Outputs) -> None:
        would_copy = self.flat or rows.stop - rows.start < self.samples
        if would_copy and not self.parts and are_plain_values(blocks):
            self._write(rows, iter(blocks), outputs)
            return
        if not self.parts:
            self.parts = [[x[: rows.start]] for x in self.written] or [[] for _ in self.groups]
        self._join(rows, iter(blocks), outputs)

    def result(self) -> list[Tensor]:
        return [cat(parts, 0) for parts in self.parts] or self.written

    def _join(self, rows: slice, blocks: Iterator[Block], outputs: Outputs) -> None:
        for group, parts in zip(self.groups, self.parts, strict=True):
            dtype, columns = outputs.dtype(group), []
            for leaf in group:
                block = next(blocks)
                if block is None:
                    shape = rows.stop - rows.start, outputs.rows, leaf.numel()
                    block = torch.zeros(shape, dtype=dtype, device=leaf.device)
                columns.append(entries(block).to(dtype))
            parts.append(cat(columns, 2))

    def _write(self, rows: slice, blocks: Iterator[Block], outputs: Outputs) -> None:
        """The same with no copy, which carries no derivative."""
        for at, group in enumerate(self.groups):
            sizes = [leaf.numel() for leaf in group]
            if rows.start == 0:
                shape = self.samples, outputs.rows, sum(sizes)
                matrix = group[0].new_empty(shape, dtype=outputs.dtype(group))
                self.written.append(on_huge_pages(matrix))
            for place in self.written[at][rows].split(sizes, 2):
                write_entries(next(blocks), place)


def _as_tree(matrices: list[Tensor], outputs: Outputs, params: Flat) -> Tree:
    """A tree like the outputs, of trees like the parameters, as `jacrev` returns."""
    trees, start = [], 0
    for shape, is_complex in zip(outputs.shapes, outputs.are_complex, strict=True):
        stop, leaves = start + math.prod(shape), []
        for matrix, leaf in zip(matrices, params.leaves, strict=True):
            part = matrix[:, start:stop].reshape(matrix.shape[0], *shape, *leaf.shape)
            leaves.append(part if is_complex else part.real.to(leaf.dtype))
        trees.append(pytree.unflatten(params.skeleton, leaves))
        start = stop
    return pytree.unflatten(outputs.skeleton, trees)
