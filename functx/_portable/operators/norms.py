"""Norms and standard deviations. torch's forward formulas overwrite what a reverse pass needs."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._portable.rules import always, differentiates, in_forward_mode, looks_inside, replaces
from functx._torch.running import in_forward_ad

Dims: TypeAlias = int | Sequence[int] | None

looks_inside(torch.norm, F.normalize, when=in_forward_mode)


def norm(x: Tensor, p: float, dim: Dims, keepdim: bool = False) -> Tensor:
    """The `p`-norm. Where it is zero, so are its derivatives, as torch has it."""
    dims = _listed(dim, x)
    if math.isinf(p):
        return (torch.amax if p > 0 else torch.amin)(x.abs(), dims, keepdim)
    if p in (0, 1):
        return (x.abs() if p else x.abs().sign()).sum(dims, keepdim)
    size = (torch.amax if p > 0 else torch.amin)(x.detach().abs(), dims, keepdim=True)
    scale = torch.where((size > 0) & size.isfinite(), size, 1)  # keeps the powers in range
    total = _power(x / scale, p).sum(dims, keepdim=True)
    result = torch.where(size == 0, 0, torch.where(size == 0, 1, total) ** (1 / p) * scale)
    return result if keepdim or x.ndim == 0 else result.squeeze(dims)


def _power(x: Tensor, p: float) -> Tensor:
    """`abs(x) ** p`. An even power is smooth at zero, and any other is taken as flat there."""
    if p > 0 and p % 2 == 0:
        squares = (x * x.conj()).real
        return squares if p == 2 else squares ** int(p // 2)
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x).abs() ** p)


def _listed(dim: Dims, x: Tensor) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.ndim))


def _sums_powers(input: Tensor, ord: Any = None, dim: Dims = None, *_: Any, **__: Any) -> bool:
    return ord in (None, "fro") or (ord != "nuc" and len(_listed(dim, input)) < 2)


@differentiates("norm", "linalg_vector_norm", when=in_forward_mode)
@differentiates("linalg_norm", when=in_forward_mode, only=_sums_powers)
def _norm(input: Tensor, ord: Any = None, dim: Dims = None, *_: Any, **named: Any) -> Tensor:
    p = named.get("p", ord)
    return norm(input, 2 if p in (None, "fro") else p, dim)


@differentiates("frobenius_norm", when=in_forward_mode)
def _frobenius_norm(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return norm(input, 2, dim)


def _is_frobenius(input: Tensor, ord: Any = "fro", *_: Any, **__: Any) -> bool:
    return bool(ord == "fro")


@differentiates("linalg_matrix_norm", when=in_forward_mode, only=_is_frobenius)
def _matrix_norm(input: Tensor, ord: Any = None, dim: Dims = (-2, -1), *_: Any, **__: Any) -> Any:
    return norm(input, 2, dim)


def _norms_of_slices(x: Tensor, p: float, dim: int) -> Tensor:
    others = [at for at in range(x.ndim) if at != dim % x.ndim]
    return norm(x, p, others, keepdim=True) if others else x.abs()


@differentiates("renorm", when=in_forward_mode)
def _renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    norms = _norms_of_slices(input, p, dim)
    return input * torch.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


@replaces("_weight_norm", when=always)
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    if not in_forward_ad():
        return v * (g / torch.norm_except_dim(v, 2, dim))
    return v * (g / (norm(v, 2, None) if dim == -1 else _norms_of_slices(v, 2, dim)))


@differentiates("std_mean", when=in_forward_mode)
def _std_mean(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    if isinstance(dim, bool):  # the overload `std(input, unbiased)`
        dim, unbiased = None, dim
    mean = input.mean(_listed(dim, input), keepdim=True)
    freedom = input.numel() // mean.numel() - (unbiased if correction is None else correction)
    return norm(input - mean, 2, dim) / max(freedom, 0) ** 0.5, mean


@differentiates("std", when=in_forward_mode)
def _std(*args: Any, **kwargs: Any) -> Tensor:
    return _std_mean(*args, **kwargs)[0]
