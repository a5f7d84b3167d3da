"""Giving a root `x` of `r(x, θ)` its derivatives in `θ`, which `r` may close over.

Let `J` be the Jacobian in `x` at the root, taken as a constant. If `x(θ)` has the right derivatives
up to order `k`, then

    x(θ) - J⁻¹ r(x(θ), θ)

has them up to order `k + 1`. So from the constant root, one such step for each order of derivative
makes them all exact, with one linear system. The steps change no value: each counts as zero, and
only its derivatives are solved for.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from functx._core.eager import uncompiled
from functx._root.systems import System
from functx._torch.running import forward_grad_enabled
from functx._torch.wrappers import Derivatives, is_legacy_batched


def with_derivatives(
    residual: Callable[[Tensor], Tensor], x: Tensor, r: Tensor, system: System, who: Derivatives
) -> Tensor:
    """The constant root `x` `[n]`, with the derivatives that `who` takes of `r = residual(x)`."""
    orders = len(who.levels) + 2 * who.autograd  # Plain autograd does not say how deep it will go.
    remainder = _Remainder.apply(r, orders)
    steps = [x]
    for order in range(1, orders + 1):
        r = r if order == 1 else residual(steps[-1])
        r = r + remainder if order == orders else r
        steps.append(steps[-1] - _Inverse.apply(r, system, False, True, *system.tensors))
    return steps[-1] if who.levels else _LastPass.apply(steps[1], steps[-1])


def _inverse(b: Tensor, system: System, transposed: bool, tensors: tuple[Tensor, ...]) -> Tensor:
    if is_legacy_batched(b):  # A Function would cut the graph of such a cotangent.
        return system.solve(tensors, b, transposed)
    return _Inverse.apply(b, system, transposed, False, *tensors)


class _Inverse(torch.autograd.Function):
    """`J⁻¹ b` or `J⁻ᵀ b`. With `as_zero`, only its derivatives are."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        b: Tensor, system: System, transposed: bool, as_zero: bool, *tensors: Tensor
    ) -> Tensor:
        return torch.zeros_like(b) if as_zero else system.solve(tensors, b, transposed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.system, ctx.transposed, _, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        if cotangent is not None:
            cotangent = uncompiled(_inverse)(cotangent, ctx.system, not ctx.transposed, tensors)
        return cotangent, *[None] * (3 + len(tensors))

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        with forward_grad_enabled():
            return _inverse(tangent, ctx.system, ctx.transposed, ctx.saved_tensors)


class _Remainder(torch.autograd.Function):
    """Stands for the error of the steps: it is zero, and so are its first `orders` derivatives."""

    @staticmethod
    def forward(r: Tensor, orders: int) -> Tensor:
        if orders < 0:
            raise ValueError(
                "custom_root cannot give a derivative of this order through create_graph=True, "
                "which it follows only to the second; take it with torch.func's grad or jacrev"
            )
        return torch.zeros_like(r)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        r, ctx.orders = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(r)
        ctx.save_for_forward(r)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, None]:
        if cotangent is None:
            return None, None
        return cotangent * uncompiled(_Remainder.apply)(*ctx.saved_tensors, ctx.orders - 1), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        with forward_grad_enabled():
            r = unpack_dual(*ctx.saved_tensors).primal
            return tangent * _Remainder.apply(r, ctx.orders - 1)

    @staticmethod
    def vmap(_: Any, in_dims: tuple[int, None], r: Tensor, orders: int) -> tuple[Tensor, int]:
        return _Remainder.apply(r, orders), in_dims[0]


class _LastPass(torch.autograd.Function):
    """The last step, except that a backward pass which records no graph needs only the first."""

    generate_vmap_rule = True

    @staticmethod
    def forward(first: Tensor, last: Tensor) -> Tensor:
        return last.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return (None, cotangent) if torch.is_grad_enabled() else (cotangent, None)
