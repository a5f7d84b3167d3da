"""Keeping code whose shapes depend on data away from the compiler."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")


def run_eagerly(f: Callable[..., _T], /, *args: Any) -> _T:
    """`f(*args)`, behind a graph break.

    `torch.compiler.disable` as a decorator would load the compiler with functx. And `is_compiling`
    is not enough to ask: after giving up on a frame, the compiler still tries those that it calls.
    """
    if torch.compiler.is_dynamo_compiling() or "torch._dynamo" in sys.modules:
        f = torch.compiler.disable(f)
    return f(*args)
