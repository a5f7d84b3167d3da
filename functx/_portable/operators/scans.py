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


@differentiates("linalg_vander", when=in_forward_mode)
def _vander(x: Tensor, *, N: int | None = None) -> Tensor:
    powers = x[..., None].expand(*x.shape, (N or x.shape[-1]) - 1)
    return torch.cat([torch.ones_like(x[..., None]), _cumprod(powers, -1)], -1)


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


def _hit(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return torch.zeros_like(input).scatter(dim, index, 1) != 0


def _scatter_product(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    include_self: bool,
) -> Tensor:
    """Sort the factors by their target, and multiply along each run of equal targets."""
    index, order = index.sort(dim=dim, stable=True)
    targets, x = index.movedim(dim, 0), src.gather(dim, order).movedim(dim, 0)
    reach = 1
    while reach < len(x):
        earlier = torch.where(targets[reach:] == targets[:-reach], x[:-reach], 1)
        x, reach = torch.cat([x[:reach], x[reach:] * earlier]), 2 * reach
    last = torch.cat([targets[1:] != targets[:-1], torch.ones_like(targets[:1], dtype=torch.bool)])
    products = torch.zeros_like(input).scatter_add(
        dim, index, torch.where(last, x, 0).movedim(0, dim)
    )
    hit = _hit(input, dim, index)
    if include_self:
        return input * torch.where(hit, products, 1)
    return torch.where(hit, products, input)


def _is_at_fault(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> bool:
    return reduce == "prod" or (reduce in ("amax", "amin") and not include_self)


@differentiates("scatter_reduce", when=differentiated, only=_is_at_fault)
def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    input, index, src = (torch.atleast_1d(x) for x in (input, index.long(), src))
    if reduce == "prod" and index.numel():
        return _scatter_product(input, dim, index, src, include_self)
    if not include_self:  # An extreme would share its derivative with an equal value it replaces.
        input = torch.where(_hit(input, dim, index), math.nan, input)
    return input.scatter_reduce(dim, index, src, reduce, include_self=include_self)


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
    return _scatter_reduce(input, dim, spread, source, reduce, include_self=include_self)


@differentiates("segment_reduce", torch.segment_reduce, when=differentiated)
def _segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Any = None,
    axis: int = 0,
    initial: float | None = None,
    **_: Any,
) -> Tensor:
    """torch's has neither a forward derivative nor a second one."""
    edges = offsets if lengths is None else torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    axis, count = edges.ndim - 1, edges.shape[-1] - 1
    positions = torch.arange(data.shape[axis], device=data.device).repeat(*data.shape[:axis], 1)
    ids = torch.searchsorted(edges.contiguous(), positions, right=True)
    ids = ids.view(*ids.shape, *[1] * (data.ndim - ids.ndim)).expand_as(data)
    # The first and the last of these take what lies outside every segment.
    start = data.new_full((*data.shape[:axis], count + 2, *data.shape[axis + 1 :]), initial or 0)
    included = initial is not None and reduce != "mean"
    reduce = f"a{reduce}" if reduce in ("max", "min") else reduce
    results = _scatter_reduce(start, axis, ids, data, reduce, include_self=included)
    return results.narrow(axis, 1, count)
