"""Operators whose results are whole numbers in a floating dtype, and so have no derivative."""

from typing import Any

import torch
from torch import Tensor

from functx._core.guards import checked
from functx._portable.operators.reading import batched
from functx._portable.rules import Function, differentiated, replaces, surrounds, widened


@surrounds("logical_not_", "logical_and_", "logical_or_", "logical_xor_", when=differentiated)
def _logical_in_place(func: Function, input: Tensor, *other: Tensor) -> Tensor:
    """The overwritten tensor would keep its derivatives."""
    return input.copy_(func(input.detach().clone(), *other))


@surrounds("randint_like", when=differentiated)
def _draw_like(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """It has no forward formula, though it reads no values."""
    return func(input.detach(), *args, **kwargs)


@replaces(
    "bernoulli", when=batched, only=lambda input, *p, **_: not p and input.is_floating_point()
)
def _bernoulli(input: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
    """`vmap` has no rule by which examples with their own probabilities share their draws."""
    p = widened(input)
    p = checked(p, ~((p >= 0) & (p <= 1)), p, "a probability must lie in [0, 1], got {value}")
    draws = torch.rand(p.shape, dtype=p.dtype, device=p.device, generator=generator)
    return (draws < p).to(input.dtype)
