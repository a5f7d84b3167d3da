"""Powers and `sinc`, which are smooth at points where torch's formulas divide by zero."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functx._portable.rules import differentiated, differentiates
from functx._torch.questions import may_be_differentiated
from functx._torch.running import in_forward_ad
from functx._torch.watched import may_be_set

_BITS = 4  # of an exponent. At zero, a higher power is flat up to the 15th derivative.
_TERMS = 13  # of the series of `sinc`, which is then exact in float64 to the sixth derivative


def _has_two(tensors: Sequence[Tensor]) -> bool:
    return len(tensors) == 2 and differentiated(tensors)


def _special_entries(x: Tensor, n: Tensor) -> tuple[Tensor, Tensor]:
    """Where a derivative of torch's reaches the exponent 0, and where it takes the log of 0."""
    is_small, is_zero = (n >= 0) & (n < 2**_BITS) & (n % 1 == 0), x == 0
    if not may_be_differentiated(n):
        return is_small & is_zero, is_zero & (n >= 2**_BITS)
    return is_small if x.is_complex() else is_small & (x >= 0), is_zero & (n > 0)


def _may_be_special(input: Any, exponent: Any = None) -> bool:
    if not isinstance(exponent, Tensor) or exponent.is_complex() or exponent.dtype == torch.bool:
        return False
    special = torch.logical_or(*_special_entries(input, exponent))
    return may_be_set(special | (input < 0) if _takes_a_needless_log(input, exponent) else special)


def _takes_a_needless_log(x: Tensor, n: Tensor) -> bool:
    """Forward mode multiplies a constant's zero tangent by `log(x)`, which reverse mode meets"""
    return in_forward_ad() and not (x.is_complex() or may_be_differentiated(n))


@differentiates("pow", "float_power", Tensor.__pow__, when=_has_two, only=_may_be_special)
def _pow(input: Tensor, exponent: Tensor) -> Tensor:
    """A small natural power is a product of repeated squares, and no exponent moves a zero."""
    (small, flat), n = _special_entries(input, exponent), exponent.detach()
    x = input.to(torch.promote_types(input.dtype, exponent.dtype))
    square = torch.where(small, x, 1)
    product = ((exponent - n) * torch.where(square == 0, 1, square).log()).exp()
    for bit in range(_BITS):
        product = product * torch.where(n % 2 ** (bit + 1) >= 2**bit, square, 1)
        square = torch.where(n >= 2 ** (bit + 1), square, 1).square()
    root = flat & ~small & (n < 2**_BITS)
    base = torch.where(small | flat, 1, x)
    others = torch.where(root, x, 1) ** n
    if _takes_a_needless_log(x, exponent):
        sign = base.detach().sign()
        base, others = base * sign, others * sign**n
    others = others * base**exponent
    return torch.where(small, product, torch.where(flat & ~root, 0, others))


@differentiates(Tensor.__rpow__, when=_has_two, only=lambda n, x: _may_be_special(x, n))
def _reflected_pow(exponent: Tensor, input: Tensor) -> Tensor:
    return _pow(input, exponent)


@differentiates("sinc", torch.special.sinc, when=differentiated)
def _sinc(input: Tensor) -> Tensor:
    """Near zero the terms of the quotient's derivatives cancel, so a series takes over."""
    z = input.reshape(-1) * math.pi  # A scalar's tangent would become float64.
    near = z.detach().abs() < 1
    square, far = torch.where(near, z, 0).square(), torch.where(near, 1, z)
    series = torch.ones_like(z)
    for k in range(_TERMS, 0, -1):
        series = 1 - series * square / (2 * k * (2 * k + 1))
    return torch.where(near, series, far.sin() / far)
