"""Norms and standard deviations. torch's forward formulas overwrite what a reverse pass needs."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._portable.rules import (
    RULES,
    Rule,
    always,
    differentiated,
    differentiates,
    in_forward_mode,
    looks_inside,
    replaces,
)
from functx._torch.running import in_forward_ad
from functx._torch.spellings import spellings

Dims: TypeAlias = int | Sequence[int] | None


def moves(tensors: Sequence[Tensor]) -> bool:
    """Whether a forward pass is running, or any of `tensors` is differentiated."""
    return in_forward_ad() or differentiated(tensors)


looks_inside(torch.norm, F.normalize, when=moves)


class Vectors(NamedTuple):
    """What an operator takes the `p`-norms of."""

    x: Tensor
    p: float
    dim: Dims


# Each spelling of a norm or distance: its rule, and how to get its vectors from its arguments.
MEASURES: dict[Any, tuple[Rule, Callable[..., Vectors]]] = {}

_F = TypeVar("_F", bound=Callable[..., Vectors])


def note_measure(operators: Sequence[str], vectors: Callable[..., Vectors]) -> None:
    """Enter `operators`, which have their rule, in the table."""
    MEASURES.update({f: (RULES[f], vectors) for name in operators for f in spellings(name)})


def measures(*operators: str, only: Any = None) -> Callable[[_F], _F]:
    """Give `operators` the derivatives of the norms of the decorated function's result."""

    def register(vectors: _F) -> _F:
        @differentiates(*operators, when=in_forward_mode, only=only)
        @wraps(vectors)
        def rule(*args: Any, **kwargs: Any) -> Tensor:
            return norm(*vectors(*args, **kwargs))

        note_measure(operators, vectors)
        return vectors

    return register


def norm(x: Tensor, p: float, dim: Dims, keepdim: bool = False) -> Tensor:
    """The `p`-norm. Where it is zero, so are its derivatives, as torch has it."""
    dims = listed(dim, x)
    if math.isinf(p):
        return (torch.amax if p > 0 else torch.amin)(x.abs(), dims, keepdim)
    if p in (0, 1):
        return (x.abs() if p else x.abs().sign()).sum(dims, keepdim)
    size = (torch.amax if p > 0 else torch.amin)(x.detach().abs(), dims, keepdim=True)
    scale = torch.where((size > 0) & size.isfinite(), size, 1)  # keeps the powers in range
    total = power(x / scale, p).sum(dims, keepdim=True)
    result = torch.where(size == 0, 0, torch.where(size == 0, 1, total) ** (1 / p) * scale)
    return result if keepdim or x.ndim == 0 else result.squeeze(dims)


def power(x: Tensor, p: float) -> Tensor:
    """`abs(x) ** p`. An even power is smooth at zero, and any other is taken as flat there."""
    if p > 0 and p % 2 == 0:
        squares = (x * x.conj()).real
        return squares if p == 2 else squares ** int(p // 2)
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x).abs() ** p)


def listed(dim: Dims, x: Tensor) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.ndim))


def _sums_powers(input: Tensor, ord: Any = None, dim: Dims = None, *_: Any, **__: Any) -> bool:
    return ord in (None, "fro") or (ord != "nuc" and len(listed(dim, input)) < 2)


@measures("norm", "linalg_vector_norm")
@measures("linalg_norm", only=_sums_powers)
def _norm(input: Tensor, ord: Any = None, dim: Dims = None, *_: Any, **named: Any) -> Vectors:
    p = named.get("p", ord)
    return Vectors(input, 2 if p in (None, "fro") else p, dim)


@measures("frobenius_norm")
def _frobenius_norm(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Vectors:
    return Vectors(input, 2, dim)


def _is_frobenius(input: Tensor, ord: Any = "fro", *_: Any, **__: Any) -> bool:
    return bool(ord == "fro")


@measures("linalg_matrix_norm", only=_is_frobenius)
def _matrix_norm(input: Tensor, ord: Any = None, dim: Dims = (-2, -1), *_: Any, **__: Any) -> Any:
    return Vectors(input, 2, dim)


def _norms_of_slices(x: Tensor, p: float, dim: int) -> Tensor:
    others = [at for at in range(x.ndim) if at != dim % x.ndim]
    return norm(x, p, others, keepdim=True) if others else x.abs()


@differentiates("renorm", when=moves)
def _renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    norms = _norms_of_slices(input, p, dim)
    return input * torch.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


@replaces("_weight_norm", when=always)
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    if not in_forward_ad():
        return v * (g / torch.norm_except_dim(v, 2, dim))
    return v * (g / (norm(v, 2, None) if dim == -1 else _norms_of_slices(v, 2, dim)))


@measures("std")
def _std(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Vectors:
    if isinstance(dim, bool):  # the overload `std(input, unbiased)`
        dim, unbiased = None, dim
    mean = input.mean(listed(dim, input), keepdim=True)
    freedom = input.numel() // mean.numel() - (unbiased if correction is None else correction)
    return Vectors((input - mean) / max(freedom, 0) ** 0.5, 2, dim)


@differentiates("std_mean", when=in_forward_mode)
def _std_mean(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    deviations = _std(input, *args, **kwargs)
    return norm(*deviations), input.mean(listed(deviations.dim, input))
