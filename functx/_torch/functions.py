"""Custom `autograd.Function`s under `torch.func`."""

import traceback
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch._functorch import autograd_function
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd import Function
from torch.autograd.forward_ad import unpack_dual

from functx._torch.constants import while_tracing
from functx._torch.running import running_transforms
from functx._torch.substituting import batched_like, level_of, unwrappings

# Under a transform, `F.apply(*args)` is `apply_function(F, *args)`, which a function mode sees.
apply_function: Any = autograd_function.custom_function_call


def without_own_tangent(x: Tensor) -> Tensor:
    """In a `jvp` rule, `x` with the tangents of outer forward passes only.

    `generate_vmap_rule` runs the rule under a `vmap`, where `unpack_dual` cannot see the tangent.
    """
    stack = running_transforms()
    level = max(transform.level for transform in stack if transform.kind == "Jvp")
    layers = unwrappings(x)
    wrappers = [layer for layer in layers if level_of(layer) > level]
    with ExitStack() as suspended:
        for _ in stack[level:]:
            suspended.enter_context(temporarily_pop_interpreter_stack())
        primal = unpack_dual(layers[len(wrappers)]).primal
    return batched_like(wrappers, primal)


@while_tracing
def inlined_function_with_jvp() -> str | None:
    """The name of the Function with a `jvp` whose `forward` the compiler is tracing, if any.

    Where no argument shows `requires_grad`, torch 2.11 and 2.13 trace that as a plain function, and
    tell no mode.
    """
    from torch._dynamo.variables.misc import AutogradFunctionVariable

    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is AutogradFunctionVariable.call_apply.__code__:
            function = frame.f_locals["self"].fn_cls
            if function.jvp is not Function.jvp and not function.__module__.startswith("functx."):
                return str(function.__name__)
    return None
