"""An autograd graph as plain data, which is equal for calls that differ only in their numbers."""

from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node

from functx._sparse.elements.axes import Shape
from functx._sparse.elements.rules import RULES, Operand
from functx._torch.graph import argument_of, nodes_below, results_of

# A tensor of the graph: the number of its operation, and which of the results it is.
Value: TypeAlias = tuple[int, int]


class Operation(NamedTuple):
    """One node. An operand that does not depend on the input is None."""

    name: str
    results: tuple[Shape, ...]
    operands: tuple[Value | None, ...]
    arguments: tuple[Any, ...]


class Outline(NamedTuple):
    """All that lies between the input `x` and the output `y`."""

    operations: tuple[Operation, ...]
    x: Value
    y: Value


class Recording(NamedTuple):
    """An outline, with the node of each operation and the tensors among its arguments."""

    outline: Outline
    nodes: list[Node]
    tensors: list[list[Tensor | None]]


def read(y: Tensor, x: Tensor) -> Recording | None:
    """The graph from `x` to `y`, or None if there is none or some of it is complex."""
    nodes = list(nodes_below([y.grad_fn]))
    numbers = {node: at for at, node in enumerate(nodes)}
    start = next((node for node in nodes if getattr(node, "variable", None) is x), None)
    if start is None:
        return None
    operations, tensors = [], []
    for node in nodes:
        name, results = _short(node.name()), results_of(node)
        if any(result.dtype and result.dtype.is_complex for result in results):
            return None
        found: list[Tensor | None] = []
        # A custom Function may bear the name of one of torch's operations.
        known = name in RULES and not isinstance(node, torch.autograd.function.FunctionCtx)
        keys = RULES[name][1] if known else ()
        arguments = (
            tuple([_described(argument_of(node, key), found) for key in keys]) if keys else ()
        )
        operands = tuple([(numbers[n], nr) if n else None for n, nr in node.next_functions])
        shapes = tuple([tuple(map(int, result.shape)) for result in results])
        operations.append(Operation(name if known else node.name(), shapes, operands, arguments))
        tensors.append(found)
    return Recording(
        Outline(tuple(operations), (numbers[start], 0), (0, y.output_nr)), nodes, tensors
    )


@cache
def _short(name: str) -> str:
    """`Mul` for `MulBackward0`."""
    return name.rstrip("0123456789").removesuffix("Backward")


def _described(argument: Any, found: list[Tensor | None]) -> Any:
    """`argument`, with each tensor moved to `found`. None keeps its place among indices."""
    if isinstance(argument, Tensor):
        found.append(argument)
        return Operand(tuple(map(int, argument.shape)), argument.dtype in (torch.bool, torch.uint8))
    if isinstance(argument, tuple) and any(isinstance(item, Tensor) for item in argument):
        found += argument
        return tuple([_described(item, []) for item in argument])
    return argument
