"""The elementwise operators that have a pole, a branch point or an overflow."""

from typing import Any

import torch
from torch import Tensor

from functx._core.dtypes import is_inexact
from functx._portable.special.steps import Call, names
from functx._torch.spellings import spellings
from functx._torch.watched import extremes

# The position of the operand that must keep away from zero.
_POLE_AT = dict.fromkeys(names("entr float_power log log10 log2 pow rdiv reciprocal rsqrt sqrt"), 0)
_POLE_AT |= {"div": 1, "xlogy": 1, "addcdiv": 2}
_QUOTIENTS = names("addcdiv div rdiv reciprocal")
_STEEP = names("acos acosh asin atan2 hypot")  # Their values show nothing of an infinite slope.
_LARGE = names("""
    atanh bessel_y0 bessel_y1 cosh digamma erfcx erfinv exp exp2 expm1 fmod gammaln i0 i1 lgamma
    log1p logit modified_bessel_k0 modified_bessel_k1 ndtri polygamma psi remainder rpow sinh tan
    xlog1py
""")
SINGULAR = frozenset(_POLE_AT) | _STEEP | _LARGE
_OTHER_NAMES = names("arccos arccosh arcsin arctan2 arctanh divide true_divide")


def singular_functions() -> list[Any]:
    """Every spelling of them."""
    plain = sorted(SINGULAR | _OTHER_NAMES)
    found = [func for name in plain for func in (*spellings(name), *spellings(f"{name}_"))]
    found += [getattr(torch.special, name) for name in plain if hasattr(torch.special, name)]
    operators = ("truediv", "rtruediv", "itruediv", "pow", "rpow", "ipow")
    return [*found, *(getattr(Tensor, f"__{name}__") for name in operators)]


def is_singular(call: Call) -> bool:
    """Whether the call has a singular point. Natural powers and divisions by a number have none."""
    other = call.slots.get(1)
    if call.name in ("div", "pow", "float_power") and isinstance(other, int | float):
        return other == 0 if call.name == "div" else other < 0 or other % 1 != 0
    return call.name in SINGULAR


def may_be_at_pole(call: Call) -> bool:
    """Whether an operand of a singular call may be outside its domain, or near a pole."""
    if call.name not in _POLE_AT:
        return call.name in _STEEP
    x = call.slots.get(_POLE_AT[call.name])
    if not isinstance(x, Tensor) or x.dtype == torch.bool:
        return x is None or isinstance(x, Tensor) or x == 0  # None, if it came by name
    found = extremes(x, absolute=call.name in _QUOTIENTS)
    return found is None or not found[0] * _bound(x) > 1


def can_overflow(call: Call) -> bool:
    """Whether only the result shows if a singular call is at a special point."""
    return call.name in _LARGE or call.name in ("pow", "float_power")


def may_overflow(result: Tensor) -> bool:
    """Whether `result` may hold a NaN, or an entry so large that a derivative overflows."""
    found = extremes(result)
    return found is None or not -_bound(result) < found[0] <= found[1] < _bound(result)


def _bound(x: Tensor) -> float:
    """A derivative of order `n` is about the `n`-th power of such a number."""
    return torch.finfo(x.dtype).max ** 0.125 if is_inexact(x.dtype) else 2.0
