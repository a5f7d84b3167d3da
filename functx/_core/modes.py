"""Stepping out of the modes that would spoil a derivative which functx takes itself."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from functx._torch.constants import while_tracing


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Turn inference mode into `no_grad`. It keeps no graph: in torch 2.11, `vjp` is zero."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Keep an enclosing `autocast` away."""
    return torch.autocast(device.type, enabled=False) if is_autocast(device) else nullcontext()


def is_autocast(device: torch.device) -> bool:
    """Whether `autocast` is on for `device`."""
    return _has_autocast(device.type) and torch.is_autocast_enabled(device.type)


@while_tracing  # torch 2.11 cannot trace the question.
def _has_autocast(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind)
