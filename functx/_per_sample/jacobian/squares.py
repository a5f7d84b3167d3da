"""Squared norms of Jacobian rows, and the check that factors give them accurately.

With `J = Σ_t l_t ⊗ r_t`, `|J|² = Σ_ts <l_t, l_s> <r_t, r_s>`. Where the terms cancel, that loses
twice as many digits as building `J` does, so there `J` is built.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functx._core.devices import widest_float
from functx._core.log import log_slow_path
from functx._per_sample.jacobian.blocks import (
    Block,
    Factors,
    entries,
    inner,
    may_work_in_place,
    of_samples,
    tiles_of_samples,
    widened,
    with_small_ones_joined,
)
from functx._torch.questions import can_read_values
from functx._torch.running import outside_transforms
from functx._torch.wrappers import whole_batch

_CANCELLATION = 64  # how much larger than `|J|²` the terms' magnitudes may add up to
_RUN = 2**12  # entries that `vector_norm` sums accurately


class _Expansion(NamedTuple):
    """The sum of the terms of `|J|²`, and what tells whether it can be trusted."""

    square: Tensor  # [B, O]
    magnitude: Tensor  # [B, O]: the sum of the terms' absolute values
    sides: list[Tensor]  # the Gram matrices of the factors


def squared_norms(
    blocks: Sequence[Block], per_block: bool = False
) -> tuple[list[Tensor | None], list[Block]]:
    """`|J|²` of each block as `[B, O]`, and the blocks as `guarded` returns them.

    Unless `per_block`, only their total has a meaning, and each is accurate relative to that.
    """
    squares, blocks = _expanded_and_guarded(blocks, per_block)
    for at, block in enumerate(blocks):
        if isinstance(block, list) and block[0].cancels:
            parts = tiles_of_samples(block)
            squares[at] = torch.cat([sum_of_squares(entries(of_samples(block, s))) for s in parts])
    return squares, blocks


def guarded(blocks: Sequence[Block]) -> list[Block]:
    """`blocks`, with `cancels` set on the factors whose inner products cannot be trusted."""
    factors = [block[0].right for block in blocks if isinstance(block, list)]
    if not (factors and can_read_values(*factors)):
        return [_guarded_blindly(block) for block in blocks]
    with torch.no_grad():
        return _expanded_and_guarded(blocks, per_block=False)[1]


def total(squares: Sequence[Tensor | None]) -> Tensor | None:
    """The sum of those that are not None."""
    present = [square for square in squares if square is not None]
    return sum(present[1:], present[0]) if present else None


def sum_of_squares(x: Tensor) -> Tensor:
    """`(|x| ** 2).sum(-1)`, in at least float32."""
    x = widened(x)
    if x.numel() <= 4 * _RUN or not may_work_in_place([x]):
        return squared(x).sum(-1)
    if x.shape[-1] <= _RUN:  # A norm needs no temporary, but has no second derivative at zero.
        return torch.linalg.vector_norm(x, dim=-1).square()
    runs, rest = x.split([x.shape[-1] // _RUN * _RUN, x.shape[-1] % _RUN], -1)
    squares = sum_of_squares(torch.unflatten(runs, -1, (-1, _RUN))).sum(-1)
    return squares + sum_of_squares(rest) if rest.numel() else squares


def squared(x: Tensor) -> Tensor:
    """`|x| ** 2`, with derivatives at zero."""
    return (x * x.conj()).real if x.is_complex() else x * x


def _expanded_and_guarded(
    blocks: Sequence[Block], per_block: bool
) -> tuple[list[Tensor | None], list[Block]]:
    factors = [block[0].right for block in blocks if isinstance(block, list)]
    can_check = len(factors) > 0 and can_read_values(*factors)
    blocks = list(blocks) if can_check else [_guarded_blindly(block) for block in blocks]
    squares: list[Tensor | None] = []
    expansions = {}
    for at, block in enumerate(blocks if per_block else with_small_ones_joined(blocks, blocks)):
        if isinstance(block, list):
            expansions[at] = _expand(widened(block))
            squares.append(expansions[at].square)
        else:
            squares.append(None if block is None else sum_of_squares(block))
    if can_check and factors[0].numel():
        for at in _unsound(expansions, None if per_block else total(squares)):
            blocks[at] = _marked(blocks[at])
    return squares, blocks


def _expand(block: list[Factors]) -> _Expansion:
    if _is_one_product(block):
        sides = [sum_of_squares(block[0].left), sum_of_squares(block[0].right)]
        square = (sides[0] * sides[1]).sum((2, 3))
        return _Expansion(square, square, sides)
    terms, sides = [], []
    for at, a in enumerate(block):
        for b in block[at:]:
            left, right = inner(a.left, b.left), inner(a.right, b.right)
            terms.append((left * right).real.flatten(2) * (1 if a is b else 2))
            if a is b:
                sides += [right] if a.is_lookup else [left, right]
    joined = torch.cat(terms, 2) if len(terms) > 1 else terms[0]
    return _Expansion(joined.sum(-1), joined.detach().abs().sum(-1), sides)


def _unsound(expansions: dict[int, _Expansion], overall: Tensor | None) -> list[int]:
    """The blocks that fail the check for some sample, in some example of an outer `vmap`."""
    with torch.no_grad():
        magnitudes = torch.stack([x.magnitude for x in expansions.values()])
        if overall is None:
            overall = torch.stack([x.square for x in expansions.values()])
        sound = (magnitudes <= _CANCELLATION * overall).flatten(1).all(1)
        # Beside a huge side, the other's squares can underflow although `J` itself is ordinary.
        ends = [side for x in expansions.values() for side in x.sides]
        largest = torch.stack([x.real.amax() for x in ends])
        in_range = largest < min(torch.finfo(x.dtype).max for x in ends) ** (1 / 3)
    flags = whole_batch(torch.cat([sound, in_range]))
    with outside_transforms():
        verdicts = iter(flags.reshape(-1, flags.shape[-1]).all(0).tolist())
    cancelling = {at for at in expansions if not next(verdicts)}
    huge = {at for at, x in expansions.items() for _ in x.sides if not next(verdicts)}
    if cancelling | huge:
        log_slow_path(
            "per-sample Jacobians: the factors of %s parameters cancel, or are huge or not "
            "finite, so their entries are built",
            len(cancelling | huge),
        )
    return sorted(cancelling | huge)


def _guarded_blindly(block: Block) -> Block:
    """The same Jacobian in a form that needs no check, for where values cannot be read."""
    if not isinstance(block, list):
        return block
    term = widened(block)[0]
    if _is_one_product(block):  # It cannot cancel. Sides of one size cannot leave the range.
        left, right = (side.detach().abs().amax(-1, keepdim=True) for side in term[:2])
        scale = ((right.log2() - left.log2()) / 2).round().nan_to_num(0, 0, 0).exp2()
        return [Factors(term.left * scale, term.right / scale, term.height)]
    if term.right.real.dtype == torch.float32 and widest_float(term.right.device) == torch.float64:
        return widened(block, torch.float64)  # which has twice the digits to lose
    return _marked(block)


def _is_one_product(block: list[Factors]) -> bool:
    return len(block) == 1 and block[0].tokens == 1 and not block[0].is_lookup


def _marked(block: Block) -> Block:
    assert isinstance(block, list)
    return [Factors(term.left, term.right, term.height, cancels=True) for term in block]
