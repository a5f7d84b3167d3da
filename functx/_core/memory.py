"""How much memory there is, so that a hopeless allocation is refused before it is tried."""

import os
from pathlib import Path

import torch

# Assumed where the system does not say.
_DEFAULT_BYTES = 2**40
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _host_bytes() -> int:
    try:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        total = _DEFAULT_BYTES
    for path in _CONTAINER_LIMITS:
        try:
            total = min(total, int(Path(path).read_text()))
        except (OSError, ValueError):  # no such file, or "max"
            continue
    return total


_HOST_BYTES = _host_bytes()


def memory_bytes(device: torch.device) -> int:
    """The total memory of `device`, not what is free at the moment."""
    if device.type == "meta":
        return 2**63 - 1
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return _HOST_BYTES


def format_bytes(count: int) -> str:
    """A size for an error message."""
    return f"{count / 2**30:,.1f} GiB"
