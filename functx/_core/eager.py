"""Keeping code whose shapes depend on data away from the compiler, without loading it."""

import sys
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
_WRAPPED: dict[Any, Any] = {}  # of module-level functions: wrapping takes longer than a small call


def uncompiled(f: _F) -> _F:
    """`f`, behind a graph break.

    `torch.compiler.disable` as a decorator would load the compiler with functx. And `is_compiling`
    is not enough to ask: after giving up on a frame, the compiler still tries those that it calls.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(f)
    if "torch._dynamo" not in sys.modules:
        return f
    if not isinstance(f, FunctionType) or "<locals>" in f.__qualname__:
        return torch.compiler.disable(f)
    if f not in _WRAPPED:
        _WRAPPED[f] = torch.compiler.disable(f)
    return _WRAPPED[f]


def warned(result: _T, notes: list[str]) -> _T:
    """`result`, after warning the caller's caller of the `notes` that uncompiled code returned."""
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return result
