"""The forward half of `vjp`, which gives both ends of the graph in place of a closure."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch._functorch.eager_transforms import (
    _set_tensor_requires_grad,
    _unwrap_for_grad,
    _wrap_for_grad,
)


class Recording(NamedTuple):
    """A call at a level of its own, which saw the inputs as `starts` and the outputs as `ends`."""

    outputs: list[Tensor]
    aux: list[Tensor]
    starts: list[Tensor]
    ends: list[Tensor]


def record_all(
    f: Callable[..., tuple[list[Tensor], list[Tensor]]], inputs: list[Tensor], *args: Any
) -> Recording:
    """Run `f(inputs, *args)`, which returns outputs and aux, as `jacrev` would.

    The public `vjp` hides the graph, and spends a third of a small call on taking trees apart. It
    also forbids `f` to write to a tensor that is not differentiated, such as a module's buffer.
    """
    no_hooks = torch.autograd.graph.disable_saved_tensors_hooks(
        "torch.func's transforms do not support saved tensor hooks; in place of "
        "torch.utils.checkpoint write functx.checkpoint(block)(x), or for a transformers model "
        "call gradient_checkpointing_disable()"
    )
    with no_hooks, eager_transforms.grad_increment_nesting() as level, torch.enable_grad():
        with eager_transforms.enable_inplace_requires_grad(True):
            starts = [_set_tensor_requires_grad(_wrap_for_grad(x, level)) for x in inputs]
        ends, aux = f(starts, *[_wrapped(arg, level) for arg in args])
        outputs, aux = [[_unwrap_for_grad(y, level) for y in ys] for ys in (ends, aux)]
    return Recording(outputs, aux, starts, ends)


def _wrapped(arg: Any, level: int) -> Any:
    wrap = _wrap_for_grad if isinstance(arg, Tensor) else eager_transforms._wrap_all_tensors
    return wrap(arg, level)


class Recorded(NamedTuple):
    """The `Recording` of one tensor `y` in one tensor."""

    y: Tensor
    aux: list[Tensor]
    start: Tensor
    end: Tensor

    def vjp(self, cotangent: Tensor) -> Tensor:
        """`cotangent` times the Jacobian, by the one spelling that the compiler traces."""
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
        return eager_transforms._autograd_grad([self.end], [self.start], [cotangent], **options)[0]


def record(f: Callable[[Tensor], tuple[Tensor, list[Tensor]]], x: Tensor) -> Recorded:
    """`record_all` of an `f` that takes one tensor, and returns one and aux."""

    def on_lists(starts: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        end, aux = f(starts[0])
        return [end], aux

    outputs, aux, starts, ends = record_all(on_lists, [x])
    return Recorded(outputs[0], aux, starts[0], ends[0])


def at_new_level(f: Callable[[Tensor, int], Any], x: Tensor) -> Any:
    """`f(x, level)`, where `x` requires grad at a `level` inside all the running transforms.

    `vjp` opens such a level too, but refuses saved-tensor hooks, which forward mode allows.
    """
    with eager_transforms.grad_increment_nesting() as level, torch.enable_grad():
        wrapped = eager_transforms._wrap_all_tensors(x, level)
        result = f(eager_transforms._create_differentiable(wrapped, level), level)
        return eager_transforms._undo_create_differentiable(result, level)
