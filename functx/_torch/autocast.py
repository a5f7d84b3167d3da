"""Autocast as the dispatcher has it. Nothing public says which operators it covers."""

from functools import cache

import torch

from functx._torch.constants import while_tracing
from functx._torch.operators import Operator

_KEYS = [key for name, key in torch._C.DispatchKey.__members__.items() if "Autocast" in name]

is_any_autocast = torch._C._is_any_autocast_enabled


@while_tracing
def is_cast_on_cpu(name: str) -> bool:
    """Whether the CPU's autocast has a rule for the ATen operator `name`."""
    return name in _cast_on_cpu()


@cache
def _cast_on_cpu() -> set[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    return {name.removeprefix("aten::").split(".")[0] for name in names}


def resume_autocast(op: Operator) -> None:
    """In a dispatch mode, let the caller's autocast reach the operators that `op`'s kernel calls.

    torch turns it off there, and puts the keys back when the mode returns.
    """
    with torch.overrides.enable_reentrant_dispatch():  # which has the caller's keys
        keys = [key for key in _KEYS if not torch._C._dispatch_tls_is_dispatch_key_excluded(key)]
    for key in keys:
        if not op.has_kernel_for_dispatch_key(key):  # A rule of its own has run, and ended it.
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
