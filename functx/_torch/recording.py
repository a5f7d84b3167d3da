"""`vjp` of one tensor in one tensor, which gives both ends of the graph in place of a closure."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.eager_transforms import enable_inplace_requires_grad, grad_increment_nesting

from functx._torch.products import pull_back


class Recorded(NamedTuple):
    """A call at a level of its own. `start` and `end` are `x` and `y` as that level saw them."""

    y: Tensor
    aux: list[Tensor]
    start: Tensor
    end: Tensor

    def vjp(self, cotangent: Tensor) -> Tensor:
        """`cotangent` times the Jacobian."""
        return pull_back([self.end], [self.start], [cotangent])[0]


def record(f: Callable[[Tensor], tuple[Tensor, list[Tensor]]], x: Tensor) -> Recorded:
    """Run `f`, which returns `y` and `aux`, as `torch.func.vjp` would.

    That spends a third of a small call on taking trees apart, and hides the graph.
    """
    if torch.compiler.is_compiling():
        ends = []

        def noting_the_ends(start: Tensor) -> tuple[Tensor, list[Tensor]]:
            end, aux = f(start)
            ends.extend([start, end])
            return end, aux

        results: Any = torch.func.vjp(noting_the_ends, x, has_aux=True)
        return Recorded(results[0], results[2], ends[0], ends[1])

    no_hooks = torch.autograd.graph.disable_saved_tensors_hooks(
        "torch.func's transforms do not support saved tensor hooks"
    )
    with no_hooks, grad_increment_nesting() as level, torch.enable_grad():
        with enable_inplace_requires_grad(True):
            start = _functorch._wrap_for_grad(x, level).requires_grad_()
        end, aux = f(start)
        y, *aux = [_functorch._unwrap_for_grad(result, level) for result in (end, *aux)]
    return Recorded(y, aux, start, end)
