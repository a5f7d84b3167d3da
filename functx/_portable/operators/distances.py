"""Distances and similarities.

The backward kernel of `cdist` mixes up a batch of cotangents. Neither it nor that of `pdist` has a
derivative. The others are made of torch's norms.
"""

import math

import torch
from torch import Tensor

from functx._portable.operators.norms import Vectors, measures, norm, note_measure
from functx._portable.rules import (
    differentiated,
    differentiates,
    in_forward_mode,
    replaces,
    widened,
)
from functx._torch.watched import may_be_set

_MOST_ROWS_SUBTRACTED = 25  # Above that, torch too takes Euclidean distances from a product.


@differentiates(torch.cdist, "cdist", "_cdist_forward", when=differentiated)
def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | str | None = None) -> Tensor:
    many = max(x1.shape[-2], x2.shape[-2]) > _MOST_ROWS_SUBTRACTED
    never = compute_mode in (2, "donot_use_mm_for_euclid_dist")
    if p == 2 and (compute_mode in (1, "use_mm_for_euclid_dist") or (many and not never)):
        return _euclidean_by_product(x1, x2)
    return _lengths(x1.unsqueeze(-2) - x2.unsqueeze(-3), p)


def _lengths(x: Tensor, p: float) -> Tensor:
    """Where several entries are the largest, these kernels give each the whole derivative."""
    if p != math.inf:
        return norm(x, p, -1)
    sizes, largest = x.abs(), x.detach().abs().amax(-1)
    is_largest = (sizes == largest[..., None]) & sizes.isfinite()
    return largest + torch.where(is_largest, sizes - sizes.detach(), 0).sum(-1)


def squared_distances(x1: Tensor, x2: Tensor) -> Tensor:
    """By the same one product as torch's, so that both round to zero at the same pairs."""
    a, b = (x.square().sum(-1, keepdim=True) for x in (x1, x2))
    left = torch.cat([-2 * x1, a, torch.ones_like(a)], -1)
    return left @ torch.cat([x2, torch.ones_like(b), b], -1).mT


@differentiates("_euclidean_dist", when=differentiated)
def _euclidean_by_product(x1: Tensor, x2: Tensor) -> Tensor:
    squares = squared_distances(x1, x2)
    return torch.where(squares <= 0, 0, torch.where(squares <= 0, 1, squares).sqrt())


def _is_matrix(input: Tensor, p: float = 2.0) -> bool:
    return input.ndim == 2 and input.shape[1] > 0 and p >= 0


def _pairs(input: Tensor, p: float = 2.0) -> Vectors:
    rows, columns = torch.triu_indices(len(input), len(input), 1, device=input.device)
    points = widened(input)
    return Vectors(points[rows] - points[columns], p, -1)


@replaces("pdist", "_pdist_forward", when=differentiated, only=_is_matrix)
def _pdist(input: Tensor, p: float = 2.0) -> Tensor:
    return _lengths(_pairs(input, p).x, p).to(input.dtype)


note_measure(["pdist", "_pdist_forward"], _pairs)


@measures("hypot")
def _hypot(input: Tensor, other: Tensor) -> Vectors:
    return Vectors(torch.stack(torch.broadcast_tensors(input, other)), 2, 0)


@measures("dist")
def _dist(input: Tensor, other: Tensor, p: float = 2) -> Vectors:
    return Vectors(input - other, p, None)


@measures("pairwise_distance")
def _pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Vectors:
    return Vectors(x1 - x2 + eps, p, -1)


def pairwise_distance(x1: Tensor, x2: Tensor, p: float, eps: float) -> Tensor:
    """The distances between the vectors along the last dim."""
    return norm(*_pairwise_distance(x1, x2, p, eps))


def _may_have_a_zero(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> bool:
    """Its norm is clamped away, but still makes torch's second derivative NaN."""
    a, b = torch.broadcast_tensors(x1.detach(), x2.detach())
    return may_be_set(~(a.any(dim) & b.any(dim)))


@differentiates("cosine_similarity", when=differentiated, only=_may_have_a_zero)
@differentiates("cosine_similarity", when=in_forward_mode)
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = (x / norm(x, 2, dim, True).clamp(min=eps) for x in torch.broadcast_tensors(x1, x2))
    return (a * b).sum(dim)
