"""From the distinct values back to their occurrences, each with a derivative of its own.

Let `x` be `[N, k]` with distinct rows `u`, so that `x = u[inverse]`, and let `g` map each row alone
to `m` numbers. The nth *table* `gₙ` is its nth derivative at `u`, as `[U, m kⁿ]`. Then `g(x)` is

    lift(g₀, g₁, g₂, ...) = Σₙ gₙ[inverse] δⁿ / n!,    with δ = x - x.detach().

As `δ` is zero, the value is `g₀[inverse]`. The derivative in `x` is `lift(g₁, g₂, ...)`, so each
order takes one more table. The sum is linear in the tables, and through them a derivative reaches
whatever else `g` reads, such as parameters.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from functx._core.eager import uncompiled
from functx._dedup.derivatives import Derivatives
from functx._dedup.rows import batch_first, sum_rows, take_rows
from functx._torch.questions import anywhere, can_read_values, may_be_differentiated, only_autograd
from functx._torch.running import forward_grad_enabled
from functx._torch.wrappers import is_legacy_batched


def lift(
    tables: Sequence[Tensor],
    inverse: Tensor,
    x: Tensor | None = None,
    more: Derivatives | None = None,
) -> Tensor:
    """`g(x)`. Without `x`, the one table may have any shape and type. `more` gives later tables."""
    if not tables:
        raise ValueError(
            "dedup cannot give this higher derivative through torch.autograd.grad; take all of the "
            "derivatives with torch.func (grad, jacrev, jacfwd, hessian), or call f without dedup"
        )
    device = tables[0].device
    inverse, x = inverse.to(device), x if x is None else x.to(device)
    inputs = tables if x is None else [x, *tables]
    if not any(map(may_be_differentiated, inputs)) or is_legacy_batched(tables[0]):
        return take_rows(tables[0], inverse)
    return _Lift.apply(x, inverse, more, *tables)


def _jvp(ctx: Any, of_x: Tensor | None, of_tables: Sequence[Tensor | None]) -> Tensor:
    """`lift(g₁, g₂, ...) ẋ + lift(ġ₀, ġ₁, ...)`."""
    primals: list[Any] = [t if t is None else unpack_dual(t).primal for t in ctx.saved_tensors]
    x, inverse, *tables = primals  # Only the outer transforms differentiate this rule.
    terms = []
    if of_x is not None:
        derivative = lift(tables[1:], inverse, x).reshape(len(x), -1, x.shape[1])
        terms.append(_sum(_masked(of_x[:, None], tables[1], inverse, x) * derivative, 2))
    if any(tangent is not None for tangent in of_tables):
        pairs = zip(of_tables, tables, strict=True)
        terms.append(lift([torch.zeros_like(g) if t is None else t for t, g in pairs], inverse, x))
    return sum(terms[1:], terms[0]).to(tables[0].dtype)


def _vjp(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
    """`cotangent lift(g₁, g₂, ...)` for `x`, and each group's `Σ cotangent δⁿ / n!` for `gₙ`."""
    x, inverse, *tables = ctx.saved_tensors
    for_x, for_tables = None, []
    if cotangent is not None and ctx.needs_input_grad[0]:
        later = ctx.more.after(tables) if ctx.more else tables[1:]
        derivative = lift(later, inverse, x, ctx.more).reshape(len(x), -1, x.shape[1])
        factor = _masked(cotangent[:, :, None], later[0], inverse, x)
        in_place = only_autograd(factor) and not torch.is_grad_enabled()
        for_x = _sum(derivative.mul_(factor) if in_place else factor * derivative, 1)
    if cotangent is not None and (ctx.more.others if ctx.more else any(ctx.needs_input_grad[3:])):
        terms = _times_powers(cotangent, x, inverse, tables)
        for_tables = [sum_rows(term, inverse, len(tables[0])) for term in terms]
    return for_x, None, None, *for_tables, *[None] * (len(tables) - len(for_tables))


class _Lift(torch.autograd.Function):
    @staticmethod
    def forward(
        x: Tensor | None, inverse: Tensor, more: Derivatives | None, *tables: Tensor
    ) -> Any:
        return take_rows(tables[0], inverse).detach()  # not a view, which could not be written to

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, inverse, ctx.more, *tables = inputs
        ctx.set_materialize_grads(False)
        kept = [tables[0].new_empty(len(tables[0]), 0)] if x is None else tables  # Just its length.
        ctx.save_for_backward(x, inverse, *kept)
        ctx.save_for_forward(x, inverse, *tables)

    @staticmethod
    def jvp(ctx: Any, of_x: Tensor | None, _: None, __: None, *of_tables: Tensor | None) -> Tensor:
        with forward_grad_enabled():
            return _jvp(ctx, of_x, of_tables)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        return uncompiled(_vjp)(ctx, cotangent)

    @staticmethod
    def vmap(
        info: Any, dims: tuple[Any, ...], x: Any, inverse: Tensor, more: Any, *tables: Tensor
    ) -> tuple[Tensor, int]:
        """The examples become more rows, so that they share the tables that are not batched."""
        size = info.batch_size
        x = x if x is None else batch_first(x, dims[0], size).flatten(0, 1)
        inverse = batch_first(inverse, dims[1], size)
        if any(dim is not None for dim in dims[3:]):
            stacks = [batch_first(t, dim, size) for t, dim in zip(tables, dims[3:], strict=True)]
            starts = torch.arange(size, device=inverse.device) * stacks[0].shape[1]
            inverse, tables = inverse + starts[:, None], tuple([t.flatten(0, 1) for t in stacks])
        return _Lift.apply(x, inverse.flatten(), more, *tables).unflatten(0, inverse.shape), 0


def _times_powers(
    cotangent: Tensor, x: Tensor | None, inverse: Tensor, tables: Sequence[Tensor]
) -> list[Tensor]:
    """`cotangent δⁿ / n!` for each table. The zeros are left out if nobody differentiates them."""
    if x is None or not may_be_differentiated(x):
        return [cotangent]
    # δ is a lift too, so it is zero at `inf` as well, and raises past the order of the tables.
    k, eye = x.shape[1], torch.eye(x.shape[1], dtype=x.dtype, device=x.device).view(1, -1)
    identity = [eye if n == 1 else eye.new_zeros(1, k ** (n + 1)) for n in range(len(tables))]
    delta = lift(identity, torch.zeros_like(inverse), x)[:, None]
    if len(tables) == 1:
        return [cotangent + delta.sum(2)]
    terms, factor = [cotangent], _masked(cotangent[:, :, None], tables[1], inverse, x)
    for n in range(1, len(tables)):
        factor = (factor * (delta / n)).reshape(len(x), -1, 1)
        terms.append(factor.squeeze(2))
    return terms


def _masked(vector: Tensor, derivative: Tensor, inverse: Tensor, x: Tensor) -> Tensor:
    """`vector`, which broadcasts to `[N, m, k]`, without `inf` and NaN where the derivative is 0.

    `relu`, `clamp` and `where` stop those, and a product with their derivative would give NaN.
    """
    flat = derivative == 0
    if can_read_values(flat) and not anywhere(flat):
        return vector
    flat = take_rows(flat, inverse).reshape(len(x), -1, x.shape[1])
    return torch.where(flat & ~vector.isfinite(), 0, vector)


def _sum(x: Tensor, dim: int) -> Tensor:
    return x.squeeze(dim) if x.shape[dim] == 1 else x.sum(dim)
