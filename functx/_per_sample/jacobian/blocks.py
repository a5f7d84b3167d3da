"""The Jacobian of one parameter, for a batch of B samples with O outputs each.

A layer multiplies each of T tokens by its weight, so the weight's Jacobian is a sum of T outer
products of an input and a cotangent. Where those factors are smaller than the sum, they are kept.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.chunking import chunks
from functx._core.dtypes import accumulation_dtype
from functx._torch.questions import is_eager
from functx._torch.running import in_forward_ad


class Factors(NamedTuple):
    """`J[b, o, g, m, n] = Σ_t left[b, o, g, t, m] * right[b, o, g, t, n]`, for G groups.

    The side that holds the layer's input is the same for all outputs, and has O = 1. For an
    embedding that is `left`, which is one-hot, and is stored as the ids `[B, 1, 1, T, 1]`.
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

    @property
    def tokens(self) -> int:
        return self.right.shape[3]

    def map(self, f: Callable[[Tensor], Tensor]) -> "Factors":
        return Factors(f(self.left), f(self.right), self.height, self.cancels)


# A sum of factors, with a term for each kind of use, as when an embedding is tied to the head.
# Or else the entries `[B, O, P]`, or None for a parameter that the output does not depend on.
Block: TypeAlias = list[Factors] | Tensor | None

_B = TypeVar("_B", bound=Block)


def entries(block: list[Factors] | Tensor) -> Tensor:
    """The block as `[B, O, P]`. Factors are multiplied in at least float32."""
    if isinstance(block, Tensor):
        return block
    products = []
    for term in widened(block):
        left, right = in_one_dtype(term)
        if term.is_lookup:
            zeros = right.new_zeros(*term.lead, *term.weight_shape)
            scatter = zeros.scatter_add_ if may_work_in_place([block]) else zeros.scatter_add
            products.append(scatter(3, left.expand(right.shape), right))
        else:  # A matrix product over one token is much slower than a broadcast.
            products.append(left.mT * right if term.tokens == 1 else left.mT @ right)
    return sum(products[1:], products[0]).flatten(2)


def write_entries(block: Block, out: Tensor) -> None:
    """`out.copy_(entries(block))` with nothing large in between. It carries no derivative."""
    if block is None:
        out.zero_()
    elif isinstance(block, Tensor):
        out.copy_(block)
    else:
        term = widened(block)[0]
        left, right = in_one_dtype(term)
        target = torch.unflatten(out, 2, term.weight_shape)
        direct = len(block) == 1 and right.dtype == out.dtype
        if direct and term.is_lookup:
            target.zero_().scatter_add_(3, left.expand(right.shape), right)
        elif direct and term.tokens == 1:
            torch.mul(left.mT, right, out=target)
        else:
            for samples in tiles_of_samples(block):
                out[samples] = entries(of_samples(block, samples))


def map_block(f: Callable[[Tensor], Tensor], block: _B) -> _B:
    """`block` with `f` applied to each of its tensors."""
    if isinstance(block, list):
        return cast(_B, [term.map(f) for term in block])
    return block if block is None else cast(_B, f(cast(Tensor, block)))


def of_samples(block: _B, samples: slice | Tensor) -> _B:
    """`block[samples]`."""
    return map_block(lambda x: x[samples], block)


def widened(block: _B, dtype: torch.dtype = torch.float32) -> _B:
    """`block` with at least the precision of the real `dtype`, and of float32."""
    least = accumulation_dtype(dtype)

    def widen(x: Tensor) -> Tensor:
        return x if x.dtype in (least, torch.int64) else x.to(torch.promote_types(x.dtype, least))

    return map_block(widen, block)


def to_tensors(block: Block) -> list[Tensor]:
    """The tensors of `block`, which alone can leave a transform."""
    if isinstance(block, list):
        return [side for term in block for side in (term.left, term.right)]
    return [] if block is None else [block]


def from_tensors(tensors: Sequence[Tensor], size: int) -> Block:
    """The inverse of `to_tensors`, for a parameter of `size` entries."""
    if len(tensors) < 2:
        return tensors[0] if tensors else None
    height = size // (tensors[1].shape[-3] * tensors[1].shape[-1])
    return [Factors(tensors[at], tensors[at + 1], height) for at in range(0, len(tensors), 2)]


def stacked(blocks: Sequence[Block], sizes: Sequence[int]) -> Block:
    """One parameter's blocks for runs of `sizes` samples, as one block."""
    present = [block for block in blocks if block is not None]
    if len(blocks) == 1 or not present:
        return blocks[0]
    if any(_form(block) != _form(present[0]) for block in present):
        return stacked([None if b is None else widened(entries(b)) for b in blocks], sizes)
    joined = []
    for at, like in enumerate(to_tensors(present[0])):
        parts = [
            like.new_zeros(size, *like.shape[1:]) if block is None else to_tensors(block)[at]
            for block, size in zip(blocks, sizes, strict=True)
        ]
        if isinstance(present[0], list):  # A token whose `right` is zero adds nothing.
            tokens = max([x.shape[3] for x in parts])
            parts = [
                x if x.shape[3] == tokens else F.pad(x, (0, 0, 0, tokens - x.shape[3]))
                for x in parts
            ]
        joined.append(torch.cat(parts))
    first = present[0]
    return joined[0] if isinstance(first, Tensor) else from_tensors(joined, _size(first))


def with_small_ones_joined(blocks: Sequence[Block], others: Sequence[Block]) -> list[Block]:
    """`blocks`, with fewer of them for a sum over all parameters to go through.

    Where both lists have few entries, the first such block holds them all, and the rest are None.
    """
    small = [
        at
        for at, (a, b) in enumerate(zip(blocks, others, strict=True))
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.numel() + b.numel() <= 2**16
    ]
    joined = [None if at in small else block for at, block in enumerate(blocks)]
    if small:
        joined[small[0]] = cat([widened(cast(Tensor, blocks[at])) for at in small], 2)
    return joined


def may_work_in_place(blocks: Sequence[Block]) -> bool:
    """Whether nothing batches, differentiates or records what is done with `blocks`."""
    if not is_eager() or in_forward_ad():
        return False
    return not (
        torch.is_grad_enabled() and any(x.requires_grad for b in blocks for x in to_tensors(b))
    )


def tile_size(device: torch.device) -> int:
    """The entries of a temporary: what stays in a CPU's cache, or what keeps a GPU busy."""
    return 2**18 if device.type == "cpu" else 2**26


def tiles(total: int, each: int, limit: int) -> list[slice]:
    """Slices of `range(total)` that hold about `limit` entries, at `each` for one index."""
    return chunks(total, max(1, limit // max(each, 1)))


def tiles_of_samples(block: list[Factors]) -> list[slice]:
    """Runs of samples whose entries fill one tile."""
    samples, outputs = block[0].lead
    return tiles(samples, outputs * _size(block), tile_size(block[0].right.device))


def inner(x: Tensor, y: Tensor) -> Tensor:
    """The inner products of the rows of `x` and `y`. Ids stand for one-hot rows."""
    if x.dtype == torch.int64:
        return x == y.mT if y.dtype == torch.int64 else inner(y, x).mH
    if y.dtype == torch.int64:
        return x.gather(-1, y.mT.expand(*x.shape[:-1], -1))
    if x.dtype == y.dtype:
        return x @ y.mH
    dtype = torch.promote_types(x.dtype, y.dtype)
    return x.to(dtype) @ y.to(dtype).mH


def in_one_dtype(term: Factors) -> tuple[Tensor, Tensor]:
    """The sides of `term`, both complex if one is."""
    if term.is_lookup or term.left.dtype == term.right.dtype:
        return term.left, term.right
    dtype = torch.promote_types(term.left.dtype, term.right.dtype)
    return term.left.to(dtype), term.right.to(dtype)


def cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, which does not copy a lone tensor."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _size(block: list[Factors]) -> int:
    return math.prod(block[0].weight_shape)


def _form(block: list[Factors] | Tensor) -> list[Any]:
    """What must agree for blocks to be joined without building their entries."""
    if isinstance(block, Tensor):
        return []
    return [(term.is_lookup, term.left.shape[1], term.weight_shape) for term in block]
