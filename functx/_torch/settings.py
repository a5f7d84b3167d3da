"""Process-wide settings, changed so that calls which overlap in threads leave them as they were.

Saving a setting and restoring it is wrong when calls end in another order than they began.
"""

import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch

_lock = threading.Lock()
_stance = ExitStack()
_stance_holders = 0


@contextmanager
def eager_stance() -> Iterator[None]:
    """Have compiled functions run as they are written, so that their operators can be watched.

    The first call to enter sets the stance, and the last to leave restores it.
    """
    global _stance_holders
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with _lock:
        if _stance_holders == 0:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _stance_holders += 1
    try:
        yield
    finally:
        with _lock:
            _stance_holders -= 1
            if _stance_holders == 0:
                _stance.close()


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
