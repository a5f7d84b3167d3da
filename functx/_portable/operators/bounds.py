"""Operators whose bounds may be tensors, which torch then takes for constants."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functx._core.dtypes import is_inexact
from functx._portable.rules import Function, differentiated, surrounds


def _detached(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) else x


def _displacement(ramp: Tensor, start: Any, end: Any) -> Tensor:
    """Zeros, with the derivatives of evenly spaced points."""
    first, last = (x - x.detach() if isinstance(x, Tensor) else 0 for x in (start, end))
    return (1 - ramp) * first + ramp * last


@surrounds("linspace", "logspace", when=differentiated)
def _evenly_spaced(
    func: Function, start: Any, end: Any, steps: int, *base: Any, **named: Any
) -> Any:
    values = func(_detached(start), _detached(end), steps, *base, **named)
    if not is_inexact(values.dtype):
        return values
    ramp = torch.linspace(0, 1, steps, dtype=values.real.dtype, device=values.device)
    moved = _displacement(ramp, start, end).to(values.dtype)
    if func.__name__.startswith("linspace"):
        return values + moved
    return values * (base[0] if base else 10) ** moved


def _has_a_moving_scalar(tensors: Sequence[Tensor]) -> bool:
    return len(tensors) == 2 and tensors[1].ndim == 0 and differentiated(tensors[1:])


@surrounds("clamp", "clamp_", "clip", "clip_", when=_has_a_moving_scalar)
def _clamp(func: Function, input: Tensor, *bounds: Any) -> Any:
    """If one bound is a Python number, torch reads the other as one too."""
    like = next(x for x in bounds if isinstance(x, Tensor))
    return func(input, *[like.new_full((), x) if isinstance(x, int | float) else x for x in bounds])
