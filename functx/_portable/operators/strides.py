"""Operators that read memory anew: with other strides, or as another dtype.

`vmap` may lay the examples of a result between its elements, as it does for `W @ x`. Strides that
were written for one example then reach other elements.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functx._portable.followers import Follower, follows
from functx._portable.operators.reading import batched
from functx._portable.rules import always, differentiated, differentiates, replaces
from functx._torch.calls import CallHandler
from functx._torch.questions import can_read_values, may_be_differentiated
from functx._torch.spellings import spellings
from functx._torch.wrappers import is_batched, storage_id, whole_batch

_NAMES = ("as_strided", "as_strided_copy")
_SPELLINGS = {func for name in _NAMES for func in spellings(name)}


def _interleavings(x: Tensor) -> list[tuple[int, int]]:
    """For each `vmap` that interleaves `x`: an example owns the first `step` of each `period`."""
    if not (can_read_values(x) and is_batched(x)):
        return []
    whole = whole_batch(x)
    steps = [s if n > 1 else 0 for n, s in zip(whole.shape, whole.stride(), strict=True)]
    batch_dims = whole.ndim - x.ndim
    periods = [
        (step, math.gcd(*(s for s in steps[batch_dims:] if s > step)))
        for step in filter(None, steps[:batch_dims])
    ]
    return [(step, period) for step, period in periods if period]


def _goes_astray(
    input: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: Any = None,
    *,
    informed: bool = False,
) -> bool:
    """Only strides that are `informed` by those of `input` mean to skip whole periods."""
    return any(
        sum((n - 1) * (s % period if informed else s) for n, s in zip(size, stride, strict=True))
        >= step
        for step, period in _interleavings(input)
    )


@replaces(*_NAMES, when=always, only=_goes_astray)
def _as_strided(*_: Any, **__: Any) -> Tensor:
    raise ValueError(
        "vmap has interleaved the examples of this tensor, so as_strided would mix them; "
        "call .contiguous() on it first, or take the strides from its .stride()"
    )


@follows(Tensor.stride)
class _AskedStrides(Follower):
    """Lets `as_strided` through where `f` has asked for the interleaved strides."""

    def __init__(self) -> None:
        self.storages: set[int | None] = set()

    @staticmethod
    def starts_at(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return bool(_interleavings(args[0]))

    def run(
        self, proceed: CallHandler, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if func is Tensor.stride:
            self.storages.add(storage_id(args[0]))
        asked = func in _SPELLINGS and args and storage_id(args[0]) in self.storages
        if asked and not _goes_astray(*args, **kwargs, informed=True):
            return func(*args, **kwargs)
        return proceed(func, args, kwargs)


@differentiates("as_strided_scatter", when=differentiated)
def _as_strided_scatter(input: Tensor, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch's first derivative is wrong. Two runs on positions show which element lands where."""
    positions = torch.arange(src.numel(), device=src.device).to(input.dtype).view(src.shape)
    high, low = (
        torch.as_strided_scatter(input.detach(), x, *args, **kwargs).real
        for x in (positions, -1 - positions)
    )
    sources = torch.where(high > low, high, 0).long()
    return torch.where(high > low, src.flatten()[sources], input) if src.numel() else input


@replaces("as_strided_scatter", when=batched)
def _refusal(*_: Any, **__: Any) -> Tensor:
    raise NotImplementedError(
        "vmap cannot run as_strided_scatter; use slice_scatter, diagonal_scatter or index_put"
    )


def _has_real_meaning(input: Tensor, *args: Any, dtype: Any = None, **_: Any) -> bool:
    """Whether `view` reads differentiated floats as themselves, or as parts of complex numbers."""
    dtype = args[0] if args else dtype
    if not (isinstance(dtype, torch.dtype) and may_be_differentiated(input)):
        return False
    return dtype.to_real() == input.dtype.to_real()


@follows(Tensor.view)
class _ViewsAsDtypes(Follower):
    """torch takes these for constants. A rule would slow every other `view` down."""

    @staticmethod
    def starts_at(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return _has_real_meaning(*args, **kwargs)

    def run(
        self, proceed: CallHandler, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if func is not Tensor.view or not _has_real_meaning(*args, **kwargs):
            return proceed(func, args, kwargs)
        x, dtype = *args, *kwargs.values()
        if dtype == x.dtype:
            return x.view_as(x)
        if x.is_complex():
            return torch.view_as_real(x).flatten(-2)
        return torch.view_as_complex(torch.unflatten(x, -1, (-1, 2)))
