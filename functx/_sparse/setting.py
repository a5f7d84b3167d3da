"""What work on a pattern needs around it: the `sparse` extra, plain tensors, and room."""

import importlib
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from functx._core.memory import format_bytes, memory_bytes
from functx._core.private import outside_transforms
from functx._core.private_sparse import unwatched

MAX_ENTRIES = 50_000_000

_F = TypeVar("_F", bound=Callable[..., Any])


class TooDenseError(ValueError):
    """A pattern has more than `MAX_ENTRIES` entries."""


def require_extra() -> None:
    """Raise unless the packages that find and colour a pattern are installed."""
    for name in ("numpy", "scipy.sparse", "rustworkx"):
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise ImportError(
                f"sparse Jacobians and Hessians need {name.partition('.')[0]}, which is part of "
                "functx's `sparse` extra; install it with: pip install 'functx[sparse]'"
            ) from error


def uncompiled(f: _F) -> _F:
    """`f`, hidden from the compiler if that has been loaded. Loading it takes seconds."""
    if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:
        return torch.compiler.disable(f)
    return f


def eager_stance() -> AbstractContextManager[Any]:
    """Have compiled functions run as they are written, so that their operators can be watched."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Make tensors that can outlive the running transforms and modes, and live on the CPU."""
    with unwatched(), outside_transforms(), torch.inference_mode(False), torch.device("cpu"):
        yield


def check_entries(count: int) -> None:
    """Refuse a pattern, or a step on the way to one, that is too dense to hold."""
    if count > MAX_ENTRIES:
        raise TooDenseError(
            f"the pattern is too dense to hold: it takes at least {count:,} entries, and the limit "
            f"is {MAX_ENTRIES:,}; take the dense part out of f, or use jvp and vjp products"
        )


def check_dense_fits(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    """Refuse a dense matrix that is larger than all the memory there is."""
    if not torch.compiler.is_compiling():
        needed = math.prod(shape) * dtype.itemsize
        if needed > memory_bytes(device):
            raise ValueError(
                f"a dense matrix of shape {shape} takes {format_bytes(needed)}, more than the "
                f"{format_bytes(memory_bytes(device))} of {device}; keep it sparse"
            )
