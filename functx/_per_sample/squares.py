"""Squared norms of Jacobian rows, and the check that factors give them accurately.

With `J = Σ_t l_t ⊗ r_t`, `|J|² = Σ_ts <l_t, l_s> <r_t, r_s>`. Where the terms cancel, that loses
twice as many digits as building `J` does, so there `J` is built.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from functx._core.eager import uncompiled
from functx._per_sample.blocks import CACHED, Block, Factors, entries, inner, tiles, widened
from functx._torch.running import outside_transforms
from functx._torch.wrappers import whole_batch

_CANCELLATION = 64  # how much larger than `|J|²` the terms' magnitudes may add up to


def squared_norms(blocks: Sequence[Block]) -> Tensor | None:
    """`|J|²` as `[B, O]`, or None if every block is."""
    squares, blocks = _squares_and_marks(blocks)
    for at, block in enumerate(blocks):
        if isinstance(block, Factors) and block.cancels:
            samples, outputs = block.lead
            parts = tiles(samples, outputs * math.prod(block.weight_shape), CACHED)
            squares[at] = torch.cat([_square_of_entries(block, part) for part in parts])
    return _total(squares)


def with_cancellation_marked(blocks: Sequence[Block]) -> list[Block]:
    """`blocks`, with `cancels` set on the factors whose inner products cannot be trusted."""
    factors = {at: block for at, block in enumerate(blocks) if isinstance(block, Factors)}
    if any(block.right.shape[3] != 1 for block in factors.values()):
        with torch.no_grad():
            return _squares_and_marks(blocks)[1]
    # A lone term cannot cancel.
    return _marked(blocks, {at: _in_range(block) for at, block in factors.items()})


def _squares_and_marks(blocks: Sequence[Block]) -> tuple[list[Tensor | None], list[Block]]:
    squares: list[Tensor | None] = []
    bounds = {}
    for at, block in enumerate(blocks):
        if isinstance(block, Factors):
            terms = _terms(widened(block))
            squares.append(terms.real.sum(-1))
            bounds[at] = torch.where(_in_range(block), terms.detach().abs().sum(-1), math.nan)
        else:
            squares.append(None if block is None else _sum_of_squares(widened(block)))
    total = _total(squares)
    if total is None or not bounds:
        return squares, list(blocks)
    limit = _CANCELLATION * total.detach()
    return squares, _marked(blocks, {at: (bound <= limit).all() for at, bound in bounds.items()})


def _marked(blocks: Sequence[Block], sound: dict[int, Tensor]) -> list[Block]:
    """`blocks`, with `cancels` set unless `sound` holds, in every example of an outer `vmap`."""
    if not sound or (flags := torch.stack(list(sound.values()))).is_meta:
        return list(blocks)
    # A graph break in `f` leaves the compiler to meet these factors.
    verdicts = dict(zip(sound, uncompiled(_everywhere)(flags), strict=True))
    return [
        block._replace(cancels=not verdicts[at]) if isinstance(block, Factors) else block
        for at, block in enumerate(blocks)
    ]


def _everywhere(flags: Tensor) -> list[bool]:
    size, examples = len(flags), whole_batch(flags)
    with outside_transforms():
        return examples.reshape(-1, size).all(0).tolist()


def _terms(block: Factors) -> Tensor:
    """The terms of `|J|²`, as `[B, O, G * T * T]`."""
    if block.right.shape[3] == 1 and not block.is_lookup:
        return (_sum_of_squares(block.left) * _sum_of_squares(block.right)).flatten(2)
    return (inner(block.left, block.left) * inner(block.right, block.right)).flatten(2)


def _in_range(block: Factors) -> Tensor:
    """Beside a huge side, the other's squares can underflow although `J` itself is ordinary."""
    sides = [block.right] if block.is_lookup else [block.left, block.right]
    if block.right.numel() == 0:
        return torch.ones((), dtype=torch.bool, device=block.right.device)
    largest = torch.stack([widened(side.detach()).abs().amax() for side in sides]).amax()
    return largest < torch.finfo(largest.dtype).max ** (1 / 6)


def _square_of_entries(block: Factors, samples: slice) -> Tensor:
    return _sum_of_squares(entries(widened(block.map(lambda side: side[samples]))))


def _sum_of_squares(x: Tensor) -> Tensor:
    return (x * x.conj()).real.sum(-1)


def _total(squares: Sequence[Tensor | None]) -> Tensor | None:
    present = [square for square in squares if square is not None]
    return sum(present[1:], present[0]) if present else None
