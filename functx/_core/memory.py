"""Large allocations: refusing hopeless ones before they are tried, and making the rest cheap."""

import ctypes
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from functx._torch.questions import examples_of
from functx._torch.running import is_traced

# Assumed where the system does not say.
_DEFAULT_BYTES = 2**40
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_HUGE_PAGE = 2**21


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


def _in_gib(count: int) -> str:
    """A size for an error message."""
    return f"{count / 2**30:,.1f} GiB"


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Ask Linux for huge pages under a plain tensor from `torch.empty`, as NumPy does for arrays.

    Faulting a large result in 4 KiB at a time can take longer than computing it.
    """
    on_host = type(fresh) is Tensor and fresh.is_cpu  # A subclass may have no memory of its own.
    if on_host and fresh.nbytes >= 4 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -fresh.data_ptr() % _HUGE_PAGE
        length = (fresh.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        start = ctypes.c_void_p(fresh.data_ptr() + skipped)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return fresh


def check_fits(
    needed: int, device: torch.device, what: str, fix: str, per_example: Sequence[Tensor] = ()
) -> None:
    """Refuse `what`, which takes `needed` bytes, if that is more than all of `device`'s memory.

    It takes that much for each example of the `vmap`s that batch a tensor of `per_example`.
    """
    if torch.compiler.is_compiling() or isinstance(needed, torch.SymInt):
        return
    if per_example and not is_traced():
        needed *= examples_of(*per_example)
    if needed > (total := memory_bytes(device)):
        raise ValueError(
            f"{what} would take {_in_gib(needed)}, over the limit of {_in_gib(total)}, "
            f"which is all the memory of {device}; {fix}"
        )
