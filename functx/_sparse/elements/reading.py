"""An autograd graph as plain data, which is equal for calls that differ only in their numbers."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from functx._sparse.elements.chain import Chain, Operation
from functx._sparse.elements.rules import RULES, Saved
from functx._torch.graph import argument_of, leaf_of, nodes_below, operation_of, results_of

_chain_of = lru_cache(maxsize=16)(Chain)


class Graph(NamedTuple):
    """A chain, with the node of each of its operations, and the tensors of its `indices`."""

    chain: Chain
    nodes: list[Node]
    indices: list[Tensor]


def read(y: Tensor, x: Tensor) -> Graph | None:
    """The graph from `x` to `y`, or None if there is none or some of it is complex."""
    numbers = {node: at for at, node in enumerate(nodes_below([y.grad_fn]))}
    start = next((at for node, at in numbers.items() if leaf_of(node) is x), None)
    if start is None:
        return None
    operations, tensors = [], []

    def described(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            tensors.append(argument)
            is_mask = argument.dtype in (torch.bool, torch.uint8)
            return Saved(len(tensors) - 1, tuple(map(int, argument.shape)), is_mask)
        return tuple(map(described, argument)) if isinstance(argument, tuple) else argument

    for node in numbers:
        name, results = operation_of(node), results_of(node)
        if any(result.dtype and result.dtype.is_complex for result in results):
            return None
        shapes = tuple([tuple(map(int, result.shape)) for result in results])
        operands = tuple([(numbers[n], nr) if n else None for n, nr in node.next_functions])
        keys = RULES[name][1] if name in RULES else ()
        arguments = tuple([described(argument_of(node, key)) for key in keys])
        operations.append(Operation(name, shapes, operands, arguments))
    chain = _chain_of(tuple(operations), (start, 0), (0, y.output_nr))
    return Graph(chain, list(numbers), [tensors[number] for number in chain.indices])
