"""Distances and similarities.

The backward kernel of `cdist` mixes up a batch of cotangents. Neither it nor that of `pdist` has a
derivative. The others are made of torch's norms.
"""

from typing import Any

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
def _cdist(
    value: Tensor, x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | str | None = None
) -> Tensor:
    many = max(x1.shape[-2], x2.shape[-2]) > _MOST_ROWS_SUBTRACTED
    never = compute_mode in (2, "donot_use_mm_for_euclid_dist")
    if p == 2 and (compute_mode in (1, "use_mm_for_euclid_dist") or (many and not never)):
        return _euclidean_by_product(value, x1, x2)
    return norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


@differentiates("_euclidean_dist", when=differentiated)
def _euclidean_by_product(value: Tensor, x1: Tensor, x2: Tensor) -> Tensor:
    squares = (x1 * x1).sum(-1)[..., None] + (x2 * x2).sum(-1)[..., None, :] + (-2 * x1) @ x2.mT
    squares = value.square() + (squares - squares.detach())  # which rounding cannot make negative
    return torch.where(value == 0, 0, torch.where(value == 0, 1, squares).sqrt())


def _is_matrix(input: Tensor, p: float = 2.0) -> bool:
    return input.ndim == 2 and input.shape[1] > 0 and p >= 0


@replaces("pdist", "_pdist_forward", when=differentiated, only=_is_matrix)
def _pdist(input: Tensor, p: float = 2.0) -> Tensor:
    rows, columns = torch.triu_indices(len(input), len(input), 1, device=input.device)
    points = widened(input)
    return norm(points[rows] - points[columns], p, -1).to(input.dtype)


@differentiates("dist", when=in_forward_mode)
def _dist(_: Tensor, input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return norm(input - other, p, None)


@differentiates("pairwise_distance", when=in_forward_mode)
def pairwise_distance(
    _: Any, x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return norm(x1 - x2 + eps, p, -1, keepdim)


@differentiates("cosine_similarity", when=in_forward_mode)
def _cosine_similarity(
    _: Tensor, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8
) -> Tensor:
    a, b = (x / norm(x, 2, dim, True).clamp(min=eps) for x in torch.broadcast_tensors(x1, x2))
    return (a * b).sum(dim)
