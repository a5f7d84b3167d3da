"""Finding the layers that use a parameter, in the autograd graph of one sample.

The graph shows what `f` really did, however it was spelled: a tied weight has two consumers, and
the derivatives that `f` takes itself are more matrix products. A parameter is factored only if
every path from it to the output leads through an operation that has a rule here.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from functx._masked import Start
from functx._patches import unfold
from functx._per_sample.jacobian.blocks import cat
from functx._torch.graph import (
    is_reshape,
    matrix_product,
    nodes_below,
    operation_of,
    result_shape,
    results_of,
    saved,
)
from functx._torch.kinds import TRANSPOSES
from functx._torch.questions import is_eager
from functx._torch.wrappers import is_batched

# For each node, the nodes that take its result, and as which argument. None is the caller.
Consumers: TypeAlias = dict[Node, list[tuple[Node | Start | None, int]]]


class Use(NamedTuple):
    """One layer's term in the Jacobian of its weight."""

    node: Node | Start
    weight_shape: tuple[int, int, int]  # G, M, N
    tokens: int
    # From the cotangents of the node's result and their number O, to the factors less B.
    factor: Callable[[Tensor, int], tuple[Tensor, Tensor]]
    cotangent_is_left: bool
    is_lookup: bool = False


def consumers_in(y: Tensor, starts: Sequence[Start] = ()) -> Consumers:
    """The graph of `y`, or its part below `starts`, with its edges reversed."""
    consumers: Consumers = defaultdict(list)
    roots: list[tuple[Node | None, Start | None]] = [(start.node, start) for start in starts]
    for root, consumer in roots or [(y.grad_fn, None)]:
        if root is not None:
            consumers[root].append((consumer, 0))
    for node in nodes_below(list(consumers)):
        for position, (source, _) in enumerate(node.next_functions):
            if source is not None:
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
        found = None if node is None else _uses_in(node, position, shape, flipped, consumers)
        if found is None:
            return None
        uses += found
    return uses if all(use.weight_shape == uses[0].weight_shape for use in uses) else None


def _uses_in(
    node: Node | Start, position: int, shape: tuple[int, ...], flipped: bool, consumers: Consumers
) -> list[Use] | None:
    if isinstance(node, Start):
        return _pruned_head(node, flipped)
    if use := _LAYERS.get(operation_of(node), _product)(node, position, shape, flipped):
        return [use]
    flips = _flips(node, shape)
    return None if flips is None else uses_of(node, result_shape(node), consumers, flipped != flips)


def join(uses: Sequence[Use], cotangents: Sequence[Tensor], outputs: int) -> list[Tensor]:
    """One sample's factors, as `left` and `right` of each term in turn.

    Uses of one kind share a term, with their tokens side by side.
    """
    kinds: dict[tuple[bool, bool], list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for use, x in zip(uses, cotangents, strict=True):
        kinds[use.is_lookup, use.cotangent_is_left].append(use.factor(x, outputs))
    return [cat(sides, 2) for kind in sorted(kinds) for sides in zip(*kinds[kind], strict=True)]


def joined_size(uses: Sequence[Use], outputs: int) -> int:
    """How many numbers `join` returns."""
    groups, height, width = uses[0].weight_shape

    def per_token(use: Use) -> int:
        if use.cotangent_is_left:
            return outputs * height + width
        return (1 if use.is_lookup else height) + outputs * width

    return groups * sum(use.tokens * per_token(use) for use in uses)


def _flips(node: Node, shape: tuple[int, ...]) -> bool | None:
    """Whether `node` transposes a matrix, or a stack of them. None unless it casts or views it."""
    operation, order = operation_of(node), list(range(len(shape)))
    wide = [dim for dim, size in enumerate(shape) if size != 1]
    if operation == "ToCopy":  # a cast, as autocast makes
        return False if results_of(node)[0].dtype.is_floating_point else None
    if is_reshape(node):
        kept = [size for size in result_shape(node) if size != 1]
        return False if len(wide) == 2 and kept == [shape[dim] for dim in wide] else None
    if operation not in TRANSPOSES:
        return None
    if operation != "Permute":
        a, b = (0, 1) if operation == "T" else (saved(node, dim) for dim in ("dim0", "dim1"))
        order[a], order[b] = order[b], order[a]
    else:
        order = [dim % len(shape) for dim in saved(node, "dims")]
    if len(wide) == 2:
        return order.index(wide[0]) > order.index(wide[1])
    return True if len(wide) == 3 and order == [0, 2, 1] else None


def _product(node: Node, position: int, shape: tuple[int, ...], flipped: bool) -> Use | None:
    """`x @ weight` or `weight @ x`, perhaps for each of a stack of weights, as of experts."""
    product = matrix_product(node)
    if product is None or position < product.first:
        return None
    comes_first, scale = position == product.first, product.scale
    x = saved(node, product.right if comes_first else product.left)
    if x.is_complex() or x.layout != torch.strided:
        return None
    inputs, outputs = shape[-2:][::-1] if comes_first else shape[-2:]
    groups = math.prod(shape[:-2])
    tokens = x.numel() // (groups * inputs)

    def by_token(y: Tensor, count: int, width: int) -> Tensor:
        if comes_first:
            return y.reshape(count, groups, width, tokens).mT
        return y.reshape(count, groups, tokens, width)

    def factor(cotangents: Tensor, count: int) -> tuple[Tensor, Tensor]:
        backward = by_token(cotangents if scale == 1 else cotangents * scale, count, outputs)
        forward = by_token(_own(x), 1, inputs)
        return (backward, forward) if comes_first != flipped else (forward, backward)

    height, width = (outputs, inputs) if comes_first != flipped else (inputs, outputs)
    return Use(node, (groups, height, width), tokens, factor, comes_first != flipped)


def _convolution(node: Node, position: int, shape: tuple[int, ...], flipped: bool) -> Use | None:
    """A matrix product with each patch. When transposed, input and cotangent trade places."""
    if position != 1 or flipped:
        return None
    x, groups, transposed = (saved(node, name) for name in ("input", "groups", "transposed"))
    geometry = [saved(node, name) for name in ("stride", "padding", "dilation")]
    images, _, *grid = x.shape if transposed else result_shape(node)
    tokens, height, width = images * math.prod(grid), shape[0] // groups, math.prod(shape[1:])

    dims = tuple(range(3, 3 + len(grid)))  # of [O, images, channels, *image]
    step, padding, dilation = (tuple(values) * (len(grid) // len(values)) for values in geometry)

    def by_token(y: Tensor, size: int) -> Tensor:  # from [O, images, channels, *grid, ...]
        y = torch.unflatten(y, 2, (groups, -1)).movedim(3, 3 + len(grid)).transpose(1, 2)
        return y.reshape(len(y), groups, tokens, size)

    def factor(cotangents: Tensor, count: int) -> tuple[Tensor, Tensor]:
        own, cotangents = _own(x)[None], cotangents.reshape(count, *result_shape(node))
        pixels, image = (own, cotangents) if transposed else (cotangents, own)
        patches = unfold(image, dims, shape[2:], step, dilation=dilation, padding=padding)
        patches = patches[:, :, :, *map(slice, grid)]  # `output_padding` can make room for more
        return by_token(pixels, height), by_token(patches, width)

    return Use(node, (groups, height, width), tokens, factor, not transposed)


def _lookup(node: Node, position: int, shape: tuple[int, ...], flipped: bool) -> Use | None:
    """`weight[ids]`, as an embedding, by `index_select` or by indexing."""
    if position != 0 or len(shape) != 2 or flipped:
        return None
    padding = -1
    if operation_of(node) == "Embedding":
        if saved(node, "scale_grad_by_freq"):
            return None
        ids, padding = saved(node, "indices"), saved(node, "padding_idx")
    elif operation_of(node) == "IndexSelect":
        ids = saved(node, "index") if saved(node, "dim") % 2 == 0 else None
    else:
        ids, *others = saved(node, "indices")
        ids = None if others else ids
    if ids is None or ids.dtype not in (torch.int32, torch.int64):
        return None
    tokens = ids.numel()

    def factor(cotangents: Tensor, count: int) -> tuple[Tensor, Tensor]:
        rows = ids.long().reshape(1, 1, tokens, 1) % shape[0]
        backward = cotangents.reshape(count, 1, tokens, shape[1])
        if 0 <= padding < shape[0]:
            backward = torch.where(rows == padding, 0, backward)
        return rows, backward

    return Use(node, (1, shape[0], shape[1]), tokens, factor, False, is_lookup=True)


def _pruned_head(start: Start, flipped: bool) -> list[Use] | None:
    """Each output reaches one row of the weight, as a token of a lookup would."""
    shape, tokens = start.shape[::-1] if flipped else start.shape, len(start.rows)
    if start.transposed != flipped or shape[1:] != start.values.shape[1:]:
        return None

    def factor(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
        own = torch.eye(count, dtype=torch.bool, device=values.device)[:, None, :, None]
        return start.rows.reshape(1, 1, tokens, 1), torch.where(own, values, 0)

    return [Use(start, (1, shape[0], shape[1]), tokens, factor, False, is_lookup=True)]


def _experts(node: Node, position: int, shape: tuple[int, ...], flipped: bool) -> Use | None:
    """`grouped_mm`: the tokens up to each of `ends` go through the next matrix of a stack."""
    if position != 1 or len(shape) != 3 or 1 in shape or not is_eager():
        return None
    x, ends = saved(node, "self"), saved(node, "offs")
    if x.ndim != 2 or len(x) == 0:
        return None
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    tokens = int((ends - starts).max())  # The shorter runs are padded with a row of zeros.
    rows = starts[:, None] + torch.arange(tokens, device=x.device)
    rows = torch.where(rows < ends[:, None], rows, len(x))

    def factor(cotangents: Tensor, count: int) -> tuple[Tensor, Tensor]:
        forward, backward = (
            F.pad(side, (0, 0, 0, 1)).index_select(1, rows.flatten()).unflatten(1, rows.shape)
            for side in (x[None], cotangents.reshape(count, len(x), shape[2]))
        )
        return (backward, forward) if flipped else (forward, backward)

    height, width = shape[:0:-1] if flipped else shape[1:]
    return Use(node, (shape[0], height, width), tokens, factor, flipped)


def _own(x: Tensor) -> Tensor:
    """A layer's input, copied if it may be a parameter or a constant, which the user may change."""
    return x if is_batched(x) else x.clone()


_LAYERS: dict[str, Callable[[Node, int, tuple[int, ...], bool], Use | None]] = {
    "Convolution": _convolution,
    "Embedding": _lookup,
    "GroupedMm": _experts,
    "Index": _lookup,
    "IndexSelect": _lookup,
}
