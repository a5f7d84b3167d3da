"""A user's `autograd.Function` under two forward passes.

torch runs its `jvp` rule with forward mode off for every pass, so the outer pass takes the result
for a constant: `jacfwd(jacfwd(cube))` is zero. Here the rule runs with forward mode on, and on
saved tensors that have lost only the tangent that the rule itself is handling.
"""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from functx._core.dtypes import is_inexact
from functx._torch.functions import apply_function, inlined_function_with_jvp, without_own_tangent
from functx._torch.running import forward_grad_enabled, in_forward_ad, running_transforms
from functx._torch.trees import torch_pytree


def apply_custom_function(mend: Any, function: type[Function], *args: Any, **kwargs: Any) -> Any:
    """`function.apply(*args, **kwargs)`, with a `jvp` that outer forward passes differentiate.

    The rules run after `transformable` has returned, and may apply further Functions. So each is
    wrapped in it again, which is `mend`.
    """
    forward_passes = sum(transform.kind == "Jvp" for transform in running_transforms())
    # functx's own Functions see to this themselves, and so do the subclasses that are made here.
    if forward_passes < 2 or function.__module__.startswith("functx."):
        return apply_function(function, *args, **kwargs)

    def jvp(ctx: Any, *tangents: Any) -> Any:
        with forward_grad_enabled():
            return function.jvp(_Primals(ctx), *tangents)

    rules = {"jvp": jvp, "backward": function.backward}
    if function.vmap is not Function.vmap:
        rules["vmap"] = function.vmap
    members = {name: staticmethod(mend(rule)) for name, rule in rules.items()}
    subclass = type(function.__name__, (function,), {**members, "__module__": __name__})
    return apply_function(subclass, *args, **kwargs)


def refuse_dropped_jvp() -> None:
    """Leave the compiled graph if a Function's `forward` is being traced in place of its `jvp`."""
    if in_forward_ad() and (name := inlined_function_with_jvp()) is not None:
        raise NotImplementedError(
            f"torch.compile would ignore {name}.jvp, and differentiate {name}.forward; "
            "compile without fullgraph=True, or call the operators in forward directly"
        )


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
