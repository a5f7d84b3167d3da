"""The backward passes as one step of a compiled graph, which prunes a head by reading the graph.

The compiler's front end can neither read the autograd graph nor follow `heads.py`, but its back end
simply runs code that does the former. Saying so loads the compiler, so this module is imported only
while compiling.

For a head `h = x @ weight`, and outputs `y[r] = g(h[i, j])` that each come from one of its entries,
row `r` starts from a cotangent of `x` that is `g'(h[i, j]) * weight[:, j]` in row `i`.
"""

import math
import re
from collections.abc import Sequence
from itertools import dropwhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from functx._core.products import Chunking, stacked_products
from functx._masked.positions import take
from functx._masked.recipes import MIN_SAVING, MIN_WIDTH
from functx._masked.rows import limit_sharing, stacked_rows
from functx._torch.graph import matrix_product, nodes_below, result_shape, saved

_RESHAPES = re.compile(r"(View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Clone)Backward\d")
_MOVES = re.compile(r"(Select|Slice|T|Transpose|Permute)Backward\d")
_ELEMENTWISE = re.compile(
    r"(Add|Sub|Rsub|Mul|Div|Neg|Pow|Exp|Sin|Cos|Sigmoid|Tanh|Relu|LeakyRelu|Elu|Gelu|Silu|Softplus)"
    r"Backward\d"
)
_GATHER = "GatherBackward0"  # the mask's own
_HEADS = ("MmBackward0", "AddmmBackward0")


@torch.compiler.allow_in_graph
def rows_in_graph(
    outputs: list[Tensor],
    tracked_outputs: list[Tensor],
    tracked_inputs: list[Tensor],
    columns: list[Tensor | None],
    chunk_size: int | None,
) -> list[Tensor]:
    """`stacked_rows`, for the compiler."""
    if torch.func.debug_unwrap(tracked_inputs[0]) is tracked_inputs[0]:
        raise RuntimeError(  # The two ends would be unrelated tensors, and the rows zero.
            "torch.compile has broken its graph between the forward and backward passes of "
            "masked_jacrev; wrap that call in torch.compiler.disable"
        )
    chunking = Chunking(chunk_size)
    pruned = _cotangents_of_head(tracked_outputs[0]) if len(outputs) == 1 else None
    if pruned is None:
        return stacked_rows(outputs, tracked_outputs, tracked_inputs, columns, chunking)
    x, rows, values = pruned

    def row(seed: list[Tensor]) -> list[Tensor]:
        hit = torch.arange(result_shape(x.node)[0], device=seed[0].device) == seed[0]
        cotangent = seed[1][None] if len(hit) == 1 else torch.where(hit[:, None], seed[1], 0)
        gradients = _pull(x, tracked_inputs, cotangent, materialize_grads=True)
        return [take(*pair) for pair in zip(gradients, columns, strict=True)]

    limit_sharing(outputs, [x.node])
    return stacked_products(
        row, lambda at: [rows[at], values[at]], len(rows), chunking, vectorize=chunk_size != 1
    )


def _cotangents_of_head(y: Tensor) -> tuple[GradientEdge, Tensor, Tensor] | None:
    """The head's `x`, and for each entry of `y` the row of its cotangent and that row's values."""
    chain = list(nodes_below([y.grad_fn], through=_leads_to_head))
    chain = list(dropwhile(lambda node: _RESHAPES.fullmatch(node.name()), chain))
    names = [node.name() for node in chain]
    if len(chain) < 2 or _GATHER in names[1:] or names[0] != _GATHER or names[-1] not in _HEADS:
        return None
    gather, *steps, head = chain
    product = matrix_product(head)
    assert product is not None
    x, positions = _edge(head, product.first), saved(gather, "index")
    width = result_shape(head)[1]
    wide = width >= max(MIN_WIDTH, MIN_SAVING * len(positions))
    if not wide or _sources(head) != [x.node] or x.output_nr != 0:
        return None
    leaf = _edge(gather, 0)
    ones = torch.ones(result_shape(leaf.node), dtype=y.dtype, device=y.device)
    (derivatives,) = _pull(leaf, [GradientEdge(head, 0)], ones)
    if any(_MOVES.fullmatch(name) for name in names):
        positions = take(_origins(steps, y.device), positions)
    narrow = F.embedding(positions % width, saved(head, product.right).T) * product.scale
    return x, positions // width, take(derivatives, positions)[:, None] * narrow


def _leads_to_head(node: Node) -> bool:
    """Whether each entry of the result comes from one entry of one differentiated operand."""
    name, sources = node.name(), _sources(node)
    if len(sources) != 1:
        return False
    if _ELEMENTWISE.fullmatch(name):
        return result_shape(node) == result_shape(sources[0])
    gathers = name == _GATHER and len(result_shape(node)) == 1
    return gathers or bool(_RESHAPES.fullmatch(name) or _MOVES.fullmatch(name))


def _edge(node: Node, operand: int) -> GradientEdge:
    return GradientEdge(*node.next_functions[operand])  # type: ignore[arg-type]


def _sources(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def _origins(steps: Sequence[Node], device: torch.device) -> Tensor:
    """For each entry after `steps`, its flat position before them. Their vjps move its number."""
    count = math.prod(result_shape(steps[0]))
    numbers = torch.arange(1, count + 1, device=device)  # Entries that were dropped get 0.
    for step in steps:
        if _MOVES.fullmatch(step.name()):
            numbers = step(numbers.reshape(result_shape(step)))  # type: ignore[operator]
    before = torch.arange(numbers.numel(), device=device)
    return before.new_zeros(count + 1).scatter(0, numbers.flatten(), before)[1:]


def _pull(
    output: GradientEdge, inputs: Sequence[Any], cotangent: Tensor, **options: Any
) -> Sequence[Tensor]:
    options |= {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
    return torch.autograd.grad([output], inputs, [cotangent], **options)
