"""Products and sums of exponentials.

torch's formulas divide by a factor, take the logarithm of a cotangent, or let an exponential
overflow. Each is patched at the first order only. Combining pairs needs no patch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functx._portable.rules import differentiated, differentiates, in_forward_mode


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    """The running `combine` along dim 0, in a logarithmic number of steps and linear work."""
    if len(x) < 2:
        return x
    odd = _scan(combine, combine(x[:-1:2], x[1::2]))
    even = torch.cat([x[:1], combine(odd[: (len(x) - 1) // 2], x[2::2])])
    return torch.cat([torch.stack([even[: len(odd)], odd], 1).flatten(0, 1), even[len(odd) :]])


def _scan_along(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    return _scan(combine, x.movedim(dim, 0)).movedim(0, dim) if x.ndim else x


@differentiates("cumprod", when=in_forward_mode)
def _cumprod(input: Tensor, dim: int) -> Tensor:
    return _scan_along(torch.mul, input, dim)


@differentiates("prod", when=in_forward_mode)
def _prod(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    x = input.flatten() if dim is None or input.ndim == 0 else input.movedim(dim, 0)
    while len(x) > 1:
        paired = len(x) // 2 * 2
        x = torch.cat([x[:paired:2] * x[1::2], x[paired:]])
    return x


@differentiates("logaddexp", when=differentiated)
def _logaddexp(input: Tensor, other: Tensor) -> Tensor:
    first = input.real > other.real
    high, low = torch.where(first, input, other), torch.where(first, other, input)
    return high + torch.where(high.isinf(), -math.inf, low - high).exp().log1p()


@differentiates("logaddexp2", when=differentiated)
def _logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    return _logaddexp(input * math.log(2), other * math.log(2)) / math.log(2)


@differentiates("logcumsumexp", when=differentiated)
def _logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return _scan_along(_logaddexp, input, dim)


def _multiplies(
    input: Tensor, dim: int, index: Tensor, src: Any = None, reduce: str = "", **_: Any
) -> bool:
    return reduce == "prod" and index.numel() > 0


@differentiates("scatter_reduce", when=differentiated, only=_multiplies)
def _scatter_product(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str = "prod",
    *,
    include_self: bool = True,
) -> Tensor:
    """Sort the factors by their target, and multiply along each run of equal targets."""
    input, index, src = (torch.atleast_1d(x) for x in (input, index, src))
    index, order = index.long().sort(dim=dim, stable=True)
    targets, x = index.movedim(dim, 0), src.gather(dim, order).movedim(dim, 0)
    reach = 1
    while reach < len(x):
        earlier = torch.where(targets[reach:] == targets[:-reach], x[:-reach], 1)
        x, reach = torch.cat([x[:reach], x[reach:] * earlier]), 2 * reach
    last = torch.cat([targets[1:] != targets[:-1], torch.ones_like(targets[:1], dtype=torch.bool)])
    zeros = torch.zeros_like(input)
    products = zeros.scatter_add(dim, index, torch.where(last, x, 0).movedim(0, dim))
    hit = zeros.scatter(dim, index, 1) != 0
    if include_self:
        return input * torch.where(hit, products, 1)
    return torch.where(hit, products, input)


@differentiates("index_reduce", when=differentiated)
def _index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    input, source = torch.atleast_1d(input), torch.atleast_1d(source)
    later = source.ndim - 1 - dim % source.ndim
    spread = index.long().reshape(-1, *[1] * later).expand_as(source)
    if reduce == "prod" and index.numel():
        return _scatter_product(input, dim, spread, source, include_self=include_self)
    return input.scatter_reduce(dim, spread, source, reduce, include_self=include_self)
