"""What work on a pattern needs around it: the `sparse` extra, plain tensors, and room."""

import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from functx._core.eager import uncompiled
from functx._core.memory import check_fits
from functx._torch.constants import while_tracing
from functx._torch.intercepting import unwatched
from functx._torch.running import outside_transforms

MAX_ENTRIES = 50_000_000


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
                "functx's `sparse` extra; install it, or run `pip install scipy rustworkx`"
            ) from error


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Make tensors that can outlive the running transforms and modes, and live on the CPU."""
    with unwatched(), outside_transforms(), torch.inference_mode(False), torch.device("cpu"):
        yield


class Kept:
    """Keeps what `_make(key)` returns, as plain tensors, also if compiled code is the first to ask.

    Each result is an attribute, which a compiled graph takes as an input. Of a dict, the compiler
    would see only the keys that it first found there.
    """

    def _make(self, key: str) -> Any:
        raise NotImplementedError

    def _kept(self, key: str) -> Any:
        self._keep(key)
        return getattr(self, f"_kept_{key}")

    @while_tracing
    def _keep(self, key: str, given: Any = None) -> None:
        if f"_kept_{key}" not in vars(self):
            with plain_tensors():
                setattr(self, f"_kept_{key}", given or uncompiled(type(self)._make)(self, key))

    def __getattr__(self, name: str) -> Any:
        # The guards of a compiled function come here with an object that has made nothing yet.
        if not name.startswith("_kept_"):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return self._kept(name.removeprefix("_kept_"))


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
        what = f"a dense matrix of shape {shape}"
        check_fits(math.prod(shape) * dtype.itemsize, device, what, "keep it sparse")
