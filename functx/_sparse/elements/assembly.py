"""The numbers: the products of each stage, and their sum into the pattern's entries."""

from functools import reduce

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from functx._core.dtypes import cast
from functx._core.log import log_slow_path
from functx._core.products import Chunking, stacked_products
from functx._core.zeros import is_spoiled
from functx._sparse.checking import check_lacking
from functx._sparse.compression import CHUNK_NUMBERS
from functx._sparse.elements.chain import Chain, Value
from functx._sparse.elements.costs import elements_pay
from functx._sparse.elements.layout import Layout
from functx._sparse.elements.reading import Graph, read
from functx._sparse.elements.rules import RULES
from functx._sparse.indices import taken
from functx._sparse.plan import Plan
from functx._sparse.problem import Options
from functx._torch.graph import results_of
from functx._torch.hooks import stopping_at
from functx._torch.questions import may_be_differentiated
from functx._torch.recording import Recorded
from functx._torch.wrappers import is_batched, whole_batch


def by_elements(
    call: Recorded, plan: Plan, options: Options, eps: float | None
) -> tuple[Tensor, Tensor | None] | None:
    """What `assembled` gives for the Jacobian of a call, or None where colours are the better way.

    Once a family of functions has taken colours with a pattern, its graphs are not read again.
    """
    x, key = call.start, (options.family, options.check)
    reason = plan.declined.get(key)
    if reason is None and (graph := read(call.end, x)):
        use = "once" if options.once else "often"
        if not elements_pay(graph.chain, plan.count, len(plan.rows), options.check, use):
            reason = plan.declined[key] = _why_not(graph.chain)
        elif any(map(is_batched, graph.indices)):
            reason = "vmap gives each example other indices"
        else:
            indices = [whole_batch(index) for index in graph.indices]
            if layout := plan.layouts.of(graph.chain, indices, x.dtype, x.device):
                blocks = blocks_of(graph, options.chunk_size)
                if not (blocks and is_spoiled(blocks)):
                    values, lacking = assembled(blocks, layout, eps)
                    return cast(values, x.dtype), lacking
                reason = "an element has a NaN or an infinite slope"
            else:
                reason = plan.declined[key] = "too many elements meet at one index"
    if reason:
        log_slow_path("a sparse matrix takes %s colours, not elements: %s", plan.count, reason)
    return None


def blocks_of(graph: Graph, chunk_size: int | None) -> list[Tensor]:
    """For each stage and each source of its blocks, the products `[products * source]`."""
    with stopping_at([graph.nodes[cut] for cut in graph.chain.cuts]):
        return [
            block.flatten()
            for value, stage in graph.chain.stages.items()
            if stage.blocks
            for block in _products(graph, value, chunk_size)
        ]


def assembled(
    blocks: list[Tensor], layout: Layout, eps: float | None
) -> tuple[Tensor, Tensor | None]:
    """The values `[nnz]`, and unless `eps` is None those of any entries that the pattern lacks.

    These must be small, and are 0 where their terms cancel to that rounding.
    """
    constant, parts = layout.constant, []
    blocks = [block.to(constant) for block in blocks]
    for scale, factors in layout.terms:
        numbers = [blocks[b] if at is None else taken(blocks[b], at) for b, at in factors]
        part = reduce(torch.mul, numbers)
        parts.append(part if scale == 1 else scale * part)
    summands = parts[0] if len(parts) == 1 else torch.cat([constant[:0], *parts])
    sums = constant.scatter_add(0, layout.targets, summands)
    if layout.columns is None:
        return sums, None
    values, lacking = sums[: layout.nnz], sums[layout.nnz :]
    if eps is None:
        return values, None
    small = check_lacking(
        lacking.detach(),
        layout.columns,
        lambda: constant.abs().scatter_add(0, layout.targets, summands.detach().abs()),
        eps,
    )
    return values, lacking - lacking.detach() + small if may_be_differentiated(sums) else small


def _products(graph: Graph, value: Value, chunk_size: int | None) -> list[Tensor]:
    """Product `k` seeds row `k` of every element's block at once."""
    chain, nodes, _ = graph
    stage, like = chain.stages[value], results_of(nodes[value[0]])[value[1]]
    elements, stride, _ = next(iter(stage.blocks.values()))
    start, *ends = [GradientEdge(nodes[at], output) for at, output in (value, *stage.blocks)]
    kind = {"dtype": like.dtype, "device": like.device}

    def seeds(chunk: slice) -> list[Tensor]:
        rows = torch.arange(stage.products, device=like.device)
        units = (rows[chunk, None] == rows).to(like.dtype)
        units = units.view(-1, stage.products // stride, 1, stride).repeat(1, 1, elements, 1)
        return [units.view(-1, *chain.shape(value))]

    def product(seed: list[Tensor]) -> list[Tensor]:
        nests = torch.is_grad_enabled()
        found = torch.autograd.grad(
            [start], ends, seed, retain_graph=True, create_graph=nests, allow_unused=True
        )
        return [
            torch.zeros(chain.shape(cut), **kind) if x is None else x
            for cut, x in zip(stage.blocks, found, strict=True)
        ]

    if stage.products == 1:
        return product([torch.ones(chain.shape(value), **kind)])
    longest = max([chain.size(v) for v in (value, *stage.blocks)])
    chunking = Chunking(chunk_size or max(1, CHUNK_NUMBERS // longest))
    return stacked_products(product, seeds, stage.products, chunking)


def _why_not(chain: Chain) -> str:
    """Why a function that gathers or scatters by tensors takes colours, or "" for any other."""
    if not chain.indices:
        return ""
    if unknown := {
        op.name: None for op in chain.operations if op.name not in RULES and op.operands
    }:
        return f"{', '.join(unknown)} may mix the elements"
    rows = max([stage.products for stage in chain.stages.values()])
    return f"blocks of {rows} rows would be no cheaper"
