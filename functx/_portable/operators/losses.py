"""Losses that read their arguments' values, lack a derivative, or are made of torch's norms."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.guards import checked
from functx._portable.operators.distances import pairwise_distance
from functx._portable.rules import (
    always,
    differentiated,
    differentiates,
    in_forward_mode,
    looks_inside,
    replaces,
)

looks_inside(
    F.cosine_embedding_loss,
    F.soft_margin_loss,
    F.triplet_margin_loss,
    F.triplet_margin_with_distance_loss,
    when=in_forward_mode,
)
looks_inside(F.multi_margin_loss, F.multilabel_margin_loss, when=differentiated)

_REDUCTIONS = ("none", "mean", "sum")  # as ATen numbers them


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


@replaces(F.gaussian_nll_loss, when=always)
def _gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, got {reduction!r}")
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    if var.shape != input.shape and var.shape == input.shape[:-1]:
        var = var[..., None]
    differing = [a for a, b in zip(var.shape, input.shape, strict=False) if a != b]
    if var.ndim != input.ndim or differing not in ([], [1]):
        raise ValueError(f"var of shape {tuple(var.shape)} does not fit {tuple(input.shape)}")
    var = checked(var, var < 0, var, "var must not be negative, got {value}")
    var = torch.where(var < eps, var - var.detach() + eps, var)  # torch keeps the gradient too.
    losses = (var.log() + (input - target) ** 2 / var) / 2
    return _reduced(losses + full * math.log(2 * math.pi) / 2, _REDUCTIONS.index(reduction))


@differentiates("soft_margin_loss", when=in_forward_mode)
def _soft_margin_loss(input: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return _reduced(-F.logsigmoid(input * target), reduction)


@differentiates("multi_margin_loss", when=differentiated)
def _multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = 1,
) -> Tensor:
    scores, labels = torch.atleast_2d(input), target.reshape(-1, 1)
    hinges = (margin - scores.gather(1, labels) + scores).relu() ** p
    hinges = hinges if weight is None else hinges * weight.reshape(-1)[labels]
    others = labels != torch.arange(scores.shape[1], device=labels.device)
    return _reduced(torch.where(others, hinges, 0).mean(1), reduction)


@differentiates("multilabel_margin_loss", when=differentiated)
def _multilabel_margin_loss(input: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    scores, labels = torch.atleast_2d(input), torch.atleast_2d(target)
    listed = (labels < 0).cumsum(1) == 0
    labels = torch.where(listed, labels, 0)
    others = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) == 0
    hinges = (1 - scores.gather(1, labels)[..., None] + scores[:, None]).relu()
    pairs = listed[..., None] & others[:, None]
    return _reduced(torch.where(pairs, hinges, 0).sum(1).mean(1), reduction)


@differentiates("cosine_embedding_loss", when=in_forward_mode)
def _cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, reduction: int = 1
) -> Tensor:
    squares = [(x * x).sum(-1) + 1e-12 for x in (input1, input2)]
    cosine = (input1 * input2).sum(-1) / (squares[0] * squares[1]).sqrt()
    apart = torch.where(target == -1, (cosine - margin).clamp(min=0), 0)
    return _reduced(torch.where(target == 1, 1 - cosine, apart), reduction)


@differentiates("triplet_margin_loss", when=in_forward_mode)
def _triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = 1,
) -> Tensor:
    near, far = (pairwise_distance(anchor, x, p, eps) for x in (positive, negative))
    if swap:
        far = torch.minimum(far, pairwise_distance(positive, negative, p, eps))
    return _reduced((margin + near - far).clamp(min=0), reduction)


if hasattr(F, "linear_cross_entropy"):

    @replaces(F.linear_cross_entropy, when=differentiated)
    def _linear_cross_entropy(*args: Any, **kwargs: Any) -> Tensor:
        """The chunked form works out its gradient going forward, and holds it as a constant."""
        kwargs["options"] = None
        return F.linear_cross_entropy(*args, **kwargs)
