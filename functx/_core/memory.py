"""Large allocations: refusing hopeless ones before they are tried, and making the rest cheap."""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from functx._torch.intercepting import intercepting
from functx._torch.operators import Operator
from functx._torch.questions import examples_of, is_plain
from functx._torch.running import is_traced

_HUGE_PAGE = 2**21
_RECYCLED = 2**25  # glibc reuses the pages of smaller allocations.


@cache
def _host_bytes() -> int:
    import psutil

    return psutil.virtual_memory().total


def memory_bytes(device: torch.device) -> int:
    """The total memory of `device`, not what is free at the moment."""
    if device.type == "meta":
        return 2**63 - 1
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).get_device_properties(device).total_memory
    return _host_bytes()  # which MPS shares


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


def products_on_huge_pages(
    needed: int, per_example: Sequence[Tensor]
) -> AbstractContextManager[None]:
    """The same for torch's own matrix products in the block, if it makes `needed` bytes or more."""
    if is_traced() or not per_example[0].is_cpu or needed * examples_of(*per_example) < _RECYCLED:
        return nullcontext()
    return intercepting(_into_huge_pages)


def _into_huge_pages(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default) and all(map(is_plain, args)):
        result = args[0].new_empty((*args[0].shape[:-1], args[1].shape[-1]))
        return op.overloadpacket.out(*args, out=on_huge_pages(result))
    return op(*args, **kwargs)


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
