"""Distances and similarities.

The backward kernel of `cdist` mixes up a batch of cotangents. Neither it nor that of `pdist` has a
derivative. The others are made of torch's norms.
"""

import torch
from torch import Tensor

from functx._portable.operators.norms import norm
from functx._portable.rules import (
    differentiated,
    differentiates,
    in_forward_mode,
    replaces,
    widened,
)

_MOST_ROWS_SUBTRACTED = 25  # Above that, torch too takes Euclidean distances from a product.


@differentiates(torch.cdist, "cdist", "_cdist_forward", when=differentiated)
def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | str | None = None) -> Tensor:
    many = max(x1.shape[-2], x2.shape[-2]) > _MOST_ROWS_SUBTRACTED
    never = compute_mode in (2, "donot_use_mm_for_euclid_dist")
    if p == 2 and (compute_mode in (1, "use_mm_for_euclid_dist") or (many and not never)):
        return _euclidean_by_product(x1, x2)
    return norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


@differentiates("_euclidean_dist", when=differentiated)
def _euclidean_by_product(x1: Tensor, x2: Tensor) -> Tensor:
    """The same one product as torch's, so that both round to zero at the same pairs."""
    a, b = (x.square().sum(-1, keepdim=True) for x in (x1, x2))
    left = torch.cat([-2 * x1, a, torch.ones_like(a)], -1)
    squares = left @ torch.cat([x2, torch.ones_like(b), b], -1).mT
    return torch.where(squares <= 0, 0, torch.where(squares <= 0, 1, squares).sqrt())


def _is_matrix(input: Tensor, p: float = 2.0) -> bool:
    return input.ndim == 2 and input.shape[1] > 0 and p >= 0


@replaces("pdist", "_pdist_forward", when=differentiated, only=_is_matrix)
def _pdist(input: Tensor, p: float = 2.0) -> Tensor:
    rows, columns = torch.triu_indices(len(input), len(input), 1, device=input.device)
    points = widened(input)
    return norm(points[rows] - points[columns], p, -1).to(input.dtype)


@differentiates("dist", when=in_forward_mode)
def _dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return norm(input - other, p, None)


@differentiates("pairwise_distance", when=in_forward_mode)
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return norm(x1 - x2 + eps, p, -1)


@differentiates("cosine_similarity", when=in_forward_mode)
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = (x / norm(x, 2, dim, True).clamp(min=eps) for x in torch.broadcast_tensors(x1, x2))
    return (a * b).sum(dim)
