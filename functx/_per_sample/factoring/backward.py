"""One sample's Jacobian, from the autograd graph of its outputs.

The backward pass stops at the results of the layers that are worth factoring, and runs on to the
other parameters.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from functx._core.dtypes import accumulation_dtype
from functx._core.modes import full_precision
from functx._core.zeros import with_structural_zeros
from functx._masked import Start, head_below, starts_below
from functx._per_sample.arguments.outputs import Outputs
from functx._per_sample.factoring.layers import (
    Consumers,
    Use,
    consumers_in,
    join,
    joined_size,
    uses_of,
)
from functx._torch.graph import leaf_of, result_shape
from functx._torch.products import over_first_dim

NEVER = 2**62  # as the size from which to factor
_PAIR_COST = 64  # of two tokens, relative to that of one entry of a head's result

# From a cotangent of each root and whether it is the last, to the gradient at each target.
Pull = Callable[[list[Tensor], bool], Sequence[Tensor | None]]


class Plan(NamedTuple):
    """What to do about each parameter, by its position."""

    factored: dict[int, list[Use]]
    opaque: list[int]  # matrices that `f` uses in a way that has no factors
    size: int  # how many numbers one sample's Jacobian will hold, at the most
    starts: list[Start]  # of the backward pass, if it skips a wide last layer


def make_plan(
    y: Tensor, params: Sequence[Tensor], smallest: int, consumers: Consumers | None = None
) -> Plan:
    """Factor the parameters whose Jacobians have more entries than their factors and `smallest`."""
    rows, factored, opaque = y.numel(), {}, []
    starts = _starts_below_head(y) if smallest < NEVER else []
    sizes = [rows * x.numel() for x in params]
    matrices = [at for at, x in enumerate(params) if x.ndim > 1 and sizes[at] > smallest]
    if matrices and y.grad_fn is not None:
        consumers = consumers if consumers and not starts else consumers_in(y, starts)
        nodes: dict[int, Node] = {id(leaf_of(node)): node for node in consumers}
        for at in matrices:
            source = params[at].grad_fn or nodes.get(id(params[at]))
            if source is None or source not in consumers:
                sizes[at] = 0
            elif (uses := uses_of(source, tuple(params[at].shape), consumers)) is None:
                opaque += [at] if params[at].numel() > max(params[at].shape) else []
            elif joined_size(uses, rows) < sizes[at]:
                factored[at], sizes[at] = uses, joined_size(uses, rows)
    return Plan(factored, opaque, sum(sizes) + rows**2, starts)


def _starts_below_head(y: Tensor) -> list[Start]:
    """Pruning a head makes a token of each output, and tokens cost their square."""
    head, rows = head_below(y.grad_fn), y.numel()
    if head is None or not 0 < _PAIR_COST * rows**2 <= math.prod(result_shape(head)):
        return []
    return starts_below(y, torch.arange(rows, device=y.device), torch.ones(rows, device=y.device))


def backward(
    y: Tensor,
    real: Tensor,
    params: Sequence[Tensor],
    plan: Plan,
    create_graph: bool,
    keep_graph: bool,
    vectorize: bool = True,
    keeps_zeros: bool = False,
) -> list[list[Tensor]]:
    """The tensors of each parameter's block for one sample. `real` is `as_real(y)`.

    With `keeps_zeros`, no NaN spreads from an output that the mask dropped. Factors would pair it
    with that output's zero, so the plan must have none.
    """
    targets: list[Tensor | GradientEdge] = []
    starts = plan.starts
    for at, x in enumerate(params):
        for node in [use.node for use in plan.factored.get(at, [])]:
            if isinstance(node, Start):  # It is a factor already.
                starts = [start for start in starts if start is not node]
            else:
                targets.append(GradientEdge(node, 0))
        targets += [] if at in plan.factored else [x]

    def pull(cotangents: list[Tensor], is_last: bool) -> Sequence[Tensor | None]:
        return torch.autograd.grad(
            [start.tensor for start in starts] or [real],  # type: ignore[arg-type]
            targets,  # type: ignore[arg-type]
            cotangents,
            retain_graph=keep_graph or not is_last,
            create_graph=create_graph,
            allow_unused=True,
        )

    def pull_exactly(cotangents: list[Tensor], is_last: bool) -> Sequence[Tensor | None]:
        found = with_structural_zeros(lambda seeds: pull(seeds, is_last), [real])(cotangents)
        return [None if x is None else x + 0.0 for x in found]  # which leaves no -0.0

    gradients: Iterator[Tensor | None] = repeat(None)
    if targets and (starts or not plan.starts):
        product = pull_exactly if keeps_zeros else pull
        gradients = iter(_rows_of(y, real, product, len(targets), vectorize, starts))

    def cotangents_of(use: Use) -> Tensor | None:
        return use.node.values if isinstance(use.node, Start) else next(gradients)

    blocks = []
    for at in range(len(params)):
        if uses := plan.factored.get(at):  # A custom backward pass may send a layer None.
            found = [(use, g) for use in uses if (g := cotangents_of(use)) is not None]
            blocks.append(join([use for use, _ in found], [g for _, g in found], y.numel()))
        else:
            blocks.append(_as_block(next(gradients), y.numel(), params[at].numel()))
    return blocks


def accumulated(
    y: Tensor, real: Tensor, params: Sequence[Tensor], others: Sequence[Tensor]
) -> list[list[Tensor]]:
    """The same without factors, by `.backward()`. The `.grad` of `others` is left as it was."""

    def pull(cotangents: list[Tensor], is_last: bool) -> list[Tensor | None]:
        for x in [*params, *others]:
            x.grad = None
        real.backward(cotangents[0], retain_graph=not is_last)
        return [x.grad for x in params]

    before = [x.grad for x in others]
    try:
        rows = _rows_of(y, real, pull, len(params), vectorize=False)
        return [_as_block(own, y.numel(), x.numel()) for own, x in zip(rows, params, strict=True)]
    finally:
        for x, gradient in zip(others, before, strict=True):
            x.grad = gradient


def packed(
    blocks: list[list[Tensor]], values: Tensor, aux: list[Tensor], outputs: Outputs
) -> tuple[list[Tensor], tuple[list[int], Outputs]]:
    """One sample's results as those of a `Task`: its tensors, and how to take them apart."""
    tensors = [values, *[x for block in blocks for x in block], *aux]
    return tensors, ([len(block) for block in blocks], outputs)


def as_real(y: Tensor) -> Tensor:
    """`y`, or its real parts and then its imaginary ones."""
    return torch.stack([y.real, y.imag]) if y.is_complex() else y


def _rows_of(
    y: Tensor, real: Tensor, pull: Pull, count: int, vectorize: bool, starts: Sequence[Start] = ()
) -> Sequence[Tensor | None]:
    """The gradients of all entries of `y` at `count` targets, each with the O entries in front.

    If there is just one, it has no dim.
    """
    size = real.numel()
    if size == 0 or not real.requires_grad:
        return [None] * count
    reached: list[bool] = []

    def tensors(cotangents: list[Tensor], is_last: bool = True) -> list[Tensor]:
        gradients = pull(cotangents, is_last)
        reached[:] = [x is not None for x in gradients]
        return [x.to_dense() if x.is_sparse else x for x in gradients if x is not None]

    # The cotangents are not batched, so that the samples share what work they can.
    basis = torch.eye(size, dtype=real.dtype, device=real.device).view(size, *real.shape)
    seeds = [start.dense() for start in starts] or [basis]
    with full_precision(real.device):
        if size == 1:
            rows = tensors([x[0] for x in seeds])
        elif vectorize:
            rows = list(over_first_dim(tensors, seeds))
        else:
            each = [tensors([x[at] for x in seeds], at == size - 1) for at in range(size)]
            rows = [torch.stack(own) for own in zip(*each, strict=True)]
    if y.is_complex():
        rows = [torch.complex(*x.to(accumulation_dtype(x.dtype)).chunk(2)) for x in rows]
    found = iter(rows)
    return [next(found) if is_reached else None for is_reached in reached]


def _as_block(rows: Tensor | None, outputs: int, size: int) -> list[Tensor]:
    """The tensors of the block whose entries are `rows`."""
    if rows is None:
        return []
    return [rows if rows.shape == (outputs, size) else rows.reshape(outputs, size)]
