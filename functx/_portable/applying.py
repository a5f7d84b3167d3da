"""Running one call of torch's API by its rule, if it has one."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from functx._portable.custom_functions import apply_custom_function, refuse_dropped_jvp
from functx._portable.rules import BODIES, RULES
from functx._torch.functions import apply_function

# The names that torch's functions give their first argument, and those that it takes from NumPy.
_FIRST = ("input", "self", "A", "x", "x1", "a", "LU", "query", "weight", "tensors")
_RENAMED = {"axis": "dim", "keepdims": "keepdim"}


def apply_rules(
    mode: TorchFunctionMode, mend: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`func(*args, **kwargs)`, which `mode` is handling. `mend` is `transformable`."""
    if is_dynamo_compiling():
        refuse_dropped_jvp()
        if getattr(func, "__name__", None) == "unflatten":
            func = torch.unflatten  # It cannot trace the method under a mode.
    if func in RULES and kwargs.get("out") is None:  # `out=` has no derivative.
        rule, tensors = RULES[func], _tensors_in(args, kwargs)
        if rule.when(tensors) and all(_is_dense(x) for x in tensors):
            ordered, named = _in_one_form(args, kwargs)
            if rule.only is None or rule.only(*ordered, **named):
                return rule.run(func, *ordered, **named)
    if func is Tensor.norm:  # The compiler cannot look up a method written in Python.
        func = torch.norm
    if func in BODIES:
        body, when = BODIES[func]
        if when(_tensors_in(args, kwargs)):
            with mode:
                return body(*args, **kwargs)
    if func is apply_function:
        return apply_custom_function(mend, *args, **kwargs)
    return func(*args, **kwargs)


def _tensors_in(args: tuple[Any, ...], kwargs: Any) -> list[Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


def _in_one_form(args: tuple[Any, ...], kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The first argument by position, and the others under ATen's names."""
    named = {_RENAMED.get(name, name): x for name, x in kwargs.items() if name != "out"}
    for name in _FIRST:
        if not args and name in named:
            args = (named.pop(name),)
    return args, named
