"""The one loop of products: a linear map applied to many seeds, a chunk of them at a time.

A Jacobian's rows are vjps with unit vectors, its columns are jvps with them, and a sparse
Jacobian's colours are products with sums of them. Each is `cat(vmap(product)(seeds(chunk)))`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functx._core.chunking import chunked
from functx._core.memory import check_fits
from functx._torch.products import over_first_dim
from functx._torch.running import in_forward_ad, is_traced
from functx._torch.wrappers import is_recorded


class Chunking(NamedTuple):
    """How many products to take at once, and whether to show a bar, under `label`."""

    size: int | None = None
    progress: bool = False
    label: str = ""


def stacked_products(
    product: Callable[[list[Tensor]], Sequence[Tensor]],
    seeds: Callable[[slice], list[Tensor]],
    count: int,
    chunking: Chunking,
    *,
    keep: Callable[[slice, Sequence[Tensor]], Sequence[Tensor]] | None = None,
    length: int | None = None,
    vectorize: bool = True,
) -> list[Tensor]:
    """The products with `count` seeds, joined along a first dim.

    Args:
        product: From one seed to its product, each a list of tensors.
        seeds: The seeds of a chunk, stacked. Without any, it gets one empty chunk.
        count: How many seeds there are.
        chunking: How to cut the work.
        keep: From a chunk and its stacked products, to the part of them that is wanted.
        length: The total extent of what `keep` returns along the first dim, if not `count`.
        vectorize: False takes chunks of one without `vmap`, for operators that it cannot batch.
    """
    length = count if length is None else length
    pieces: list[Sequence[Tensor]] = []
    stacked: list[Tensor] = []
    done = 0
    with chunked(count, chunking.size if vectorize else 1, *chunking[1:]) as chunks:
        for chunk in chunks:
            piece = _products(product, seeds(chunk), vectorize)
            piece = piece if keep is None else keep(chunk, piece)
            if chunk.stop - chunk.start == count:
                stacked = list(piece)
                continue
            if chunk.start == 0:
                check_jacobian_fits(length, piece, lead=1)
                if _may_fill_in_place(piece):
                    stacked = [x.new_empty((length, *x.shape[1:])) for x in piece]
            if stacked:
                for whole, part in zip(stacked, piece, strict=True):
                    whole[done : done + len(part)] = part
                done += len(piece[0])
            else:
                pieces.append(piece)
            del piece  # before the next is computed
    return stacked or [torch.cat(parts) for parts in zip(*pieces, strict=True)]


def unit_vectors(
    like: Sequence[Tensor], positions: Sequence[Tensor | None], shared: bool
) -> tuple[Callable[[slice], list[Tensor]], int]:
    """Seeds for `stacked_products` that each hold a single one, and their count.

    Args:
        like: Tensors that together have the shape of a seed.
        positions: For each of `like`, the flat positions that get a seed, or None for all.
        shared: Whether one set of seeds serves all the examples of an outer `vmap`. Whatever a
            product does before it meets a batched tensor is then done once.
    """
    ids, starts = [], [0]
    for x, chosen in zip(like, positions, strict=True):
        own = torch.arange(x.numel(), device=x.device) if chosen is None else chosen.flatten()
        ids.append(own.to(like[0].device) + starts[-1] if starts[-1] else own.to(like[0].device))
        starts.append(starts[-1] + x.numel())
    ones_at = ids[0] if len(ids) == 1 else torch.cat(ids)

    def seeds(chunk: slice) -> list[Tensor]:
        size = (chunk.stop - chunk.start) * sum([x.numel() * x.itemsize for x in like])
        what, fix = "the unit vectors of one chunk", "pass a smaller chunk_size"
        check_fits(size, like[0].device, what, fix, per_example=() if shared else like)
        units = []
        for x, start in zip(like, starts, strict=False):
            own = torch.arange(start, start + x.numel(), device=x.device).view(x.shape)
            hits = ones_at[chunk].to(x.device).view(chunk.stop - chunk.start, *[1] * x.ndim) == own
            units.append(hits.to(x.dtype) if shared else torch.where(hits, 1, x.new_zeros(())))
        return units

    return seeds, len(ones_at)


def pull_back(
    roots: Sequence[Any], inputs: list[Tensor], cotangents: list[Tensor], create_graph: bool
) -> list[Tensor]:
    """A vjp from tensors or gradient edges that keeps the graph, with zeros where there is none."""
    live = [at for at, y in enumerate(roots) if not isinstance(y, Tensor) or y.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if live:
        ends, given = [roots[at] for at in live], [cotangents[at] for at in live]
        found = torch.autograd.grad(ends, inputs, given, True, create_graph, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


def check_jacobian_fits(copies: int, like: Sequence[Tensor], lead: int = 0) -> None:
    """Refuse a Jacobian `copies` times the size of `like`, less its first `lead` dims."""
    size = copies * sum([math.prod(x.shape[lead:]) * x.itemsize for x in like])
    fix = "select less with mask or input_mask, or call it on fewer examples at a time"
    if like:
        check_fits(size, like[0].device, "this Jacobian", fix, per_example=like)


def _products(
    product: Callable[[list[Tensor]], Sequence[Tensor]], seeds: list[Tensor], vectorize: bool
) -> Sequence[Tensor]:
    if len(seeds[0]) == 0:  # Many operators fail under an empty `vmap`. A zero seed gives shapes.
        zero = [x.new_zeros((1, *x.shape[1:])) for x in seeds]
        return [x[:0] for x in _products(product, zero, vectorize)]
    if vectorize:
        return over_first_dim(product, seeds)
    return [x.unsqueeze(0) for x in product([seed[0] for seed in seeds])]


def _may_fill_in_place(piece: Sequence[Tensor]) -> bool:
    """Filling halves the peak of `cat`, but a derivative would copy the whole for each chunk."""
    return not (is_traced() or in_forward_ad() or any(is_recorded(x) for x in piece))
