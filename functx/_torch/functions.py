"""Custom `autograd.Function`s under `torch.func`."""

import inspect
import traceback
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._functorch import autograd_function
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd import Function
from torch.autograd.forward_ad import unpack_dual
from torch.autograd.function import once_differentiable

from functx._torch.constants import while_tracing
from functx._torch.operators import Operator
from functx._torch.running import running_transforms
from functx._torch.substituting import batched_like, level_of, unwrappings

# Under a transform, `F.apply(*args)` is `apply_function(F, *args)`, which a function mode sees.
apply_function: Any = autograd_function.custom_function_call

_KEYS = torch._C.DispatchKey
_DIFFERENTIATING_KEYS = [_KEYS.CompositeImplicitAutograd]
_DIFFERENTIATING_KEYS += [key for name, key in _KEYS.__members__.items() if name[:8] == "Autograd"]


def without_own_tangent(x: Tensor) -> Tensor:
    """In a `jvp` rule, `x` with the tangents of outer forward passes only.

    `generate_vmap_rule` runs the rule under a `vmap`, where `unpack_dual` cannot see the tangent.
    """
    stack = running_transforms()
    level = max([transform.level for transform in stack if transform.kind != "Vmap"], default=0)
    layers = unwrappings(x)
    wrappers = [layer for layer in layers if level_of(layer) > level]
    with ExitStack() as suspended:
        for _ in stack[level:]:
            suspended.enter_context(temporarily_pop_interpreter_stack())
        primal = unpack_dual(layers[len(wrappers)], level=0).primal
    return batched_like(wrappers, primal)


def has_setup_context(function: type[Function]) -> bool:
    """Whether `function.forward` goes without a `ctx`, as the transforms demand."""
    return function.setup_context is not Function.setup_context


def under_once_differentiable(backward: Any) -> Any:
    """What `once_differentiable` wraps, if it is among the decorators of `backward`, or None."""
    found = inspect.unwrap(backward, stop=lambda f: getattr(f, "__code__", None) is _ONCE)
    return getattr(found, "__wrapped__", None)


_ONCE = once_differentiable(print).__code__


def registered_rules(op: Operator) -> tuple[Any, Any] | None:
    """The `setup_context` and `backward` that `register_autograd` gave `op`. Either may be None.

    torch keeps them only in the closure of a Function that it names after the operator. The whole
    result is None if the operator gets its derivatives in another way.
    """
    if not any(map(op.has_kernel_for_dispatch_key, _DIFFERENTIATING_KEYS)):
        return None, None
    name = f"GeneratedBackwardFor_{op.namespace}_{op._opname}_{op._overloadname}"
    made = [kind for kind in Function.__subclasses__() if kind.__name__ == name]
    if not made or not op.has_kernel_for_dispatch_key(_KEYS.Autograd):
        return None
    names = inspect.getclosurevars(made[-1].backward).nonlocals
    if "orig_backward" in names:  # It takes or returns lists of tensors.
        names = inspect.getclosurevars(names["orig_backward"]).nonlocals
    return names["info"]._setup_context_fn, names["info"]._backward_fn


@while_tracing
def inlined_function() -> str | None:
    """The name of the user's Function whose `forward` the compiler is tracing, if any.

    Where no argument shows `requires_grad`, torch 2.11 and 2.13 trace that as a plain function, and
    tell no mode.
    """
    from torch._dynamo.variables.misc import AutogradFunctionVariable

    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is AutogradFunctionVariable.call_apply.__code__:
            function = frame.f_locals["self"].fn_cls
            if not function.__module__.startswith(("functx.", "torch.")):
                return str(function.__name__)
    return None
