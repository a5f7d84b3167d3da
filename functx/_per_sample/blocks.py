"""The Jacobian of one parameter, for a batch of B samples with O outputs each.

A layer multiplies each of T tokens by its weight, so the weight's Jacobian is a sum of T outer
products of an input and a cotangent. Where those factors are smaller than the sum, they are kept.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from functx._core.checks import accumulation_dtype
from functx._core.chunking import chunks
from functx._torch.running import in_forward_ad, in_transform, is_traced

CACHED = 2**18  # entries of a temporary that stays in the processor's cache


class Factors(NamedTuple):
    """`J[b, o, g, m, n] = Σ_t left[b, o, g, t, m] * right[b, o, g, t, n]`, for G groups.

    A side that is the same for all outputs has O = 1. For an embedding, `left` is one-hot, and is
    stored as the ids `[B, 1, 1, T, 1]`.
    """

    left: Tensor
    right: Tensor
    height: int  # M
    cancels: bool = False  # whether rounding forbids any shortcut past the entries of J

    @property
    def is_lookup(self) -> bool:
        return self.left.dtype == torch.int64

    @property
    def weight_shape(self) -> tuple[int, int, int]:
        return self.right.shape[2], self.height, self.right.shape[4]

    @property
    def lead(self) -> tuple[int, int]:
        """B and O."""
        outputs = self.left.shape[1] if self.right.shape[1] == 1 else self.right.shape[1]
        return self.right.shape[0], outputs

    def map(self, f: Callable[[Tensor], Tensor]) -> "Factors":
        return self._replace(left=f(self.left), right=f(self.right))


# Factors, the entries `[B, O, P]`, or None for a parameter that the output does not depend on.
Block: TypeAlias = Factors | Tensor | None


_B = TypeVar("_B", bound=Factors | Tensor)


def map_block(f: Callable[[Tensor], Tensor], block: Block) -> Block:
    """`block` with `f` applied to each of its tensors."""
    return block.map(f) if isinstance(block, Factors) else None if block is None else f(block)


def tensors_of(blocks: Sequence[Block]) -> list[Tensor]:
    """Every tensor that `blocks` hold."""
    parts = [b[:2] if isinstance(b, Factors) else (b,) for b in blocks if b is not None]
    return [x for part in parts for x in part]


def form(block: Block) -> list[Any]:
    """What must agree for blocks to be concatenated as they are."""
    return [(x.shape[1:], x.dtype) for x in tensors_of([block])]


def stacked(blocks: Sequence[Block], sizes: Sequence[int]) -> Block:
    """One parameter's blocks for runs of `sizes` samples, as one block."""
    present = [block for block in blocks if block is not None]
    if not present:
        return None
    if any(form(block) != form(present[0]) for block in present):
        blocks = [None if block is None else entries(block) for block in blocks]
        present = [block for block in blocks if block is not None]
    sides = []
    for side, like in enumerate(tensors_of(present[:1])):
        parts = [
            like.new_zeros(size, *like.shape[1:]) if block is None else tensors_of([block])[side]
            for block, size in zip(blocks, sizes, strict=True)
        ]
        sides.append(torch.cat(parts))
    if isinstance(present[0], Tensor):
        return sides[0]
    cancels = any(isinstance(block, Factors) and block.cancels for block in present)
    return Factors(sides[0], sides[1], present[0].height, cancels)


def are_plain_values(blocks: Sequence[Block]) -> bool:
    """Whether nothing batches, differentiates or records what is done with `blocks`."""
    if is_traced() or in_transform() or in_forward_ad():
        return False
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors_of(blocks)))


def entries(block: Factors | Tensor) -> Tensor:
    """The block as `[B, O, P]`."""
    if isinstance(block, Tensor):
        return block
    left, right = _in_one_dtype(block)
    if block.is_lookup:
        rows = right.to(accumulation_dtype(right.dtype))
        zeros = rows.new_zeros(*block.lead, *block.weight_shape)
        scatter = zeros.scatter_add_ if are_plain_values([block]) else zeros.scatter_add
        product = scatter(3, left.expand(rows.shape), rows).to(right.dtype)
    elif left.shape[3] == 1:  # A matrix product over one token is much slower.
        product = left.mT * right
    else:
        product = left.mT @ right
    return product.flatten(2)


def write_entries(block: Block, out: Tensor) -> None:
    """`out.copy_(entries(block))` with nothing in between. It carries no derivative."""
    if block is None:
        out.zero_()
    elif isinstance(block, Tensor) or block.right.dtype != out.dtype:
        out.copy_(entries(block))
    else:
        left, right = _in_one_dtype(block)
        target = out.unflatten(2, block.weight_shape)
        if block.is_lookup and accumulation_dtype(out.dtype) == out.dtype:
            target.zero_().scatter_add_(3, left.expand(right.shape), right)
        elif block.is_lookup:
            out.copy_(entries(block))
        elif left.shape[3] == 1:
            torch.mul(left.mT, right, out=target)
        else:
            for part in tiles(out.shape[0], out.shape[1] * out.shape[2], CACHED):
                target[part] = left[part].mT @ right[part]


def tiles(total: int, each: int, limit: int) -> list[slice]:
    """Slices of `range(total)` that hold about `limit` entries, at `each` for one index."""
    return chunks(total, max(1, limit // max(each, 1)))


def inner(x: Tensor, y: Tensor) -> Tensor:
    """The inner products of the rows of `x` and `y`. Ids stand for one-hot rows."""
    if x.dtype == torch.int64:
        return x == y.mT
    dtype = torch.promote_types(x.dtype, y.dtype)
    return x.to(dtype) @ y.to(dtype).mH


def widened(block: _B, dtype: torch.dtype = torch.float32) -> _B:
    """`block` with at least the precision of the real `dtype`, and of float32."""
    least = accumulation_dtype(dtype)

    def widen(x: Tensor) -> Tensor:
        return x if x.dtype == torch.int64 else x.to(torch.promote_types(x.dtype, least))

    return cast(_B, map_block(widen, block))


def cat(parts: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat`, which does not copy a lone tensor."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _in_one_dtype(block: Factors) -> tuple[Tensor, Tensor]:
    if block.is_lookup:
        return block.left, block.right
    dtype = torch.promote_types(block.left.dtype, block.right.dtype)
    return block.left.to(dtype), block.right.to(dtype)
