"""`vjp` and `jvp` in the forms that `jacrev` and `jacfwd` use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import eager_transforms


def vjp_of_first(f: Callable[..., Any], *args: Any) -> Any:
    """`vjp` with `has_aux`, for the first argument alone.

    The public `vjp` differentiates every argument, and forbids `f` to write to a tensor that it
    closes over. `jacrev` lets `f` write to its other arguments, such as a module's buffers.
    """
    return eager_transforms._vjp_with_argnums(f, *args, argnums=0, has_aux=True)


def tracking(f: Callable[[list[Tensor]], list[Tensor]], leaves: list[Tensor]) -> list[Tensor]:
    """The values of `vjp(f, leaves)`, which spends a tenth of a small call on taking trees apart.

    The graph stays on the tensors that `f` gets and makes.
    """
    no_hooks = torch.autograd.graph.disable_saved_tensors_hooks(
        "torch.func's transforms do not support saved tensor hooks, which checkpointing uses"
    )
    with no_hooks, eager_transforms.grad_increment_nesting() as level, torch.enable_grad():
        with eager_transforms.enable_inplace_requires_grad(True):
            tracked = [_functorch._wrap_for_grad(x, level).requires_grad_() for x in leaves]
        return [_functorch._unwrap_for_grad(x, level) for x in f(tracked)]


def pull_back(outputs: list[Tensor], inputs: list[Tensor], cotangents: list[Tensor]) -> Any:
    """What the function that `vjp` returns does, for where a closure cannot be passed."""
    return eager_transforms._autograd_grad(
        outputs, inputs, cotangents, retain_graph=True, create_graph=torch.is_grad_enabled()
    )


def jvp_of_first(f: Callable[..., Any], args: tuple[Any, ...], tangent: Any) -> Any:
    """`jvp` with `has_aux`, for the first argument alone, for the reason of `vjp_of_first`."""
    return eager_transforms._jvp_with_argnums(f, args, (tangent,), argnums=(0,), has_aux=True)
