"""Rows of a Jacobian: vjps with unit vectors, one set of which serves a whole batch.

Under `vmap`, `jacrev` gives every example unit vectors of its own. With shared ones the backward
pass runs once for the batch, until it meets a value that differs between examples.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from functx._core.log import log_slow_path
from functx._core.memory import products_on_huge_pages
from functx._core.products import Chunking, pull_back, stacked_products, unit_vectors
from functx._core.zeros import with_structural_zeros
from functx._masked.dropped import kept_and_totals
from functx._masked.heads import MIN_WIDTH, Start, head_below, starts_below
from functx._torch.graph import leaf_of, nodes_below, operation_of
from functx._torch.kinds import OUT_OF_PLACE
from functx._torch.questions import can_read_values
from functx._torch.wrappers import batch_levels, is_recorded


def stacked_rows(
    outputs: list[Tensor],
    rows: list[Tensor | None],
    inputs: list[Tensor],
    columns: list[Tensor | None],
    hooked: bool,
    chunking: Chunking,
    structural: bool = False,
) -> list[Tensor]:
    """For each input, its `columns` of the gradient of each of the outputs' `rows`, stacked.

    Totals follow, in which `mended` looks for a NaN.

    Args:
        outputs: One end of the graph, as it was inside `vjp`.
        rows: Flat positions in each output, or None for all.
        inputs: The other end.
        columns: Flat positions in each input, or None for all.
        hooked: Whether the graph may hold a hook.
        chunking: How to cut the work.
        structural: Whether to keep the zeros of the unit vectors structural.
    """
    pruned = [
        not structural and _may_prune(*own, hooked) for own in zip(outputs, rows, strict=True)
    ]
    roots: list[Any] = []
    if any(pruned):
        seeds, count = _seeds_below_heads(outputs, rows, pruned, roots)
    else:
        (seeds, count), roots = unit_vectors(outputs, rows, shared=True), outputs
        _limit_sharing(outputs, [y.grad_fn for y in outputs])

    def row(cotangents: list[Tensor]) -> list[Tensor]:
        gradients = pull_back(roots, inputs, cotangents, torch.is_grad_enabled())
        return kept_and_totals(gradients, columns)

    product = with_structural_zeros(row, outputs) if structural else row
    size = min(count, chunking.size or count) * sum([x.numel() * x.itemsize for x in inputs])
    with products_on_huge_pages(size, outputs):
        found = stacked_products(product, seeds, count, chunking, vectorize=chunking.size != 1)
    # Pruning keeps a NaN among the outputs from the rows, but not from their derivatives.
    watched = [y for y, own in zip(outputs, pruned, strict=True) if own and can_read_values()]
    differentiated = watched and any(map(is_recorded, found))
    return found + [y.detach().sum().clamp(-1, 1) for y in watched if differentiated]


def _seeds_below_heads(
    outputs: list[Tensor], rows: list[Tensor | None], pruned: list[bool], roots: list[Any]
) -> tuple[Callable[[slice], list[Tensor]], int]:
    """Like `unit_vectors`. The first chunk puts what they are cotangents of into `roots`."""
    positions = [
        torch.arange(y.numel(), device=y.device) if own is None else own.flatten()
        for y, own in zip(outputs, rows, strict=True)
    ]
    *firsts, count = accumulate([len(own) for own in positions], initial=0)

    def seeds(chunk: slice) -> list[Tensor]:
        starts: list[Start] = []
        for y, own, first, prune in zip(outputs, positions, firsts, pruned, strict=True):
            values = torch.ones(len(own), dtype=y.dtype, device=y.device)
            if len(own) < count:  # The rows of the other outputs get zeros here.
                own, values = [F.pad(x, (first, count - first - len(x))) for x in (own, values)]
            if prune:
                starts += starts_below(y, own[chunk], values[chunk])
            else:
                starts.append(Start(y, tuple(y.shape), own[chunk], values[chunk, None]))
        if not roots:
            roots.extend(start.tensor for start in starts)
            _limit_sharing(outputs, [start.node for start in starts])
        return [start.dense() for start in starts]

    return seeds, count


def _may_prune(y: Tensor, rows: Tensor | None, hooked: bool) -> bool:
    if y.numel() == 0:
        return False
    found = not hooked and head_below(y.grad_fn) is not None
    if not found and rows is not None and y.numel() >= max(MIN_WIDTH, 4 * rows.numel()):
        cause = "does not come from a wide linear layer by rearranging and elementwise steps"
        cause = "may pass a hook" if hooked else cause
        log_slow_path("the head is not pruned: the output of shape %s %s", tuple(y.shape), cause)
    return found


def _limit_sharing(outputs: Sequence[Tensor], roots: Sequence[Node | None]) -> None:
    """Have each example's cotangent copied out before the first step that may not share one."""
    batched = [y for y in outputs if batch_levels(y)]

    def of_each_example(cotangent: Tensor | None) -> Tensor | None:
        if cotangent is None or all(batch_levels(y) <= batch_levels(cotangent) for y in batched):
            return cotangent
        zero = sum([y.new_zeros((), device=cotangent.device) for y in batched])
        return cotangent - zero.to(cotangent.dtype)  # type: ignore[union-attr]

    for node in nodes_below(roots if batched else [], through=_shares):
        if not _shares(node):
            node.register_prehook(lambda cotangents: tuple(map(of_each_example, cotangents)))


def _shares(node: Node) -> bool:
    return operation_of(node) in OUT_OF_PLACE or leaf_of(node) is not None
