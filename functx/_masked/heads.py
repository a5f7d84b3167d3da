"""Skipping the rest of a wide last layer, the *head*, in the backward pass.

A row of a Jacobian starts from a cotangent with a single entry. Elementwise steps and
rearrangements keep it so, and only its position and value need to be followed down the autograd
graph. At a head `x @ w`, the value `c` at `(i, j)` becomes `c * w[:, j]` in row `i` of `x`, and
`c * x[i]` in column `j` of `w`. The backward pass starts from those, and never runs the product.

A hook on a step that is skipped would not be called, so the caller must know that there is none.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from functx._core.memory import check_fits
from functx._masked.positions import take
from functx._torch.graph import (
    is_reshape,
    matrix_product,
    operation_of,
    result_shape,
    results_of,
    saved,
)
from functx._torch.kinds import ACTIVATIONS, ARITHMETIC, PRODUCTS
from functx._torch.questions import is_plain
from functx._torch.running import is_traced

MIN_WIDTH = 64  # A narrower head costs less than pruning it.
_MOST_STEPS = 32  # They are shared out among a step's operands, as branches may join again.

_ELEMENTWISE = ARITHMETIC | ACTIVATIONS
# Operations that only move entries: the function, and the names under which a node has the rest.
_MOVES: dict[str, Any] = {
    "Select": (torch.select, "dim", "index"),
    "Slice": (torch.ops.aten.slice, "dim", "start", "end", "step"),
    "Index": (torch.ops.aten.index, "indices"),
    "Gather": (torch.gather, "dim", "index"),
    "T": (torch.t,),
    "Transpose": (torch.transpose, "dim0", "dim1"),
    "Permute": (torch.permute, "dims"),
}


class Start(NamedTuple):
    """N cotangents of `tensor`. Seen as a matrix, the nth is `values[n]` in row `rows[n]`."""

    tensor: Tensor | GradientEdge
    shape: tuple[int, ...]
    rows: Tensor  # [N]
    values: Tensor  # [N, K]. With K = 1, a row is a single entry.
    transposed: bool = False  # whether that matrix holds `tensor.mT`

    @property
    def node(self) -> Node | None:
        """The first node that the cotangents reach."""
        return self.tensor.grad_fn if isinstance(self.tensor, Tensor) else self.tensor.node

    def dense(self) -> Tensor:
        """`[N, *shape]`."""
        (count, width), size, device = self.values.shape, math.prod(self.shape), self.rows.device
        needed, fix = count * size * self.values.itemsize, "pass a smaller chunk_size"
        check_fits(needed, device, "the cotangents of one chunk", fix, [self.rows, self.values])
        found = self.values[:, None]
        if size != width:
            hits = (
                self.rows.view(count, 1, 1) == torch.arange(size // width, device=device)[:, None]
            )
            found = torch.where(hits, found, 0)
        if self.transposed:
            return found.reshape(count, *self.shape[:-2], self.shape[-1], self.shape[-2]).mT
        return found.reshape(count, *self.shape)


def head_below(node: Node | None, steps: int = _MOST_STEPS) -> Node | None:
    """A head from which `node` comes by elementwise steps and rearrangements, if any."""
    if node is None or steps == 0:
        return None
    operation = operation_of(node)
    edges = {at: source for at, (source, _) in enumerate(node.next_functions) if source is not None}
    if operation in PRODUCTS:
        first, left, right = PRODUCTS[operation]
        needed = {first: right, first + 1: left}
        ordinary = (_is_ordinary(saved(node, name)) for at, name in needed.items() if at in edges)
        return node if result_shape(node)[-1] >= MIN_WIDTH and all(ordinary) else None
    followed = operation in _ELEMENTWISE or operation in _MOVES or is_reshape(node)
    if not (followed and results_of(node)[0].dtype.is_floating_point):
        return None
    heads = (head_below(source, (steps - 1) // len(edges)) for source in edges.values())
    return next(filter(None, heads), None)


def starts_below(y: Tensor, positions: Tensor, values: Tensor) -> list[Start]:
    """What becomes of N cotangents of `y`, the nth being `values[n]` at the flat `positions[n]`."""
    return list(_follow(get_gradient_edge(y), positions, values, _MOST_STEPS))


def _follow(edge: GradientEdge, positions: Tensor, values: Tensor, steps: int) -> Iterator[Start]:
    node, result = edge.node, results_of(edge.node)[edge.output_nr]
    positions, values = positions.to(result.device), values.to(result.device, result.dtype)
    if not head_below(node, steps):
        yield Start(edge, _shape(edge), positions, values[:, None])
    elif matrix_product(node):
        yield from _through_product(node, positions, values)
    else:
        edges = _edges(node)
        for at, derivative in _times_derivatives(node, positions, values).items():
            before = _positions_in(edges[at], node, positions)
            yield from _follow(edges[at], before, derivative, (steps - 1) // len(edges))


def _through_product(node: Node, positions: Tensor, values: Tensor) -> Iterator[Start]:
    """`left @ right`, perhaps of a batch of matrices or with a vector on the right, plus a term."""
    product, edges, shape = matrix_product(node), _edges(node), result_shape(node)
    assert product is not None
    height, width = shape[-2:] if len(shape) > 1 else (*shape, 1)
    rows, columns = positions // width, positions % width  # counted through the whole batch
    if len(shape) > 2:
        columns = columns + rows // height * width
    scaled = (values * product.scale)[:, None]
    if edge := edges.get(product.first):
        right = saved(node, product.right)
        table = right.mT.flatten(0, -2) if right.ndim > 1 else right[None]
        yield Start(edge, _shape(edge), rows, scaled * F.embedding(columns, table))
    if edge := edges.get(product.first + 1):
        table = saved(node, product.left).flatten(0, -2)
        yield Start(edge, _shape(edge), columns, scaled * F.embedding(rows, table), len(shape) > 1)
    if edge := edges.get(product.first - 1):
        before = _positions_in(edge, node, positions)
        yield Start(edge, _shape(edge), before, values[:, None] * saved(node, "beta"))


def _times_derivatives(node: Node, positions: Tensor, values: Tensor) -> dict[int, Tensor]:
    """For each operand, `values` times the derivative of the result's entries at `positions`."""
    if operation_of(node) not in _ELEMENTWISE:
        return {0: values}
    found = node(values.new_ones(()).expand(result_shape(node)))  # type: ignore[operator]
    found = found if isinstance(found, tuple) else [found]
    derivatives = {at: take(found[at], positions.to(found[at].device)) for at in _edges(node)}
    if operation_of(node) == "Relu":  # It stops an infinite cotangent too.
        return {0: torch.where(derivatives[0] == 0, 0, values)}
    return {at: values.to(own.device) * own for at, own in derivatives.items()}


def _positions_in(operand: GradientEdge, node: Node, positions: Tensor) -> Tensor:
    """Where the result's entries at `positions` come from: move their numbers in the same way."""
    shape, move = _shape(operand), _MOVES.get(operation_of(node))
    if move is None and math.prod(shape) == math.prod(result_shape(node)):
        return positions
    numbers = torch.arange(math.prod(shape), device=positions.device).view(shape)
    if move is None:
        return take(numbers.expand(result_shape(node)), positions)
    return take(move[0](numbers, *[saved(node, name) for name in move[1:]]), positions)


def _edges(node: Node) -> dict[int, GradientEdge]:
    """The operands that are differentiated, by position."""
    operands = enumerate(node.next_functions)
    return {at: GradientEdge(source, n) for at, (source, n) in operands if source is not None}


def _shape(edge: GradientEdge) -> tuple[int, ...]:
    return tuple(results_of(edge.node)[edge.output_nr].shape)


def _is_ordinary(x: Tensor) -> bool:
    """Whether rows can be looked up in `x`, unlike in a sparse or a quantized matrix."""
    plain = x.layout == torch.strided if is_traced() else is_plain(torch.func.debug_unwrap(x))
    return plain and x.is_floating_point() and x.numel() > 0
