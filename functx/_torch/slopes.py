"""Taking now the derivatives of a tensor that the running transforms, or autograd, take later."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TypeAlias

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd.forward_ad import unpack_dual

from functx._torch.graph import leaf_of, nodes_below, refuses_backward
from functx._torch.running import in_forward_ad, running_transforms
from functx._torch.wrappers import layers

Weights: TypeAlias = Callable[[Tensor], Tensor]


def slopes_of(y: Tensor, weights: Weights, scale: float) -> list[Tensor]:
    """The tangents of `y` and its vjps with `weights(y)`, for each level and mix of levels.

    The `scale` changes only how a vjp rounds. Plain autograd counts as two levels. An outer level
    is reached only with the inner transforms suspended, for which there is no public way.
    """
    return list(_slopes(y, weights, scale, len(running_transforms()), 2))


def _slopes(y: Tensor, weights: Weights, scale: float, depth: int, orders: int) -> Iterator[Tensor]:
    """Those of the outermost `depth` transforms, and `orders` of plain autograd."""
    stack = running_transforms()
    views = [(stack.index(t) + 1, x) for t, x in layers(y) if t.kind in ("Grad", "Jvp")]
    for level, view in [*views, (0, torch.func.debug_unwrap(y))]:
        if level > depth:
            continue
        with ExitStack() as suspended:
            for _ in stack[level:]:
                suspended.enter_context(temporarily_pop_interpreter_stack())
            found = [unpack_dual(view).tangent] if in_forward_ad() else []
            if view.requires_grad and orders:
                found += [x / scale for x in _gradients((view * weights(view) * scale).sum().real)]
        for slope in found:
            if slope is not None:
                yield slope
                yield from _slopes(slope, weights, scale, max(level - 1, 0), orders - (level == 0))


def _gradients(total: Tensor) -> list[Tensor]:
    """In all the leaves of its graph, unless a pass that keeps the graph would fail there."""
    nodes = list(nodes_below([total.grad_fn]))
    leaves = [leaf for leaf in map(leaf_of, nodes) if leaf is not None]
    if not leaves or any(map(refuses_backward, nodes)):
        return []
    found = torch.autograd.grad(total, leaves, create_graph=True, allow_unused=True)
    return [x for x in found if x is not None and x.layout == torch.strided]
