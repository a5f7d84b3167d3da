"""Products with a Jacobian in which the zeros of the seed are structural, so that 0 × NaN is 0.

A seed is 0 at the outputs or inputs that are not asked for, and torch multiplies those zeros by
their slopes all the same. Not every 0 may absorb a NaN, though: `cos(sqrt(x))` has slope -1/2 at 0,
where its backward pass meets 0 × inf too. So an entry of a cotangent or tangent is *dead* only if
no term leads to it from a nonzero entry of the seed. A dead entry is kept as +0.0 and a live zero
as -0.0, so the mark follows every view and needs no memory.

This runs each operator several times. Take the ordinary product first, and ask `is_spoiled`.
"""

import cmath
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from functx._core.dtypes import accumulation_dtype, is_inexact
from functx._torch.calls import map_tensors, tensors_in
from functx._torch.graph import made_since, nodes_below, nodes_so_far
from functx._torch.hooks import intercept_this_step
from functx._torch.intercepting import handlers, intercepting
from functx._torch.operators import Operator, name_of, pure_form_of, written_arguments
from functx._torch.running import in_forward_ad, is_functionalized, outside_transforms
from functx._torch.wrappers import layers, whole_batch

_T = TypeVar("_T")

# The memory of the tensors that come from a seed, in which a zero's sign is a mark.
_MARKED: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()

# Each entry of the result is a sum of products, with a factor from each operand.
_SUMS_OF_PRODUCTS = {
    f"aten::{name}"
    for name in """
        addmm bmm convolution convolution_backward dot mm mv native_batch_norm_backward
        native_group_norm_backward native_layer_norm_backward
    """.split()  # noqa: SIM905
}
_PRODUCTS = {"aten::div", "aten::mul", *_SUMS_OF_PRODUCTS}


def is_spoiled(products: Sequence[Tensor]) -> bool:
    """Whether any example of `products` holds a NaN or an infinity.

    One seed's product tells for all: a slope that makes NaN of a 0 makes nothing else finite.
    """
    # Not `whole_batch`, whose order of dims a sum does not need, at a tenth of a small Jacobian.
    unwrap = whole_batch if is_functionalized() else torch.func.debug_unwrap
    wholes = [unwrap(x) for x in products]
    with outside_transforms():
        totals = [x.detach().sum(dtype=accumulation_dtype(x.dtype)) for x in wholes]
        return bool(totals) and not cmath.isfinite(reduce(_add, totals).item())


def _add(a: Tensor, b: Tensor) -> Tensor:
    return a + b.to(a.device)


def with_structural_zeros(
    product: Callable[[list[Tensor]], _T], points: Sequence[Tensor]
) -> Callable[[list[Tensor]], _T]:
    """`product`, in which no NaN or infinity spreads from a zero of its seeds.

    It is a vjp with cotangents of `points`, or a jvp with tangents of them.
    """

    def exact(seeds: list[Tensor]) -> _T:
        seeds = [_as_seed(x) for x in seeds]
        with nullcontext() if _marking in handlers() else intercepting(_marking):
            if in_forward_ad():  # torch would fill in unmarked zeros for a seed's own tangent.
                ones = [torch.where(x.new_zeros((), dtype=torch.bool), x, 1) for x in points]
                seeds = [seed * one for seed, one in zip(seeds, ones, strict=True)]
            with torch.autograd.set_multithreading_enabled(False):  # Each thread counts its nodes.
                return product(seeds)

    return exact


def keep_zeros_structural(results: Sequence[Tensor | None], start: int) -> None:
    """Have later backward passes from `results` do so too, in the nodes made since `start`."""
    starts = {threading.get_ident(): start}  # A device's backward pass has a thread of its own.

    def before(cotangents: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        starts.setdefault(threading.get_ident(), nodes_so_far())
        if _marking not in handlers():
            intercept_this_step(_marking)
        return tuple([None if x is None else _as_live(x) for x in cotangents])

    def after(gradients: Sequence[Tensor | None], _: Any) -> None:
        keep_zeros_structural(gradients, starts[threading.get_ident()])

    def is_new(node: Any) -> bool:
        return made_since(node, start) and __name__ not in node.metadata

    tensors = [x for x in results if x is not None]
    views = [view for x in tensors for _, view in layers(x)]
    roots = [x.grad_fn for x in [*views, *map(torch.func.debug_unwrap, tensors)]]
    for node in list(filter(is_new, nodes_below(roots, through=is_new))):
        node.metadata[__name__] = True  # type: ignore[index]
        node.register_prehook(before)
        node.register_hook(after)


def _as_live(cotangent: Tensor) -> Tensor:
    """The zeros of a cotangent from outside may be live. A product marks its tangent too."""
    if not _is_inexact_tensor(cotangent) or _is_marked(torch.func.debug_unwrap(cotangent)):
        return cotangent
    return cotangent * _as_seed(torch.ones((), dtype=cotangent.dtype, device=cotangent.device))


def _as_seed(x: Tensor) -> Tensor:
    x = x + 0.0  # a copy, in which every zero is +0.0
    _MARKED.add(torch.func.debug_unwrap(x).untyped_storage())
    return x


def _marking(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `op`, and mark its results if an operand comes from a seed."""
    operands, written = _inexact_tensors(args), written_arguments(op)
    is_real_view = op.is_view and not any(x.is_complex() for x in operands)
    if is_real_view or torch.Tag.inplace_view in op.tags or not any(map(_is_marked, operands)):
        return op(*args, **kwargs)
    pure, facts = pure_form_of(op) if written else op, []
    if pure and not (op.is_view or torch.Tag.nondeterministic_seeded in op.tags):
        facts = _foreseen(pure, args, {k: x for k, x in kwargs.items() if k not in written})
    result = op(*args, **kwargs)
    results = _inexact_tensors([result])
    for y in results:
        _mark(y)
    for y, (live, mended) in zip(results, facts, strict=False):
        if mended is not None:
            _mark(y.copy_(torch.where(y.isnan(), mended, y)))
        y.masked_fill_(~live & (y.isnan() | (y == 0)), 0.0)
    return result


def _foreseen(
    op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[tuple[Tensor, Tensor | None]]:
    """For each result, where it is live, and what to put for a NaN that only dead terms cause."""
    name = name_of(op)
    divides = name == "aten::div" and _is_inexact_tensor(args[0]) and isinstance(args[1], Tensor)
    if divides and not is_inexact(args[1].dtype):  # A count may be 0 too.
        args = args[0], args[1].to(args[0].dtype)
    operands = _inexact_tensors(args)

    def on(stand_ins: list[Tensor]) -> list[Tensor]:
        return _inexact_tensors([op(*_replaced(args, iter(stand_ins)), **kwargs)])

    bad = [~x.isfinite() for x in operands]
    if divides:
        bad[1] |= operands[1] == 0
    tame = [x.masked_fill(own, 0.5) for x, own in zip(operands, bad, strict=True)]
    # A NaN at the live entries, among finite factors, shows all that they reach.
    traced = [
        _at_live(x, math.nan) if _is_marked(x) else finite
        for x, finite in zip(operands, tame, strict=True)
    ]
    live = [y != 0 for y in on(traced)]
    if name in _PRODUCTS and sum(map(_is_marked, operands)) > 1:  # One dead factor is enough.
        live = [own & (y != 0) for own, y in zip(live, on(_probes(operands)), strict=True)]
    if not (name in _SUMS_OF_PRODUCTS and any(own.any() for own in bad)):
        return [(own, None) for own in live]
    # A sum whose live terms have no bad factor stays the same when those factors change.
    probes = _probes(operands)
    changed = [torch.where(own, x * _large(x), x) for x, own in zip(probes, bad, strict=True)]
    return [
        (own, torch.where((y == other) & y.isfinite(), value, math.nan))
        for own, y, other, value in zip(live, on(probes), on(changed), on(tame), strict=True)
    ]


def _mark(y: Tensor) -> None:
    """Count every entry of `y` as live."""
    _MARKED.add(y.untyped_storage())
    if not y.is_complex():
        y.masked_fill_(y == 0, -0.0)


def _is_marked(x: Tensor) -> bool:
    return x.untyped_storage() in _MARKED


def _at_live(x: Tensor, value: float | Tensor) -> Tensor:
    """`value`, with 0 where `x` is dead. A complex number has no sign to tell that by."""
    live = torch.ones_like(x, dtype=torch.bool) if x.is_complex() else (x != 0) | x.signbit()
    return torch.where(live, value, torch.zeros_like(x))


def _probes(operands: list[Tensor]) -> list[Tensor]:
    """Positive numbers that are unlikely to cancel, in the place of all but the dead entries."""
    probes = []
    for at, x in enumerate(operands, 1):
        ramp = torch.linspace(0.5, 1, x.numel(), device=x.device, dtype=torch.float32) / at
        ramp = torch.empty_like(x).copy_(ramp.view(x.shape))
        probes.append(_at_live(x, ramp) if _is_marked(x) else ramp)
    return probes


def _large(x: Tensor) -> float:
    return min(2.0**20, torch.finfo(x.dtype).max ** 0.5)


def _is_inexact_tensor(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and is_inexact(x.dtype)


def _inexact_tensors(tree: Any) -> list[Tensor]:
    return list(filter(_is_inexact_tensor, tensors_in(tree)))


def _replaced(tree: Any, tensors: Any) -> Any:
    """`tree` with the next of `tensors` in the place of each of its `_inexact_tensors`."""
    return map_tensors(lambda x: next(tensors) if _is_inexact_tensor(x) else x, tree)
