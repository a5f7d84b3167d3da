"""Losses that read their arguments' values, lack a derivative, or are made of torch's norms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from functx._core.guards import checked
from functx._portable.operators.distances import pairwise_distance
from functx._portable.rules import (
    always,
    differentiated,
    differentiates,
    in_forward_mode,
    known_to_be_differentiated,
    looks_inside,
    replaces,
    surrounds,
)
from functx._torch.wrappers import batch_levels

looks_inside(
    F.cosine_embedding_loss,
    F.hinge_embedding_loss,
    F.soft_margin_loss,
    F.triplet_margin_loss,
    F.triplet_margin_with_distance_loss,
    when=in_forward_mode,
)
looks_inside(F.multi_margin_loss, F.multilabel_margin_loss, when=differentiated)


def _in_other_arguments(tensors: Sequence[Tensor]) -> bool:
    """Reverse mode refuses a loss's weights, and forward mode takes them for constants."""
    return known_to_be_differentiated(tensors[1:])


def _has_bytes(tensors: Sequence[Tensor]) -> bool:
    return len(tensors) > 1 and tensors[1].dtype == torch.uint8


looks_inside(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, when=_in_other_arguments)
looks_inside(F.cross_entropy, F.nll_loss, when=lambda xs: _has_bytes(xs) or _in_other_arguments(xs))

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


@differentiates("binary_cross_entropy", when=_in_other_arguments)
def _binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    no, yes = (
        F.binary_cross_entropy(input, torch.full_like(input, label), reduction="none")
        for label in (0, 1)
    )
    losses = target * yes + (1 - target) * no
    return _reduced(losses if weight is None else weight * losses, reduction)


@differentiates("binary_cross_entropy_with_logits", when=_in_other_arguments)
def _binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = 1,
) -> Tensor:
    share = target if pos_weight is None else pos_weight * target
    losses = (target - 1) * F.logsigmoid(-input) - share * F.logsigmoid(input)
    return _reduced(losses if weight is None else weight * losses, reduction)


@surrounds("cross_entropy_loss", "nll_loss", "nll_loss_nd", when=_has_bytes)
def _with_long_labels(loss: Any, input: Tensor, target: Tensor, *args: Any) -> Any:
    """`vmap` gathers by the labels."""
    return loss(input, target.long(), *args)


def _weighs_labels(input: Tensor, target: Tensor, weight: Any = None, *_: Any) -> bool:
    return weight is not None and not target.is_floating_point()


@differentiates(
    "nll_loss", "nll_loss_nd", "nll_loss2d", when=_in_other_arguments, only=_weighs_labels
)
def _nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    reduction: int = 1,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    scores = input.movedim(1, -1) if input.ndim > 1 else input
    target = target.reshape(scores.shape[:-1]).long()
    counted = target != ignore_index
    labels = torch.where(counted, target, 0)[..., None]
    weights = torch.where(counted, weight[labels].squeeze(-1), 0)
    losses = -weights * torch.where(counted, scores.gather(-1, labels).squeeze(-1), 0)
    if smoothing:
        even = -(torch.where(counted[..., None], scores, 0) * weight).mean(-1)
        losses = (1 - smoothing) * losses + smoothing * even
    return losses.sum() / weights.sum() if reduction == 1 else _reduced(losses, reduction)


@differentiates("cross_entropy_loss", when=_in_other_arguments, only=_weighs_labels)
def _cross_entropy(input: Tensor, *args: Any) -> Tensor:
    return _nll_loss(input.log_softmax(int(input.ndim > 1)), *args)


def _are_batched_apart(tensors: Sequence[Tensor]) -> bool:
    """Under two `vmap`s, torch's rule flattens the arguments before it has broadcast them."""
    if is_compiling() or len(tensors) != 2:
        return False
    first, second = (batch_levels(x) for x in tensors)
    return first != second and len(first | second) > 1


@replaces("mse_loss", when=_are_batched_apart)
@differentiates("mse_loss", when=in_forward_mode)
def _mse_loss(input: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return _reduced((input - target).square(), reduction)


@replaces("huber_loss", when=_are_batched_apart)
@differentiates("huber_loss", when=in_forward_mode)
def _huber_loss(input: Tensor, target: Tensor, reduction: int = 1, delta: float = 1.0) -> Tensor:
    error = input - target
    slope = F.hardtanh(error, -delta, delta)
    return _reduced(slope * (error - slope / 2), reduction)


@replaces("smooth_l1_loss", when=_are_batched_apart)
def _smooth_l1_loss(input: Tensor, target: Tensor, reduction: int = 1, beta: float = 1.0) -> Tensor:
    if beta == 0:
        return _reduced((input - target).abs(), reduction)
    return _huber_loss(input, target, reduction, beta) / beta


looks_inside(F.smooth_l1_loss, when=_are_batched_apart)
looks_inside(
    F.mse_loss, F.huber_loss, when=lambda xs: in_forward_mode(xs) or _are_batched_apart(xs)
)


@differentiates("hinge_embedding_loss", when=in_forward_mode)
def _hinge_embedding_loss(
    input: Tensor, target: Tensor, margin: float = 1.0, reduction: int = 1
) -> Tensor:
    apart = torch.where(target != 1, (margin - input).clamp(min=0), 0)
    return _reduced(apart + torch.where(target != -1, input, 0), reduction)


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
        weight = kwargs.get("weight")
        if weight is not None and known_to_be_differentiated([weight]):
            raise NotImplementedError(
                "linear_cross_entropy has no derivative in the classes' weights; detach them, or "
                "call linear and then cross_entropy"
            )
        kwargs["options"] = None
        return F.linear_cross_entropy(*args, **kwargs)
