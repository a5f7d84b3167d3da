"""Covariances, whose kernel reads values that a trace or `vmap` hides, and Poisson's likelihood."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.dtypes import is_inexact
from functx._core.guards import checked
from functx._portable.operators.reading import batched
from functx._portable.rules import (
    Function,
    differentiated,
    differentiates,
    replaces,
    surrounds,
    with_derivatives,
)
from functx._torch.questions import can_read_values


def _hides_values(tensors: Sequence[Tensor]) -> bool:
    return is_inexact(tensors[0].dtype) and (not can_read_values() or batched(tensors[1:]))


def _is_well_formed(input: Tensor, fweights: Any = None, aweights: Any = None, **_: Any) -> bool:
    counts = fweights is None or not is_inexact(fweights.dtype)
    reals = aweights is None or aweights.is_floating_point()
    fit = all(w is None or w.shape == input.shape[-1:] for w in (fweights, aweights))
    return input.ndim in (1, 2) and counts and reals and fit


@replaces("cov", when=_hides_values, only=_is_well_formed)
def _cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    x = torch.atleast_2d(input)
    weights = x.real.new_ones(x.shape[1])
    for w in (fweights, aweights):
        if w is not None:
            weights = weights * checked(w, w < 0, w, "weights must not be negative, got {value}")
    total = weights.sum()
    total = checked(total, total == 0, total, "the weights of cov must not sum to zero")
    centered = x - (x * weights).sum(1, keepdim=True) / total
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    return ((centered * weights) @ centered.mH / (total - lost).clamp(min=0)).squeeze()


@replaces("corrcoef", when=_hides_values, only=_is_well_formed)
@differentiates("corrcoef", when=differentiated, only=_is_well_formed)
def _corrcoef(input: Tensor) -> Tensor:
    """The clamp only undoes rounding. torch's also takes the curvature of a perfect correlation."""
    covariance = _cov(input)
    deviations = torch.atleast_2d(covariance).diagonal().real.sqrt()
    r = (covariance / deviations[:, None] / deviations).squeeze()
    return torch.complex(_clamped(r.real), _clamped(r.imag)) if r.is_complex() else _clamped(r)


def _clamped(r: Tensor) -> Tensor:
    return with_derivatives(r.detach().clamp(-1, 1), r)


@surrounds(
    F.poisson_nll_loss,
    when=lambda tensors: differentiated(tensors[1:]),
    only=lambda *_, full=False, **__: full,
)
def _poisson_nll_loss(loss: Function, input: Tensor, target: Tensor, **named: Any) -> Any:
    """torch masks Stirling's term out where the target is at most 1, but keeps its NaN slope."""
    partly, ones, large = {**named, "full": False}, torch.ones_like(input), target.clamp(min=1)
    stirling = loss(ones, large, **named) - loss(ones, large, **partly)
    return loss(input, target, **partly) + stirling
