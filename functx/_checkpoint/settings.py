"""The modes and settings of torch under which a first run took place."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.backends import cuda
from torch.overrides import TorchFunctionMode

from functx._core.agreement import already_agreed
from functx._portable import PortableKernels, seeing_hidden_calls
from functx._torch.calls import function_modes, under_only
from functx._torch.running import in_transform
from functx._torch.settings import as_written, with_subclasses

# How to get and set each. The CPU's attention heeds these flags too.
_PROCESS_WIDE: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
]


class Settings:
    """Those that hold now."""

    def __init__(self) -> None:
        accelerator = getattr(torch.accelerator.current_accelerator(), "type", "meta")
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in filter(torch.amp.is_autocast_available, ["cpu", accelerator])
        ]
        self._values = [get() for get, _ in _PROCESS_WIDE]
        # functx's other modes only watch. A subclass of `PortableKernels` may keep a kernel that
        # will do for the running transforms only; plain autograd must get the same graph from it.
        self._modes = [
            mode.again() if isinstance(mode, PortableKernels) and in_transform() else mode
            for mode in function_modes()
            if isinstance(mode, PortableKernels) or not type(mode).__module__.startswith("functx.")
        ]

    @contextmanager
    def applied(self, innermost: TorchFunctionMode) -> Iterator[None]:
        """Have them hold again, with one more mode."""
        with as_written(), already_agreed(), with_subclasses(), ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            for (get, put), value in zip(_PROCESS_WIDE, self._values, strict=True):
                if (present := get()) != value:
                    stack.callback(put, present)
                    put(value)
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled))
            with under_only([*self._modes, innermost]), seeing_hidden_calls():
                yield
