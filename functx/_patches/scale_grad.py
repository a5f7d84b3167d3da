"""The identity with a chosen derivative."""

from typing import Any

import torch
from torch import Tensor

from functx._core.checks import TensorLike, as_tensor, describe
from functx._core.dtypes import accumulation_dtype
from functx._core.guards import checked
from functx._patches.numbers import as_real
from functx._torch.questions import may_be_differentiated, only_autograd
from functx._torch.running import (
    forward_grad_enabled,
    is_functionalized,
    is_traced,
)


def scale_grad(x: TensorLike, /, scale: TensorLike) -> Tensor:
    """Return `x` unchanged, with `scale` for its derivative in forward and reverse mode.

    For finite `x` this is `x.detach() + scale.detach() * (x - x.detach())`. Here `inf` and `-0.0`
    come through too. A Hessian is scaled on both sides, and finite differences do not apply.

    Examples:
        >>> x = torch.tensor([1.0, 2.0])
        >>> scale_grad(x, -0.5)
        tensor([1., 2.])
        >>> torch.func.grad(lambda x: scale_grad(x, -0.5).square().sum())(x)
        tensor([-1., -2.])

    Args:
        x: Any tensor.
        scale: A real number, or a real tensor that broadcasts to `x`. It gets no derivative.

    Raises:
        ValueError: If `scale` does not broadcast to `x`. When compiled or traced, also if it is not
            finite, or is negative where `x` is infinite.
    """
    x = as_tensor(x, "x")
    if isinstance(scale, (int, float)) and only_autograd(x):
        return _RescaleBackward.apply(x, float(scale), False) if may_be_differentiated(x) else x
    scale = as_real(scale, "scale", x).detach()
    pairs = zip(scale.shape[::-1], x.shape[::-1], strict=False)
    if scale.ndim > x.ndim or any(a != b and a != 1 for a, b in pairs):
        raise ValueError(
            f"scale must broadcast to the shape {tuple(x.shape)} of x, got {describe(scale)}; "
            "reshape scale, or expand x first"
        )
    return rescaled(x, scale) if may_be_differentiated(x) else x


def rescaled(x: Tensor, scale: Tensor, may_alias: bool = False) -> Tensor:
    """`scale_grad` for a `scale` that is checked, detached and of full precision."""
    if only_autograd(x):
        return _RescaleBackward.apply(x, scale, may_alias)
    if is_traced() or is_functionalized():
        if x.is_complex():
            return torch.complex(_by_arithmetic(x.real, scale), _by_arithmetic(x.imag, scale))
        return _by_arithmetic(x.to(accumulation_dtype(x.dtype)), scale).to(x.dtype)
    return _Rescale.apply(x, scale)


def _by_arithmetic(x: Tensor, scale: Tensor) -> Tensor:
    """For tracers and `functionalize`, which refuse a Function with a forward rule."""
    value, finite = x.detach(), x.isfinite()
    scale = checked(
        scale,
        ~scale.isfinite() | (value.isinf() & (scale < 0)),
        scale.expand_as(x),
        "when compiled or traced, scale must be finite, and not negative where x is infinite, "
        "got {value}; clamp scale or x",
    )
    # Subtracting +0.0 leaves every number as it is, -0.0 included.
    zero = scale.abs() * torch.where(scale < 0, x - value, value - x)
    return torch.where(finite, value - zero, torch.where(scale == 0, value, x * scale))


class _Rescale(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, scale: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return _times(cotangent, *ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Tensor) -> Tensor:
        with forward_grad_enabled():
            return _times(tangent, *ctx.saved_tensors)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, int | None], x: Tensor, scale: Tensor
    ) -> tuple[Tensor, int]:
        # The result is batched even if only `scale` is, or its cotangents would be summed unscaled.
        x = x.expand(info.batch_size, *x.shape) if in_dims[0] is None else x.movedim(in_dims[0], 0)
        if in_dims[1] is not None:
            scale = scale.movedim(in_dims[1], 0)
            scale = scale[(slice(None),) + (None,) * (x.ndim - scale.ndim)]
        return _Rescale.apply(x, scale), 0


class _RescaleBackward(torch.autograd.Function):
    """For plain reverse mode. Without `setup_context`, a Function is several times cheaper to call.

    `alias` spares the copy, and torch then refuses writes to the result.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor | float, alias: bool) -> Tensor:
        ctx.number = None if isinstance(scale, Tensor) else scale
        ctx.save_for_backward(scale if ctx.number is None else None)
        return x.view_as(x) if alias else x.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        scale = ctx.saved_tensors[0] if ctx.number is None else ctx.number
        return _times(cotangent, scale), None, None


def _times(x: Tensor, scale: Tensor | float) -> Tensor:
    return (x.to(accumulation_dtype(x.dtype)) * scale).to(x.dtype)
