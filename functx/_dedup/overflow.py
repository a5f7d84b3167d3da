"""Keeping sums of cotangents within the range of float16.

The cotangent of a distinct slice is the sum over its duplicates, so it can overflow anywhere inside
`f` where each of its terms would not. The tables therefore leave `f` as float32, and a backward
pass that overflows is taken again with a smaller loss scale.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from functx._core.dtypes import accumulation_dtype
from functx._core.eager import uncompiled
from functx._dedup.comparing import any_set
from functx._dedup.watching import NeedsAll
from functx._torch.graph import leaf_of, refuses_backward
from functx._torch.questions import can_read_values
from functx._torch.running import forward_grad_enabled
from functx._torch.subgraph import Edge, Subgraph, made_since, recorded_layers

_STEP = 16  # Each try divides the scale by this.


def widened(
    tables: Sequence[Tensor], start: int, total: int, read: Iterable[Tensor]
) -> Sequence[Tensor]:
    """`tables` in at least float32, with a backward pass that takes sums of `total` terms.

    Args:
        tables: An output of `f`, and perhaps its derivatives.
        start: The `nodes_so_far` before `f` ran.
        total: The number of slices.
        read: Tensors that `f` read. The graph itself leads only to those that are leaves.
    """
    known, sources = {(x.grad_fn, x.output_nr): x for x in read}, []
    inside = made_since(start)
    for views in recorded_layers(tables[:1]).values():
        graph = Subgraph(views.values(), inside)
        sources += [known.get(edge, leaf_of(edge[0])) for edge in graph.exits]
        if any(x is None for x in sources) or any(map(refuses_backward, graph.nodes)):
            raise NeedsAll("sums of their cotangents could overflow in float16")
    return _Widen.apply(total, len(tables), *tables, *sources) if sources else tables


def _wide(x: Tensor) -> Tensor:
    return x.to(accumulation_dtype(x.dtype), copy=True)


def _vjp(ctx: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradients go straight to what `f` read, and nothing is sent through the tables."""
    pairs = zip(ctx.saved_tensors, cotangents, strict=True)
    live = [(y, g) for y, g in pairs if g is not None and y.requires_grad]
    edges = ctx.next_functions[ctx.count :]
    exits = set(edges)
    graph = Subgraph([y for y, _ in live], lambda edge: edge not in exits)

    def pulled(scale: int) -> dict[Edge, Tensor]:
        roots, given = [y for y, _ in live], [(g / scale).to(y.dtype) for y, g in live]
        found = graph.pull_back(roots, given, torch.is_grad_enabled())
        return found if scale == 1 else {edge: _wide(g) * scale for edge, g in found.items()}

    def overflows(found: dict[Edge, Tensor]) -> bool:
        if not can_read_values(*found.values()):
            return True
        return any_set(
            [~g.sum(dtype=accumulation_dtype(g.dtype)).isfinite() for g in found.values()]
        )

    scale, found = 1, pulled(1)
    while scale < ctx.total and overflows(found):  # A mean of the terms is within their range.
        scale *= _STEP
        found = {edge: _finer(g, found[edge]) for edge, g in pulled(scale).items()}
    return [None] * ctx.count + [found.pop(edge, None) for edge in edges]


def _finer(scaled: Tensor, before: Tensor) -> Tensor:
    """`scaled`, with the entries that were already finite, and may now have lost their low bits."""
    if scaled.is_sparse:
        return scaled
    gap = before.detach() - scaled.detach()
    return scaled + torch.where(gap.isfinite(), gap, 0)


class _Widen(torch.autograd.Function):
    """From `count` tables and the tensors that they were computed from, to the tables."""

    @staticmethod
    def forward(total: int, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple([_wide(y) for y in tensors[:count]])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.total, ctx.count, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[: ctx.count])
        ctx.save_for_forward(*tensors[: ctx.count])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        with forward_grad_enabled():
            pairs = zip(ctx.saved_tensors, tangents[2:], strict=False)
            return tuple([_wide(torch.zeros_like(y) if t is None else t) for y, t in pairs])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *uncompiled(_vjp)(ctx, cotangents)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, Any]:
        return _Widen.apply(*inputs), dims[2 : 2 + inputs[1]]
