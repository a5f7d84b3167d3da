"""Judging what the user's solvers return: a root, entry by entry, and the solution of a system.

A Newton step estimates the error of each unknown, which must be small beside that unknown. One
that is near zero has no size of its own, and needs an excuse that does not presume its units.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from functx._core.guards import checked
from functx._torch.questions import anywhere
from functx._torch.running import is_traced

DEFAULT_ATOL = 1e-6
_SPREAD = 100  # how much the errors of one solver may differ between unknowns


class Tolerance(NamedTuple):
    """The user's `rtol` and `atol`, and the relative rounding of the root."""

    rtol: float
    atol: float
    eps: float

    @property
    def share(self) -> float:
        """A relative change that is small, but well above rounding."""
        return max(2**-10, 16 * self.eps)

    def nudge(self, x: Tensor) -> Tensor:
        """A change of `x` that is small in any units."""
        return torch.where(x == 0, self.eps**1.5, -self.share * x)


def check_root(
    b: Tensor,
    newton: Callable[[Tensor], Tensor],
    x: Tensor,
    r: Tensor,
    nudged: Tensor,
    tol: Tolerance,
) -> Tensor:
    """Return `b`, or raise unless `x` is a root.

    `r` and `nudged` are the residuals at `x` and at `x + tol.nudge(x)`, and `newton(r)` is `J⁻¹ r`.
    """
    step = newton(r)
    error, size = step.abs(), x.abs()
    accurate = error <= tol.rtol * size
    if not (is_traced() or anywhere(~accurate)):
        return b
    norm = vector_norm(step)
    message = (
        "solver returned no root: a Newton step from its result has norm {value:.3g}, over atol + "
        "rtol * norm(x); let it run longer, or loosen rtol and atol"
    )
    b = checked(b, ~(norm <= tol.atol + tol.rtol * vector_norm(x)), norm, message)

    # Where a field crosses zero or dies away, it is only as accurate as it is elsewhere. An unknown
    # that is far larger than the others must not pass its error on, though.
    elsewhere = _SPREAD * torch.where(accurate, error, 0).amax() + 4 * tol.eps * size.amax()
    typical = size.sort().values[(len(x) - 1) // 2].clamp(min=1)
    is_near = accurate & (tol.rtol * size <= 10 * torch.where(accurate, 0, error).amax())
    nearby = _SPREAD * torch.where(is_near, error, 0).amax()
    slack = torch.minimum(elsewhere, 10 * tol.rtol * typical).maximum(nearby)
    bad = error > tol.rtol * size + slack + (0 if tol.atol == DEFAULT_ATOL else tol.atol)
    if not (is_traced() or anywhere(bad)):
        return b
    # The default `atol` presumes units near 1. It serves only if the root is zero, or if the
    # residual adds numbers so much larger than the unknown that it does not feel a nudge.
    is_zero = (x - step).abs() <= 8 * tol.share * torch.where(bad, error, 0).amax()
    is_lost = (newton(nudged - r) / tol.nudge(x) - 1).abs() > 1 / 4
    bad = bad & ~((is_zero | is_lost) & (error <= tol.atol))
    message = (
        "solver returned no root: a Newton step from its result changes entry {value} of the "
        "ravelled x by more than rtol of its size; let it run longer, or pass as atol the error "
        "that is harmless in your units"
    )
    return checked(b, bad, torch.arange(len(x), device=x.device), message)


def check_solution(v: Tensor, matvec: Callable[[Tensor], Tensor], b: Tensor, rtol: float) -> Tensor:
    """Return `v`, or raise unless `matvec(v)` is `b`, to `rtol` or to the rounding of `matvec`."""
    product, size = matvec(v), vector_norm(b)
    miss = vector_norm(product - b) / size
    bad = ~(miss <= rtol) & size.isfinite() & (size > 0)
    if not (is_traced() or anywhere(bad)):
        return v
    rounding = vector_norm(matvec(0.7 * v) / 0.7 - product) / size
    message = (
        "solve has not converged: matvec(v) misses b by {value:.3g} of its norm, over rtol; let it "
        "run longer, give it a preconditioner or a method that suits the Jacobian, or loosen rtol"
    )
    return checked(v, bad & ~(miss <= (32 * rounding).clamp(max=0.5)), miss, message)
