"""Large allocations: refusing hopeless ones before they are tried, and making the rest cheap."""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from functx._torch.questions import examples_of
from functx._torch.running import is_traced

_DEFAULT_BYTES = 2**40  # assumed where the system does not say
_HUGE_PAGE = 2**21


def _physical_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, then the total memory
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1] or _DEFAULT_BYTES
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (ValueError, OSError):
        return _DEFAULT_BYTES


def _cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits of the process's control group and those above it, which SLURM nests."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or 2
            top, own = root / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    yield int((top / folder / name).read_text())


_HOST_BYTES = min([_physical_bytes(), *_cgroup_limits()])


def memory_bytes(device: torch.device) -> int:
    """The total memory of `device`, not what is free at the moment."""
    if device.type == "meta":
        return 2**63 - 1
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).get_device_properties(device).total_memory
    return _HOST_BYTES  # which MPS shares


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
