"""Copying results from the distinct values to their occurrences, and the derivative helpers."""

import math
from typing import Any

import torch
from torch import Tensor

from functx._core.checks import accumulation_dtype
from functx._torch.questions import may_be_differentiated
from functx._torch.running import forward_grad_enabled, is_traced

# torch cannot index the wide unsigned types.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def spread(table: Tensor, inverse: Tensor) -> Tensor:
    """`table[inverse]`, with a backward pass that keeps its accuracy over many repeats."""
    if may_be_differentiated(table):
        return _Spread.apply(table, inverse)
    return take_rows(table, inverse)


def take_rows(table: Tensor, positions: Tensor) -> Tensor:
    """`table[positions]` for any dtype, by the fastest kernel."""
    if table.dtype in _SIGNED:
        return take_rows(table.view(_SIGNED[table.dtype]), positions).view(table.dtype)
    if table.ndim > 1 and math.prod(table.shape[1:]) == 1:
        return table.reshape(len(table)).index_select(0, positions).view(-1, *table.shape[1:])
    return table.index_select(0, positions)


def collect(values: Tensor, inverse: Tensor, groups: int) -> Tensor:
    """The adjoint of `spread`, in a type wide enough that its rounding does not show."""
    wide = accumulation_dtype(values.dtype)
    # The terms are added one by one, so the error grows with the size of a group.
    if len(inverse) - groups > 256 and values.device.type != "mps":
        wide = torch.promote_types(wide, torch.float64)
    total = torch.zeros(groups, *values.shape[1:], dtype=wide, device=values.device)
    if total.numel() == groups:
        # Not `flatten`, which the vmap behind `is_grads_batched` lacks.
        flat = values.reshape(len(inverse)).to(wide)
        return total.view(groups).scatter_add(0, inverse, flat).view_as(total)
    if is_traced():  # The compiler mixes the examples of a batched `index_add`.
        return total.scatter_add(0, per_row(inverse, values).expand_as(values), values.to(wide))
    return total.index_add(0, inverse, values.to(wide))


def per_row(x: Tensor, like: Tensor) -> Tensor:
    """`[N]`, shaped to broadcast against the rows of `like`."""
    return x.view(len(x), *[1] * (like.ndim - 1))


def batch_first(x: Tensor, dim: int | None, size: int) -> Tensor:
    """In a `vmap` rule, `x` with its batch in front, whether or not it had one."""
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


class _Spread(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(table: Tensor, inverse: Tensor) -> Tensor:
        return take_rows(table, inverse).detach()  # not a view, which could not be written to

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.groups = len(inputs[0])
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return collect(cotangent, ctx.saved_tensors[0], ctx.groups).to(cotangent.dtype), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        with forward_grad_enabled():
            return spread(tangent, *ctx.saved_tensors)


class NoDerivative(torch.autograd.Function):
    """A copy of `x` that raises `ValueError(message)` when it is differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, message: str) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise ValueError(ctx.message)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise ValueError(ctx.message)
