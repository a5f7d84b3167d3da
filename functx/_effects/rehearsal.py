"""The checks that need an eager call, made once while a call is being compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functx._core.guards import MissingEntryError, RefusalError
from functx._core.log import log_slow_path
from functx._effects.snapshot import Snapshot
from functx._torch.constants import while_tracing
from functx._torch.running import derivative_count


def rehearse(call: Callable[[], Any], free: list[Tensor] | None) -> None:
    """In code that the compiler traces, raise the `RefusalError` of an eager `call()`, if any.

    A tensor that the graph has computed gets made-up values, if it is differentiated or `free`,
    which None says of all. So any other error is left for the real call to raise.
    """
    if (message := _refusal()) is not None:
        raise ValueError(message)


@while_tracing
def _refusal() -> str | None:
    from functx._torch.rebuilding import outside_the_trace, rebuilt

    # An entry that is large at made-up values may be zero at the real ones, yet have a derivative.
    refusals = (RefusalError, MissingEntryError) if derivative_count() else (RefusalError,)
    try:
        call = rebuilt("call", "free")
        snapshot = Snapshot(call)
        try:
            outside_the_trace(call)
        finally:
            snapshot.restore()  # The compiler's guards hold for the values that it has seen.
    except refusals as error:
        return str(error)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        log_slow_path("a compiled call goes without the checks of an eager one: %r", error)
    return None
