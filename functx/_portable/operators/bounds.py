"""Operators whose bounds may be tensors, which torch then takes for constants."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functx._core.dtypes import is_inexact
from functx._portable.rules import Function, differentiated, surrounds


def _evenly_spaced(func: Function, *args: Any, **named: Any) -> tuple[Tensor, Tensor | int]:
    """The values, and zeros with the derivatives of points that run from `args[0]` to `args[1]`."""
    values = func(*[x.detach() if isinstance(x, Tensor) else x for x in args], **named)
    if not is_inexact(values.dtype):
        return values, 0
    ramp = torch.linspace(0, 1, len(values), dtype=values.real.dtype, device=values.device)
    start, end = (x - x.detach() if isinstance(x, Tensor) else 0 for x in args[:2])
    return values, ((1 - ramp) * start + ramp * end).to(values.dtype)


@surrounds("linspace", when=differentiated)
def _linspace(func: Function, start: Any, end: Any, steps: int, **named: Any) -> Tensor:
    values, moved = _evenly_spaced(func, start, end, steps, **named)
    return values + moved


@surrounds("logspace", when=differentiated)
def _logspace(
    func: Function, start: Any, end: Any, steps: int, base: Any = 10, **named: Any
) -> Any:
    values, moved = _evenly_spaced(func, start, end, steps, base, **named)
    return values * base**moved if is_inexact(values.dtype) else values


def _has_a_moving_scalar(tensors: Sequence[Tensor]) -> bool:
    return len(tensors) == 2 and tensors[1].ndim == 0 and differentiated(tensors[1:])


@surrounds("clamp", "clamp_", "clip", "clip_", when=_has_a_moving_scalar)
def _clamp(func: Function, input: Tensor, *bounds: Any) -> Any:
    """If one bound is a Python number, torch reads the other as one too."""
    like = next(x for x in bounds if isinstance(x, Tensor))
    return func(input, *[like.new_full((), x) if isinstance(x, int | float) else x for x in bounds])
