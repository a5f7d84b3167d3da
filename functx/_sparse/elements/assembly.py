"""The numbers: the products of each stage, and their sum into the pattern's entries."""

import math
from functools import reduce

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from functx._core.products import Chunking, stacked_products
from functx._sparse.checking import check_lacking
from functx._sparse.compression import CHUNK_NUMBERS, pick
from functx._sparse.elements.chain import Chain
from functx._sparse.elements.layout import Layout
from functx._sparse.elements.reading import Value
from functx._torch.graph import results_of
from functx._torch.hooks import stopping_at


def blocks_of(chain: Chain, nodes: list[Node], chunk_size: int | None) -> list[Tensor]:
    """For each stage and each source of its blocks, the products `[products, *source]`."""
    with stopping_at([nodes[cut] for cut in chain.cuts]):
        return [
            block
            for value, stage in chain.stages.items()
            if stage.blocks
            for block in _products(chain, nodes, value, chunk_size)
        ]


def assembled(blocks: list[Tensor], layout: Layout, nnz: int, eps: float | None) -> Tensor:
    """The values `[nnz]`. Unless `eps` is None, what the pattern lacks must be rounding."""
    constant, parts = layout.constant, []
    flat = [block.to(constant).flatten() for block in blocks]
    for scale, factors in layout.terms:
        values = reduce(
            torch.mul, [flat[b] if at is None else pick(flat[b], at) for b, at in factors]
        )
        parts.append(values if scale == 1 else scale * values)
    summands = parts[0] if len(parts) == 1 else torch.cat([constant[:0], *parts])
    entries = constant.scatter_add(0, layout.targets, summands)
    if layout.columns is None:
        return entries
    if eps is not None:
        check_lacking(
            entries.detach()[nnz:],
            layout.columns,
            lambda: constant.abs().scatter_add(0, layout.targets, summands.detach().abs()),
            eps,
        )
    return entries[:nnz]


def _products(
    chain: Chain, nodes: list[Node], value: Value, chunk_size: int | None
) -> list[Tensor]:
    """Product `k` seeds row `k` of every element's block at once."""
    stage, like = chain.stages[value], results_of(nodes[value[0]])[value[1]]
    elements, stride, _ = next(iter(stage.blocks.values()))
    start, *ends = [GradientEdge(nodes[at], output) for at, output in (value, *stage.blocks)]

    def seeds(chunk: slice) -> list[Tensor]:
        if stage.products == 1:
            return [torch.ones(1, *chain.shape(value), dtype=like.dtype, device=like.device)]
        rows = torch.arange(stage.products, device=like.device)
        units = (
            (rows[chunk, None] == rows).to(like.dtype).view(-1, stage.products // stride, 1, stride)
        )
        return [units.repeat(1, 1, elements, 1).view(-1, *chain.shape(value))]

    def product(seed: list[Tensor]) -> list[Tensor]:
        found = torch.autograd.grad(
            [start],
            ends,
            seed,
            retain_graph=True,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        return [
            torch.zeros(chain.shape(cut), dtype=like.dtype, device=like.device) if x is None else x
            for cut, x in zip(stage.blocks, found, strict=True)
        ]

    longest = max([math.prod(chain.shape(v)) for v in (value, *stage.blocks)])
    chunking = Chunking(chunk_size or max(1, CHUNK_NUMBERS // longest))
    return stacked_products(product, seeds, stage.products, chunking, vectorize=stage.products > 1)
