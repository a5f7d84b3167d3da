"""The orthogonal polynomials of `torch.special`, which torch takes for constants."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from functx._portable.slopes import has_slope
from functx._torch.questions import anywhere, can_read_values

# From `k`, the `a`, `b` and `c` of `p[k + 1] = (a x + b) p[k] - c p[k - 1]`
_Recurrence: TypeAlias = Callable[[int], tuple[float, float, float]]

_RECURRENCES: dict[str, _Recurrence] = {
    "chebyshev_polynomial_t": lambda k: (2 if k else 1, 0, 1),
    "chebyshev_polynomial_u": lambda k: (2, 0, 1),
    "chebyshev_polynomial_v": lambda k: (2, 0 if k else -1, 1),
    "chebyshev_polynomial_w": lambda k: (2, 0 if k else 1, 1),
    "hermite_polynomial_h": lambda k: (2, 0, 2 * k),
    "hermite_polynomial_he": lambda k: (1, 0, k),
    "laguerre_polynomial_l": lambda k: (-1 / (k + 1), (2 * k + 1) / (k + 1), k / (k + 1)),
    "legendre_polynomial_p": lambda k: ((2 * k + 1) / (k + 1), 0, k / (k + 1)),
}


def _slope(recurrence: _Recurrence, x: Tensor, n: Tensor | float) -> Tensor:
    """The recurrence and its derivative. As in torch, a degree is rounded towards zero."""
    if isinstance(n, Tensor):
        if not can_read_values(n):
            raise NotImplementedError(
                "the derivative of an orthogonal polynomial cannot be traced or compiled with a "
                "tensor of degrees; pass each degree as a Python int, and stack the results"
            )
        x, n = torch.broadcast_tensors(x, n)
    k, zero = 0, torch.zeros_like(x)
    before, p, slope_before, slope = zero, zero + 1, zero, zero
    while anywhere(n >= k + 1) if isinstance(n, Tensor) else n >= k + 1:
        a, b, c = recurrence(k)
        factor = a * x + b
        new = p, factor * p - c * before, slope, factor * slope + a * p - c * slope_before
        if isinstance(n, Tensor):  # An entry stops at its degree, or it might overflow.
            old = before, p, slope_before, slope
            new = tuple(torch.where(n >= k + 1, *pair) for pair in zip(new, old, strict=True))  # type: ignore[assignment]
        k, (before, p, slope_before, slope) = k + 1, new
    return slope


def _shifted_slope(recurrence: _Recurrence, x: Tensor, n: Tensor | float) -> Tensor:
    return 2 * _slope(recurrence, 2 * x - 1, n)


for _name, _recurrence in _RECURRENCES.items():
    has_slope(_name, partial(_slope, _recurrence))
    if _name.startswith("chebyshev"):
        has_slope(f"shifted_{_name}", partial(_shifted_slope, _recurrence))
