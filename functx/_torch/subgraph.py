"""The part of an autograd graph that one call made, and backward passes that stay inside it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd.graph import GradientEdge, Node

from functx._torch.graph import nodes_so_far
from functx._torch.hooks import own_hooks
from functx._torch.running import running_transforms
from functx._torch.wrappers import layers

Edge: TypeAlias = tuple[Node, int]  # a node, and which of its operation's results


def recorded_layers(tensors: Sequence[Tensor]) -> dict[int, dict[int, Tensor]]:
    """For each level that records a graph, the `tensors` in it by position, as it sees them.

    The level of plain autograd is 0. Such a tensor is for use inside `at_level`.
    """
    found: dict[int, dict[int, Tensor]] = {}
    for at, x in enumerate(tensors):
        views = [(by.level, view) for by, view in layers(x) if by.kind == "Grad"]
        for level, view in [*views, (0, torch.func.debug_unwrap(x))]:
            if view.requires_grad:
                found.setdefault(level, {})[at] = view
    return found


@contextmanager
def at_level(level: int) -> Iterator[None]:
    """Suspend the transforms inside the one at `level`, which nothing public does."""
    with ExitStack() as suspended:
        for transform in running_transforms():
            if transform.level > level:
                suspended.enter_context(temporarily_pop_interpreter_stack())
        yield


def made_since(start: int) -> Callable[[Edge], bool]:
    """Whether this thread made an edge's node since `nodes_so_far()` was `start`.

    Only a node's private sequence number tells.
    """
    made = range(start, nodes_so_far())
    return lambda edge: edge[0]._sequence_nr() in made


class Subgraph:
    """The nodes that a backward pass from `roots` reaches by edges that are `inside`.

    Attributes:
        nodes: Those nodes.
        exits: The other edges that it meets, as the keys of a dict.
        border: For each node that has exits, those by the position of their operand.
    """

    def __init__(self, roots: Iterable[Tensor], inside: Callable[[Edge], bool]) -> None:
        starts = [y.grad_fn for y in roots if y.grad_fn and inside((y.grad_fn, y.output_nr))]
        self.nodes: list[Any] = list(dict.fromkeys(starts))
        self.exits: dict[Edge, None] = {}
        self.border: dict[Node, dict[int, Edge]] = {}
        seen = set(self.nodes)
        for node in self.nodes:
            for at, edge in enumerate(node.next_functions):
                if edge[0] is None or edge[0] in seen:
                    continue
                if inside(edge):
                    seen.add(edge[0])
                    self.nodes.append(edge[0])
                else:
                    self.exits[edge] = None
                    self.border.setdefault(node, {})[at] = edge

    def pull_back(
        self, roots: Sequence[Tensor], cotangents: Sequence[Tensor], create_graph: bool = False
    ) -> dict[Edge, Tensor]:
        """What a backward pass sends to each of `exits`, which may be thinned. It keeps the graph.

        `autograd.grad` alone would run the hooks of the tensors outside, and add to a retained
        `.grad`. So each gradient is taken as it leaves, and those tensors get zeros.
        """
        found: dict[Edge, Tensor] = {}

        def take(edges: dict[int, Edge], given: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
            sent = list(given)
            for at, edge in edges.items():
                if (g := given[at]) is not None and edge in self.exits:
                    found[edge] = found[edge] + g if edge in found else g
                    sent[at] = torch.zeros_like(g) if g.is_sparse else g.new_zeros(()).expand_as(g)
            return tuple(sent)

        def register() -> list[Any]:
            return [node.register_hook(partial(take, at)) for node, at in self.border.items()]

        if inputs := [GradientEdge(*edge) for edge in self.exits]:
            with own_hooks(register):
                torch.autograd.grad(
                    roots, inputs, cotangents, True, create_graph, allow_unused=True
                )
        return found
