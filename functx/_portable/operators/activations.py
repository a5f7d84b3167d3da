"""Activations and other elementwise operators."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.modes import is_autocast
from functx._portable.rules import (
    always,
    differentiated,
    differentiates,
    in_forward_mode,
    looks_inside,
    replaces,
    surrounds,
)


def _is_complex(tensors: Sequence[Tensor]) -> bool:
    return tensors[0].is_complex() and differentiated(tensors)


looks_inside(F.silu, when=_is_complex)
looks_inside(F.glu, when=in_forward_mode)
looks_inside(F.hardsigmoid, when=differentiated)
looks_inside(F.rrelu, when=always)


@replaces("hardsigmoid", when=differentiated)
def _hardsigmoid(input: Tensor) -> Tensor:
    return F.hardtanh(input + 3, 0.0, 6.0) / 6


@differentiates("glu", when=in_forward_mode)
def _glu(input: Tensor, dim: int = -1) -> Tensor:
    linear, gate = input.chunk(2, dim)
    return linear * gate.sigmoid()


def _draws_nothing(
    input: Tensor, lower: float = 0, upper: float = 1, training: bool = False, generator: Any = None
) -> bool:
    return not training


@replaces("rrelu", when=always, only=_draws_nothing)
def _rrelu(input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, *_: Any, **__: Any) -> Tensor:
    return F.leaky_relu(input, (lower + upper) / 2)


@differentiates("copysign", when=in_forward_mode)
def _copysign(input: Tensor, other: Tensor | float) -> Tensor:
    sign = other.detach() if isinstance(other, Tensor) else other
    return input * (input.detach().sign() * torch.copysign(torch.ones_like(input), sign))


@differentiates("native_dropout_backward", when=in_forward_mode)
def _native_dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad_output * mask * scale


@replaces("prelu", when=always)
def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    """torch's backward broadcasts wrongly under two `vmap`s, at some shapes without an error."""
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.numel() not in (1, channels):
        raise ValueError(
            f"PReLU has {weight.numel()} slopes for {channels} channels; use 1 or {channels}"
        )
    if is_autocast(input.device) and input.dtype != torch.float64:
        input, weight = (x.to(torch.get_autocast_dtype(input.device.type)) for x in (input, weight))
    slopes = weight.reshape([-1, *[1] * (input.ndim - 2)] if input.ndim else [])
    positive = input > 0  # The inner `where` keeps an inf out of the slopes' gradient.
    return torch.where(positive, input, slopes * torch.where(positive, 0, input))


@surrounds("rrelu_", when=in_forward_mode)
def _rrelu_in_place(_: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.copy_(torch.rrelu(input.clone(), *args, **kwargs))


@differentiates("silu", when=_is_complex)
def _complex_silu(input: Tensor) -> Tensor:
    """torch's slope is the conjugate of the true one."""
    return input * input.sigmoid()


@differentiates("hardshrink", "softshrink", when=differentiated, only=lambda _, lambd=1: lambd == 0)
def _shrink_by_nothing(input: Tensor, lambd: float) -> Tensor:
    """torch's slope is 0 at 0."""
    return input


@differentiates("nextafter", when=differentiated)
def _nextafter(input: Tensor, other: Tensor) -> Tensor:
    """torch's slope is 0 where the two are equal."""
    return torch.broadcast_tensors(input, other)[0]


@differentiates(
    *("logit", "special_logit", torch.special.logit),
    when=differentiated,
    only=lambda _, eps=None: eps is not None and eps >= 0,
)
def _clamped_logit(input: Tensor, eps: float) -> Tensor:
    """torch's second derivative is NaN at 0 and 1, though both are clamped away."""
    return input.clamp(eps, 1 - eps).logit()


@differentiates("polar", when=differentiated)
def _from_polar(abs: Tensor, angle: Tensor) -> Tensor:
    """torch's backward takes the direction from the result, and so needs a positive radius."""
    return torch.complex(abs * angle.cos(), abs * angle.sin())


@differentiates(
    *("mvlgamma", "special_multigammaln", torch.special.multigammaln), when=in_forward_mode
)
def _mvlgamma(input: Tensor, p: int) -> Tensor:
    """torch's backward sums in place, which `vmap(hessian(...))` cannot run."""
    return (input[..., None] - torch.arange(p, device=input.device) / 2).lgamma().sum(-1)
