"""A user's `autograd.Function` under two forward passes.

torch runs its `jvp` rule with forward mode off for every pass, so the outer pass takes the result
for a constant: `jacfwd(jacfwd(cube))` is zero. Here the rule runs with forward mode on, and on
saved tensors that have lost only the tangent that the rule itself is handling.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from functx._core.dtypes import is_inexact
from functx._torch.constants import only_inlined
from functx._torch.functions import apply_function, without_own_tangent
from functx._torch.running import forward_grad_enabled, running_transforms
from functx._torch.trees import torch_pytree


def apply_custom_function(function: type[Function], *args: Any, **kwargs: Any) -> Any:
    """`function.apply(*args, **kwargs)`, with a rule that outer forward passes differentiate."""
    forward_passes = sum(transform.kind == "Jvp" for transform in running_transforms())
    # functx's own Functions see to this themselves, and so do the subclasses that are made here.
    if forward_passes > 1 and not function.__module__.startswith("functx."):
        function = _with_differentiable_rule(function)
    return apply_function(function, *args, **kwargs)


def _with_differentiable_rule(function: type[Function]) -> type[Function]:
    def jvp(ctx: Any, *tangents: Any) -> Any:
        with forward_grad_enabled():
            return function.jvp(_Primals(ctx), *tangents)

    rules = {"jvp": jvp, "backward": function.backward}
    if function.vmap is not Function.vmap:
        rules["vmap"] = function.vmap
    members = {name: staticmethod(_mending(rule)) for name, rule in rules.items()}
    return type(function.__name__, (function,), {**members, "__module__": __name__})


def _mending(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A rule runs outside the mode of `transformable`, and may apply further Functions."""

    def mended(*args: Any, **kwargs: Any) -> Any:
        with _CustomFunctions():
            return rule(*args, **kwargs)

    return mended


class _CustomFunctions(TorchFunctionMode):
    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return (apply_custom_function if func is apply_function else func)(*args, **(kwargs or {}))


class _Primals:
    """A `ctx` whose tensors, saved or set as attributes, lack the tangent of the rule's pass."""

    def __init__(self, ctx: Any) -> None:
        vars(self)["_ctx"] = ctx

    def __getattr__(self, name: str) -> Any:
        def strip(x: Tensor) -> Tensor:
            return without_own_tangent(x) if is_inexact(x.dtype) else x

        return torch_pytree.tree_map_only(Tensor, strip, getattr(self._ctx, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ctx, name, value)
