"""`f` runs on contiguous copies, so it must not assume where its arguments lie in memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode

_AS_STRIDED = (torch.as_strided, Tensor.as_strided, Tensor.as_strided_)


def refusing_assumed_strides(
    leaves: Sequence[Any], copies: Sequence[Tensor]
) -> AbstractContextManager[Any]:
    """A context in which `as_strided` raises if a copy would give other numbers than its leaf."""
    if torch.compiler.is_compiling():
        return nullcontext()
    moved = [
        (x, copy)
        for x, copy in zip(leaves, copies, strict=True)
        if isinstance(x, Tensor) and (x.storage_offset() or not x.is_contiguous())
    ]
    return _Refusing(moved) if moved else nullcontext()


class _Refusing(TorchFunctionMode):
    def __init__(self, moved: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self._moved = moved

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _AS_STRIDED and args:
            offset = args[3] if len(args) > 3 else kwargs.get("storage_offset")
            if any(offset is not None or not x.is_contiguous() for x in self._leaves_of(args[0])):
                raise ValueError(
                    "f calls as_strided on an argument that is a slice or is not contiguous, but "
                    "it gets a contiguous copy; pass a contiguous clone, and count from its start"
                )
        elif func in (Tensor.stride, Tensor.storage_offset):  # Then `f` assumes nothing.
            asked = self._leaves_of(args[0])
            self._moved = [pair for pair in self._moved if all(pair[0] is not x for x in asked)]
        return func(*args, **kwargs)

    def _leaves_of(self, view: Tensor) -> list[Tensor]:
        storage = debug_unwrap(view).untyped_storage()
        return [x for x, copy in self._moved if debug_unwrap(copy).untyped_storage() is storage]
