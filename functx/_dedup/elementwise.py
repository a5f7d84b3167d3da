"""An elementwise function run on distinct values, with each occurrence's own derivative.

With `u = distinct[inverse]`, the result is `f(u) + f'(u) (x - u)`. The second term is zero, and is
there for its derivatives: in `x`, and mixed ones in `x` and whatever else `f` reads. `f` runs once,
with all transforms live. Both paths return None where only plain `f` would be exact.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from functx._core.checks import accumulation_dtype, is_inexact
from functx._dedup.slopes import find_slopes, has_other_leaves, has_zeros, safe_slopes
from functx._dedup.spread import NoDerivative, batch_first, collect, spread, take_rows
from functx._torch.running import forward_grad_enabled
from functx._torch.wrappers import derivatives_of, is_batched

# From the differentiated keys, each real and `[U]`, to the outputs, each `[U, ...]`.
Evaluate: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]

_TOO_DEEP = (
    "dedup cannot give this higher derivative through torch.autograd.grad; take all of the "
    "derivatives with torch.func (grad, jacrev, jacfwd, hessian), or call f without dedup"
)


def to_first_order(
    f: Evaluate, keys: list[Tensor], distinct: list[Tensor], inverse: Tensor
) -> list[Tensor] | None:
    """The formula as it stands, which is exact when a single transform differentiates the keys."""

    def record(*sources: Tensor) -> tuple[Tensor, Any]:
        own = derivatives_of(sources[0]).levels
        outputs, slopes = f([source.clone() for source in sources]), []
        for y in outputs:
            autograd, levels = derivatives_of(y)
            mixed = autograd or bool(levels - own)
            slopes.append(safe_slopes(_as_table(y), sources, mixed) if _varies(y) else [])
        return sources[0], [] if any(x is None for x in slopes) else [outputs, slopes]

    try:  # `vjp` only serves to open a level at which the distinct values require grad.
        found: Any = torch.func.vjp(record, *distinct, has_aux=True)[-1]
    except RuntimeError:  # `forward_ad` takes custom Functions that `torch.func` refuses.
        return None
    if not found:
        return None
    steps = [_Step.apply(key)[:, None] for key in keys]
    return [_expansion(y, slopes, steps, inverse) for y, slopes in zip(*found, strict=True)]


def under_autograd(
    f: Evaluate, keys: list[Tensor], distinct: list[Tensor], inverse: Tensor
) -> list[Tensor] | None:
    """For plain autograd, whose order is not known beforehand: derivatives are found on demand."""
    # `requires_grad_()` is forbidden under vmap, and the clone lets `f` work in place.
    sources: list[Tensor] = [torch.nn.Parameter(values) for values in distinct]
    outputs = f([source.clone() for source in sources])
    if any(is_batched(y) for y in outputs):
        return None
    keys = [key.clone() for key in keys]  # The caller may go on to change them in place.
    results = []
    for y in outputs:
        if not _varies(y):
            results.append(spread(y, inverse))
            continue
        table = _as_table(y)
        mixed = has_other_leaves(table, sources)
        slopes = safe_slopes(table, sources, mixed)
        if slopes is None:
            return None
        results.append(_from_table(_Lift.apply(table, inverse, sources, mixed, *keys, *slopes), y))
    return results


def _expansion(y: Tensor, slopes: list[Tensor], steps: list[Tensor], inverse: Tensor) -> Tensor:
    if not slopes:
        return spread(y, inverse)
    table = _as_table(y)
    wide = accumulation_dtype(table.dtype)
    fall: Any = 0.0  # Zeros subtracted from 0.0 leave 0.0, and subtracting that keeps any -0.0.
    for slope, step in zip(slopes, steps, strict=True):
        lifted, step = spread(slope, inverse).to(wide), step.to(wide)
        if has_zeros(slope):
            flat = lifted == 0
            fall = fall - _Shield.apply(lifted * _Shield.apply(step.expand_as(flat), flat), flat)
        else:
            fall = fall - lifted * step
    return _from_table(spread(table, inverse) - fall.to(table.dtype), y)


class _Lift(torch.autograd.Function):
    """`table[inverse]` as a function of the keys, where `table` was computed from `sources`.

    The operands are the keys and then, if they are known, the slopes. `mixed` says that `table`
    also depends on other tensors that require grad. The backward pass lifts the slopes in turn.
    """

    @staticmethod
    def forward(table: Tensor, inverse: Tensor, *_: Any) -> Tensor:
        return take_rows(table, inverse).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        table, inverse, ctx.sources, ctx.mixed, *operands = inputs
        ctx.save_for_backward(table, inverse, *operands)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        table, inverse, *operands = ctx.saved_tensors
        keys, known = operands[: len(ctx.sources)], operands[len(ctx.sources) :]
        create_graph, slopes = torch.is_grad_enabled(), known
        if not known or (create_graph and not ctx.mixed):
            slopes = find_slopes(table, ctx.sources, create_graph)

        for_keys, shielded = [], []
        for key, slope in zip(keys, slopes, strict=True):
            if create_graph and slope.requires_grad:
                lifted = _Lift.apply(slope, inverse, ctx.sources, ctx.mixed, *keys)
            else:
                lifted = take_rows(slope, inverse)
            wide = accumulation_dtype(torch.promote_types(cotangent.dtype, key.dtype))
            shielded.append(_shielded(cotangent, lifted == 0) if has_zeros(slope) else cotangent)
            terms = shielded[-1].to(wide) * lifted.to(wide)
            for_keys.append(terms.squeeze(1) if terms.shape[1] == 1 else terms.sum(1))

        for_table = collect(cotangent, inverse, len(table)) if ctx.mixed else None
        for_slopes: list[Tensor | None] = [None] * len(known)
        if for_table is not None and create_graph:
            # The other tensors' gradients come from the table's graph, which knows nothing of keys.
            steps = [_Step.apply(key)[:, None] for key in keys]
            if known:
                products = [v * step for v, step in zip(shielded, steps, strict=True)]
                for_slopes = [collect(product, inverse, len(table)) for product in products]
            else:
                for_table = for_table + NoDerivative.apply(sum(x.sum() for x in steps), _TOO_DEEP)
        return for_table, None, None, None, *for_keys, *for_slopes

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[Any, ...], table: Tensor, inverse: Tensor, *rest: Any
    ) -> tuple[Tensor, int]:
        sources, mixed, *operands = rest
        keys, slopes = operands[: len(sources)], operands[len(sources) :]
        inverse, *keys = [
            batch_first(x, dim, info.batch_size).flatten()
            for x, dim in zip([inverse, *keys], [in_dims[1], *in_dims[4:]], strict=False)
        ]
        lifted = _Lift.apply(table, inverse, sources, mixed, *keys, *slopes)
        return lifted.unflatten(0, (info.batch_size, -1)), 0


class _Step(torch.autograd.Function):
    """`x - x.detach()`, but zero at `inf` and `nan` too, and good for one derivative only."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return torch.zeros_like(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return cotangent + NoDerivative.apply(*ctx.saved_tensors, _TOO_DEEP)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        with forward_grad_enabled():
            return tangent.clone()


class _Shield(torch.autograd.Function):
    """A copy of `x` whose tangents and cotangents are `_shielded`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, flat: Tensor) -> Tensor:
        return torch.where(flat, x, x)  # batched wherever `flat` is, as its derivatives are

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return _shielded(cotangent, *ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        with forward_grad_enabled():
            return _shielded(tangent, *ctx.saved_tensors)


def _shielded(vector: Tensor, flat: Tensor) -> Tensor:
    """`vector` without its `inf` and `nan` where the slope is 0.

    `relu`, `clamp` and `where` stop those, and a product with the slope would give NaN.
    """
    return torch.where(flat & ~vector.isfinite(), 0, vector)


def _varies(y: Tensor) -> bool:
    return is_inexact(y.dtype) and y.numel() > 0 and y.requires_grad


def _as_table(y: Tensor) -> Tensor:
    """`[U, ...]` as a real `[U, m]`."""
    real = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
    return real.reshape(len(y), math.prod(real.shape[1:]))


def _from_table(table: Tensor, like: Tensor) -> Tensor:
    shape = (len(table), *like.shape[1:])
    if like.is_complex():
        return torch.complex(*table.reshape(*shape, 2).unbind(-1))
    return table.reshape(shape)
