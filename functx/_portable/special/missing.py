"""A term that cannot be had, and raises exactly when a derivative would need it."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from functx._core.guards import checked
from functx._portable.whole import apply_whole, kept_whole, refuses_functions
from functx._torch.functions import without_own_tangent
from functx._torch.running import derivative_count, forward_grad_enabled
from functx._torch.wrappers import derivatives_of, is_legacy_batched


@kept_whole
class _Missing(torch.autograd.Function):
    """It is linear in each factor, so its derivatives are terms of the same kind."""

    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, *factors: Tensor) -> Tensor:
        needed = _all_nonzero(factors)
        return checked(torch.zeros_like(needed, dtype=factors[0].dtype), needed, needed, message)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.message = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        factors, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        return None, *[
            _with_replaced(ctx.message, factors, at, grad) if needed[at] else None
            for at in range(len(factors))
        ]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> Any:
        with forward_grad_enabled():
            factors = [without_own_tangent(x) for x in ctx.saved_tensors]
            return sum(_with_replaced(ctx.message, factors, *pair) for pair in enumerate(tangents))


def _all_nonzero(factors: tuple[Tensor, ...]) -> Tensor:
    needed = factors[0] != 0
    for x in factors[1:]:
        needed = needed & (x != 0)
    return needed


def _with_replaced(message: str, factors: Any, at: int, change: Tensor) -> Tensor:
    return missing(message, change, *factors[:at], *factors[at + 1 :])


def missing(message: str, *factors: Tensor) -> Tensor:
    """An unknown multiple of the product of `factors`: zero, or a `ValueError` with `message`.

    With `n` factors that are zero but move, it raises in a derivative of order `n` that moves them
    all, and whose cotangent reaches it.
    """
    if not is_dynamo_compiling() and any(map(is_legacy_batched, factors)):
        needed = _all_nonzero(factors)
        torch.ops.functx.check(needed, needed, message, [], "ValueError")
        return needed.to(factors[0].dtype)
    factors = tuple(torch.broadcast_tensors(*factors))
    if refuses_functions():
        refuse_ahead(message, factors[0], len(factors))
        return torch.zeros_like(factors[0])
    return apply_whole("_Missing", message, *[x.to(factors[0].dtype) for x in factors])


def refuse_ahead(message: str, x: Tensor, order: int) -> None:
    """Under `functionalize` no Function can wait to see if a derivative of that order needs `x`."""
    if derivatives_of(x).autograd or derivative_count() >= order:
        raise ValueError(f"under functionalize, it cannot be ruled out that {message}")


def probe_of(x: Tensor, dims: list[int]) -> Tensor:
    """A real zero for each slice of `x` along `dims`, which moves if any of its entries does."""
    change = x - x.detach()
    if change.is_complex():
        parts = torch.view_as_real(change)
        change = parts @ odd_weights(parts)
    if not (dims and x.ndim):
        return change
    change = change.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    return (change * odd_weights(change)).sum(-1)


def odd_weights(x: Tensor) -> Tensor:
    """Weights for the last dim with no rational ratio, so that no plain direction cancels."""
    return (2 + torch.arange(x.shape[-1], device=x.device).sin()).to(x.dtype)
