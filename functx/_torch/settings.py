"""Process-wide settings, changed so that calls which overlap in threads leave them as they were.

Saving a setting and restoring it is wrong when calls end in another order than they began.
"""

import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch


class Shared:
    """A context that the first call to enter opens, and the last to leave closes."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make, self._lock, self._holders = make, threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if self._holders == 0:
                self._context = self._make()
                self._context.__enter__()
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders == 0:
                self._context.__exit__(None, None, None)


_EAGER = Shared(lambda: torch.compiler.set_stance("force_eager"))


def eager_stance() -> AbstractContextManager[None]:
    """Have compiled functions run as they are written, so that their operators can be watched."""
    return _EAGER if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def as_written() -> Iterator[None]:
    """Run uncompiled, and all in this thread, so that each run numbers its nodes in one order.

    A device would give a backward pass inside `f` to a thread of its own.
    """
    with eager_stance(), torch.autograd.set_multithreading_enabled(False):
        yield


def with_subclasses() -> AbstractContextManager[Any]:
    """Heed `__torch_function__`, which `backward` turns off if it is called on a subclass."""
    return torch._C._EnableTorchFunction()


@contextmanager
def ignoring_warning(pattern: str) -> Iterator[None]:
    """Ignore warnings that start with `pattern`, by adding one filter and removing just that."""
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    own = ("ignore", re.compile(pattern), Warning, None, 0)
    filters.insert(0, own)
    try:
        yield
    finally:
        with suppress(ValueError):  # `resetwarnings` has emptied the list.
            filters.remove(own)
