"""`f` runs on contiguous copies, so it must not assume where its arguments lie in memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode

from functx._torch.constants import only_inlined

_AS_STRIDED = (torch.as_strided, Tensor.as_strided, Tensor.as_strided_)


def displaced(leaves: Sequence[Any]) -> dict[int, bool]:
    """The leaves that a copy would lay out in another way, and whether each is contiguous."""
    if torch.compiler.is_compiling():
        return {}
    tensors = [(at, x) for at, x in enumerate(leaves) if isinstance(x, Tensor)]
    return {
        at: x.is_contiguous() for at, x in tensors if x.storage_offset() or not x.is_contiguous()
    }


def refusing_assumed_strides(
    leaves: dict[int, bool], copies: Sequence[Tensor]
) -> AbstractContextManager[Any]:
    """A context in which `as_strided` raises rather than misread a `displaced` leaf's copy."""
    return _Refusing([(copies[at], leaves[at]) for at in leaves]) if leaves else nullcontext()


class _Refusing(TorchFunctionMode):
    def __init__(self, copies: list[tuple[Tensor, bool]]) -> None:
        super().__init__()
        self._copies = copies

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _AS_STRIDED and args:
            offset = args[3] if len(args) > 3 else kwargs.get("storage_offset")
            for copy, was_contiguous in self._copies:
                if _overlap(copy, args[0]) and not (was_contiguous and offset is None):
                    raise ValueError(
                        "f calls as_strided on an argument that is a slice or is not contiguous, "
                        "but gets a copy; pass a contiguous clone, and count from its start"
                    )
        elif func in (Tensor.stride, Tensor.storage_offset):  # Then `f` assumes nothing.
            self._copies = [pair for pair in self._copies if not _overlap(pair[0], args[0])]
        return func(*args, **kwargs)


def _overlap(copy: Tensor, other: Tensor) -> bool:
    storage = debug_unwrap(copy).untyped_storage()
    return other.layout == torch.strided and debug_unwrap(other).untyped_storage() is storage
