"""Applying a custom Function so that the compiler keeps its rules."""

from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from functx._torch.constants import while_tracing
from functx._torch.running import is_functionalized

_F = TypeVar("_F", bound=type[torch.autograd.Function])
_FUNCTIONS: dict[str, Any] = {}


def kept_whole(function: _F) -> _F:
    """Let `apply_whole` find the decorated Function by its name, which a graph can hold."""
    _FUNCTIONS[function.__name__] = function
    return function


def refuses_functions() -> bool:
    """Whether no custom Function can be applied, as under `functionalize`."""
    return not is_dynamo_compiling() and is_functionalized()


def apply_whole(name: str, *args: Any) -> Any:
    """Apply the Function of that name. The compiler would trace `forward`, and drop the rules."""
    if is_dynamo_compiling():
        _allow_in_graph()
    return _apply(name, *args)


def _apply(name: str, *args: Any) -> Any:
    return _FUNCTIONS[name].apply(*args)


@while_tracing
def _allow_in_graph() -> None:
    """Asking on import would load the compiler."""
    torch.compiler.allow_in_graph(_apply)
