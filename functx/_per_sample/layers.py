"""Finding the layers that use a parameter, in the autograd graph of one sample.

The graph shows what `f` really did, however it was spelled: a tied weight has two consumers, and
the derivatives that `f` takes itself are more matrix products. A parameter is factored only if
every path from it to the output leads through an operation that has a rule here.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node

from functx._patches import unfold
from functx._per_sample.blocks import Factors
from functx._torch.graph import result_shape, saved, saved_dim

# For each node, the nodes that take its result, and as which argument. None is the caller.
Consumers: TypeAlias = dict[Node, list[tuple[Node | None, int]]]


class Use(NamedTuple):
    """One layer's term in the Jacobian of its weight."""

    node: Node
    weight_shape: tuple[int, int, int]  # G, M, N
    tokens: int
    # From the cotangents of the node's result, [O, ...], to `Factors.left` and `.right` less B.
    factor: Callable[[Tensor], tuple[Tensor, Tensor]]
    cotangent_is_left: bool
    is_lookup: bool = False


def consumers_in(root: Node) -> Consumers:
    """The graph below `root`, with its edges reversed."""
    consumers: Consumers = defaultdict(list, {root: [(None, 0)]})
    pending = [root]
    while pending:
        node = pending.pop()
        for position, (source, _) in enumerate(node.next_functions):
            if source is not None:
                if source not in consumers:
                    pending.append(source)
                consumers[source].append((node, position))
    return consumers


def uses_of(
    source: Node, shape: tuple[int, ...], consumers: Consumers, flipped: bool = False
) -> list[Use] | None:
    """The layers whose weight is the result of `source`, or None if anything else takes it.

    That result has `shape`. It is the parameter or a view of it, `flipped` if transposed.
    """
    if len(shape) < 2 or 0 in shape:
        return None
    uses = []
    for node, position in consumers[source]:
        if node is None:
            return None
        found = None
        if node.name() in _LAYERS:
            use = _LAYERS[node.name()](node, position, shape, flipped)
            found = None if use is None else [use]
        elif (flips := _flips(node, shape)) is not None:
            found = uses_of(node, result_shape(node), consumers, flipped != flips)
        if found is None:
            return None
        uses += found
    return uses if all(use.weight_shape == uses[0].weight_shape for use in uses) else None


def join(uses: Sequence[Use], cotangents: Sequence[Tensor]) -> Factors:
    """The factors of one sample. The uses' tokens stand side by side, so cross terms count."""
    terms = [use.factor(x) for use, x in zip(uses, cotangents, strict=True)]
    lefts, rights = [left for left, _ in terms], [right for _, right in terms]
    height = uses[0].weight_shape[1]
    if not keeps_ids(uses):
        for at, use in enumerate(uses):
            if use.is_lookup:
                ids, other = (rights, lefts) if use.cotangent_is_left else (lefts, rights)
                size = use.weight_shape[2 if use.cotangent_is_left else 1]
                one_hot = ids[at] == torch.arange(size, device=ids[at].device)
                ids[at] = one_hot.to(other[at].dtype.to_real())

    def side_by_side(sides: list[Tensor]) -> Tensor:
        if len(sides) == 1:
            return sides[0]
        outputs = max(side.shape[0] for side in sides)
        return torch.cat([side.expand(outputs, -1, -1, -1) for side in sides], 2)

    return Factors(side_by_side(lefts), side_by_side(rights), height)


def keeps_ids(uses: Sequence[Use]) -> bool:
    """Whether `join` leaves ids as they are. Otherwise it spells any out as one-hot rows."""
    return all(use.is_lookup and not use.cotangent_is_left for use in uses)


def joined_size(uses: Sequence[Use], outputs: int) -> int:
    """How many numbers `join` returns."""
    groups, height, width = uses[0].weight_shape
    height = 1 if keeps_ids(uses) else height
    left = outputs if any(use.cotangent_is_left for use in uses) else 1
    right = 1 if all(use.cotangent_is_left for use in uses) else outputs
    return groups * sum(use.tokens for use in uses) * (left * height + right * width)


def _flips(node: Node, shape: tuple[int, ...]) -> bool | None:
    """Whether `node` transposes a matrix. None unless it does at most that, and moves dims of 1."""
    wide = [dim for dim, size in enumerate(shape) if size != 1]
    name, order = node.name(), list(range(len(shape)))
    if len(wide) != 2:
        return None
    if name in _RESHAPES:
        kept = [size for size in result_shape(node) if size != 1]
        return False if kept == [shape[dim] for dim in wide] else None
    if name == "TBackward0":
        return True
    if name == "TransposeBackward0":
        a, b = (saved_dim(saved(node, dim), len(shape)) for dim in ("dim0", "dim1"))
        order[a], order[b] = order[b], order[a]
    elif name == "PermuteBackward0":
        order = [saved_dim(dim, len(shape)) for dim in saved(node, "dims")]
    else:
        return None
    return order.index(wide[0]) > order.index(wide[1])


def _product(
    operands: tuple[str | None, ...],
    node: Node,
    position: int,
    shape: tuple[int, ...],
    flipped: bool,
) -> Use | None:
    """`x @ weight` or `weight @ x`. `operands` names the node's inputs; None is an added term."""
    if operands[position] is None or math.prod(shape[:-2]) != 1:
        return None
    comes_first = position == len(operands) - 2
    x = saved(node, str(operands[position + 1 if comes_first else position - 1]))
    scale = saved(node, "alpha") if len(operands) == 3 else 1
    if x.is_complex() or x.layout != torch.strided:
        return None
    inputs, outputs = shape[-2:][::-1] if comes_first else shape[-2:]
    tokens = x.numel() // inputs

    def by_token(y: Tensor, count: int, width: int) -> Tensor:
        if comes_first:
            return y.reshape(count, 1, width, tokens).mT
        return y.reshape(count, 1, tokens, width)

    def factor(cotangents: Tensor) -> tuple[Tensor, Tensor]:
        backward = by_token(
            cotangents if scale == 1 else cotangents * scale, len(cotangents), outputs
        )
        forward = by_token(x, 1, inputs)
        return (backward, forward) if comes_first != flipped else (forward, backward)

    height, width = (outputs, inputs) if comes_first != flipped else (inputs, outputs)
    return Use(node, (1, height, width), tokens, factor, comes_first != flipped)


def _convolution(node: Node, position: int, shape: tuple[int, ...], flipped: bool) -> Use | None:
    """A matrix product with each patch. When transposed, input and cotangent trade places."""
    if position != 1 or flipped:
        return None
    x, groups, transposed = (saved(node, name) for name in ("input", "groups", "transposed"))
    geometry = [saved(node, name) for name in ("stride", "padding", "dilation")]
    count, _, *grid = x.shape if transposed else result_shape(node)
    tokens, height, width = count * math.prod(grid), shape[0] // groups, math.prod(shape[1:])

    dims = tuple(range(3, 3 + len(grid)))  # of [O, count, channels, *image]
    step, padding, dilation = (tuple(values) * (len(grid) // len(values)) for values in geometry)

    def by_token(y: Tensor, size: int) -> Tensor:  # from [O, count, channels, *grid, ...]
        y = y.unflatten(2, (groups, -1)).movedim(3, 3 + len(grid)).transpose(1, 2)
        return y.reshape(len(y), groups, tokens, size)

    def factor(cotangents: Tensor) -> tuple[Tensor, Tensor]:
        pixels, image = (x[None], cotangents) if transposed else (cotangents, x[None])
        patches = unfold(image, dims, shape[2:], step, dilation=dilation, padding=padding)
        patches = patches[:, :, :, *map(slice, grid)]  # `output_padding` can make room for more
        return by_token(pixels, height), by_token(patches, width)

    return Use(node, (groups, height, width), tokens, factor, not transposed)


def _lookup(node: Node, position: int, shape: tuple[int, ...], flipped: bool) -> Use | None:
    """`weight[ids]`, as an embedding, by `index_select` or by indexing."""
    if position != 0 or len(shape) != 2:
        return None
    padding = -1
    if node.name() == "EmbeddingBackward0":
        if saved(node, "scale_grad_by_freq"):
            return None
        ids, padding = saved(node, "indices"), saved(node, "padding_idx")
    elif node.name() == "IndexSelectBackward0":
        ids = saved(node, "index") if saved_dim(saved(node, "dim"), 2) == 0 else None
    else:
        ids, *others = saved(node, "indices")
        ids = None if others else ids
    if ids is None or ids.dtype not in (torch.int32, torch.int64):
        return None
    tokens = ids.numel()

    def factor(cotangents: Tensor) -> tuple[Tensor, Tensor]:
        rows = ids.long().reshape(1, 1, tokens, 1) % shape[0]
        backward = cotangents.reshape(len(cotangents), 1, tokens, shape[1])
        if 0 <= padding < shape[0]:
            backward = torch.where(rows == padding, 0, backward)
        return (backward, rows) if flipped else (rows, backward)

    height, width = shape[::-1] if flipped else shape
    return Use(node, (1, height, width), tokens, factor, flipped, is_lookup=True)


_RESHAPES = {
    "AliasBackward0",
    "CloneBackward0",
    "ExpandBackward0",
    "ReshapeAliasBackward0",
    "UnsafeViewBackward0",
    "UnsqueezeBackward0",
    "ViewBackward0",
}

_LAYERS: dict[str, Callable[[Node, int, tuple[int, ...], bool], Use | None]] = {
    "MmBackward0": partial(_product, ("self", "mat2")),
    "BmmBackward0": partial(_product, ("self", "mat2")),
    "MvBackward0": partial(_product, ("self", "vec")),
    "AddmmBackward0": partial(_product, (None, "mat1", "mat2")),
    "AddmvBackward0": partial(_product, (None, "mat", "vec")),
    "ConvolutionBackward0": _convolution,
    "EmbeddingBackward0": _lookup,
    "IndexSelectBackward0": _lookup,
    "IndexBackward0": _lookup,
}
