"""A Jacobian from its products with unit vectors, a chunk of them at a time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import vmap

from functx._core.chunking import chunked
from functx._core.memory import check_fits
from functx._masked.positions import take
from functx._torch.running import in_forward_ad, in_transform, is_traced
from functx._torch.wrappers import is_recorded, whole_batch

# From a vector to its product with a matrix, and to tensors that do not depend on the vector.
Product = Callable[[list[Tensor]], tuple[list[Tensor], list[Tensor]]]


class Chunking(NamedTuple):
    """How many products to take at once, and whether to show a bar, under `label`."""

    size: int | None
    progress: bool
    label: str


def stacked_rows(
    pull: Callable[[list[Tensor]], Sequence[Tensor]],
    outputs: Sequence[Tensor],
    columns: Sequence[Tensor | None],
    chunking: Chunking,
) -> list[Tensor]:
    """For each input, its `columns` of the gradient of each entry of `outputs`, stacked."""

    def row(cotangents: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [take(*pair) for pair in zip(pull(cotangents), columns, strict=True)], []

    def rows(shared: bool) -> list[Tensor]:
        loop = chunking.size == 1
        return stacked_products(row, outputs, [None] * len(outputs), chunking, shared, loop)[0]

    try:
        return rows(shared=True)
    except RuntimeError as error:
        # A backward step that writes into its cotangent needs one for each example.
        if not (in_transform() and "vmap" in str(error)):
            raise
    return rows(shared=False)


def stacked_products(
    product: Product,
    like: Sequence[Tensor],
    positions: Sequence[Tensor | None],
    chunking: Chunking,
    shared: bool = False,
    loop: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """The products with the unit vector at each position, stacked, and `product`'s second result.

    Args:
        product: A function of tensors shaped like `like`.
        like: The space of the unit vectors.
        positions: For each of `like`, flat positions in it, or None for all.
        chunking: How to cut the work.
        shared: Whether one set of unit vectors serves all the examples of an outer `vmap`.
            Whatever `product` does before it meets a batched tensor is then done once.
        loop: Whether to take chunks of one without `vmap`, for operations that it cannot batch.
    """
    ids, size = [], 0
    for x, chosen in zip(like, positions, strict=True):
        own = torch.arange(x.numel(), device=x.device) if chosen is None else chosen.flatten()
        ids.append(own.to(like[0].device) + size)
        size += x.numel()
    ones_at = torch.cat(ids)
    total = len(ones_at)
    if total == 0:  # The product with a zero vector gives the shapes.
        ones_at = torch.full((1,), -1, device=ones_at.device)
    at_once = min(total, chunking.size or total)
    _check_fits(at_once, like, "the unit vectors of one chunk", "pass a smaller chunk_size", shared)

    def run(chunk: slice) -> tuple[list[Tensor], list[Tensor]]:
        units = _unit_vectors(ones_at[chunk], like, shared)
        if loop:
            piece, aux = product([unit[0] for unit in units])
            return [x.unsqueeze(0) for x in piece], aux
        piece, aux = vmap(product)(units)
        return piece, [x[0] for x in aux]

    pieces: list[list[Tensor]] = []
    stacked: list[Tensor] = []
    with chunked(len(ones_at), chunking.size, chunking.progress, chunking.label) as chunks:
        for chunk in chunks:
            piece, aux = run(chunk)
            if at_once == total:
                stacked = piece if total else [x[:0] for x in piece]
                continue
            if chunk.start == 0:
                check_result_fits(total, [x[0] for x in piece])
                if _may_fill_in_place(piece):
                    stacked = [x.new_empty((total, *x.shape[1:])) for x in piece]
            if stacked:
                for whole, part in zip(stacked, piece, strict=True):
                    whole[chunk] = part
            else:
                pieces.append(piece)
            del piece  # before the next is computed
    return stacked or [torch.cat(parts) for parts in zip(*pieces, strict=True)], aux


def check_result_fits(copies: int, like: Sequence[Tensor]) -> None:
    """Refuse a Jacobian that is `copies` times the size of `like` and could not be allocated."""
    fix = "select less with mask or input_mask, or call it on fewer examples at a time"
    _check_fits(copies, like, "this Jacobian", fix, shared=False)


def _check_fits(copies: int, like: Sequence[Tensor], what: str, fix: str, shared: bool) -> None:
    if is_traced():
        return
    sizes = [math.prod((x if shared else whole_batch(x)).shape) * x.itemsize for x in like]
    check_fits(copies * sum(sizes), like[0].device, what, fix)


def _unit_vectors(ones_at: Tensor, like: Sequence[Tensor], shared: bool) -> list[Tensor]:
    """For each of `like`, its part `[len(ones_at), *shape]` of the vectors."""
    units, start = [], 0
    for x in like:
        own = torch.arange(start, start + x.numel(), device=x.device).view(x.shape)
        hits = ones_at.to(x.device).view(-1, *[1] * x.ndim) == own
        units.append(hits.to(x.dtype) if shared else torch.where(hits, 1, x.new_zeros(())))
        start += x.numel()
    return units


def _may_fill_in_place(piece: Sequence[Tensor]) -> bool:
    """Filling halves the peak of `cat`, but a derivative would copy the whole for each chunk."""
    return not (is_traced() or in_forward_ad() or any(is_recorded(x) for x in piece))
