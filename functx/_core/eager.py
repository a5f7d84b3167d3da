"""Keeping code whose shapes depend on data away from the compiler, without loading it."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])


def uncompiled(f: _F) -> _F:
    """`f`, behind a graph break.

    `torch.compiler.disable` as a decorator would load the compiler with functx. And `is_compiling`
    is not enough to ask: after giving up on a frame, the compiler still tries those that it calls.
    """
    if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:
        return torch.compiler.disable(f)
    return f
