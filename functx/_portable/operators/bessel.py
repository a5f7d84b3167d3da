"""Bessel functions. torch gives most no derivative, and the rest lose their higher ones at 0."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from functx._portable.rules import differentiated, differentiates
from functx._portable.slopes import has_slope, special

_TERMS = 14  # of a series inside the unit interval: enough for its 20th derivative in float64


def _series(x: Tensor, order: float, sign: int) -> Tensor:
    """`J(x)` if `sign` is -1 and `I(x)` if it is 1, over its leading term `(x / 2)ⁿ / n!`."""
    step, total = sign * x * x / 4, torch.ones_like(x)
    for k in range(_TERMS, 0, -1):
        total = 1 + total * step / (k * (k + order))
    return total


def _in_pieces(
    x: Tensor, near: Callable[[Tensor], Tensor], far: Callable[[Tensor], Tensor]
) -> Tensor:
    """`near` around zero, where the derivatives of `far` divide by `x`."""
    small = x.abs() < 1
    return torch.where(small, near(torch.where(small, x, 0)), far(torch.where(small, 1, x)))


@differentiates(
    *("i0", "special_i0", torch.special.i0),
    *("special_modified_bessel_i0", torch.special.modified_bessel_i0),
    when=differentiated,
)
def _i0(input: Tensor) -> Tensor:
    return _in_pieces(input, lambda x: _series(x, 0, 1), torch.i0)


@differentiates(
    *("special_i1", torch.special.i1),
    *("special_modified_bessel_i1", torch.special.modified_bessel_i1),
    when=differentiated,
)
def _i1(input: Tensor) -> Tensor:
    return _in_pieces(input, lambda x: _series(x, 1, 1) * x / 2, torch.special.i1)


@differentiates("special_i0e", torch.special.i0e, when=differentiated)
def _i0e(input: Tensor) -> Tensor:
    return _in_pieces(input, lambda x: _series(x, 0, 1) / x.abs().exp(), torch.special.i0e)


@differentiates("special_i1e", torch.special.i1e, when=differentiated)
def _i1e(input: Tensor) -> Tensor:
    return _in_pieces(input, lambda x: _series(x, 1, 1) * x / 2 / x.abs().exp(), torch.special.i1e)


@differentiates(
    "special_spherical_bessel_j0", torch.special.spherical_bessel_j0, when=differentiated
)
def _spherical_j0(input: Tensor) -> Tensor:
    return _in_pieces(input, lambda x: _series(x, 0.5, -1), lambda x: x.sin() / x)


_j0, _j1, _y0, _y1 = (partial(special, f"bessel_{kind}") for kind in ("j0", "j1", "y0", "y1"))
_k0, _k1 = (partial(special, f"modified_bessel_k{order}") for order in (0, 1))
_k0e, _k1e = (partial(special, f"scaled_modified_bessel_k{order}") for order in (0, 1))


def _j1_over_x(x: Tensor) -> Tensor:
    return _in_pieces(x, lambda x: _series(x, 1, -1) / 2, lambda x: _j1(x) / x)


def _no_slope_of_airy(x: Tensor) -> Tensor:
    raise NotImplementedError(
        "torch.special.airy_ai has no derivative; detach its argument to hold it constant, or "
        "write an autograd.Function around scipy.special.airy"
    )


has_slope("bessel_j0", lambda x: -_j1(x))
has_slope("bessel_j1", lambda x: _j0(x) - _j1_over_x(x))
has_slope("bessel_y0", lambda x: -_y1(x))
has_slope("bessel_y1", lambda x: _y0(x) - _y1(x) / x)
has_slope("modified_bessel_k0", lambda x: -_k1(x))
has_slope("modified_bessel_k1", lambda x: -_k0(x) - _k1(x) / x)
has_slope("scaled_modified_bessel_k0", lambda x: _k0e(x) - _k1e(x))
has_slope("scaled_modified_bessel_k1", lambda x: _k1e(x) * (1 - 1 / x) - _k0e(x))
has_slope("airy_ai", _no_slope_of_airy)
