"""Eigenvalues and singular values that repeat, to rounding.

Their vectors have no derivative. `V f(w) Vᴴ` has one, but it cannot be had from the cotangents of
`w` and `V`. So a derivative raises if it needs those vectors: the first of such a vector, the
second of its value or of another vector, and the third of another value. On the long side of a
matrix that is not square, the further columns of a full matrix count as vectors of the value zero.
"""

import math
from typing import Any

import torch
from torch import Tensor

from functx._portable.followers import Follower, follows
from functx._portable.operators.eigenvalues import repeats, rounding_of
from functx._portable.special.memory import Memory
from functx._portable.special.missing import missing, odd_weights, probe_of, refuse_ahead
from functx._portable.special.steps import FILLS, MOVES, Call, call_of, is_floating
from functx._portable.whole import apply_whole, kept_whole, refuses_functions
from functx._torch.calls import CallHandler
from functx._torch.questions import anywhere, can_read_values, may_be_differentiated
from functx._torch.running import in_forward_ad
from functx._torch.spellings import spellings
from functx._torch.watched import may_be_set

_VECTORS = (
    "a derivative is taken of eigenvectors or singular vectors whose values repeat, to rounding, "
    "or of several further columns of a full matrix, so that it does not exist; slice out the "
    "vectors of the distinct values first, or spell the matrix function without vectors, as by "
    "matrix_exp, solve or pinv"
)
_VALUES = (
    "a higher derivative is taken through eigenvalues or singular values that repeat, to rounding, "
    "and it needs that of their vectors, which does not exist; spell the function without the "
    "decomposition, as by the trace of a power, logdet or matrix_exp"
)
_NAMES = ["svd", *(f"linalg_{n}" for n in ("eig", "eigh", "eigvals", "eigvalsh", "svd", "svdvals"))]
_FUNCTIONS = {func: None for name in _NAMES for func in spellings(name)}  # a set that compiles
_OF_VALUES = ("nuclear_norm", "linalg_norm", "linalg_matrix_norm", "linalg_cond")


@kept_whole
class _Undefined(torch.autograd.Function):
    """Zeros to add to the values and the vectors, each shaped like its mask of the repeated.

    The cotangent of a value counts only if the vectors have one, since that of `V f(w) Vᴴ` is zero
    wherever `f` is. A forward pass cannot know whether the vectors will be used, and gives NaN.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(probe: Tensor, *masks: Tensor) -> tuple[Tensor, ...]:
        return tuple([torch.zeros_like(mask, dtype=probe.dtype) for mask in masks])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.ndim = inputs[0].ndim
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        pairs = [
            (g, mask) for g, mask in zip(grads, ctx.saved_tensors, strict=True) if g is not None
        ]
        terms = [
            missing(_VECTORS, g, mask) for g, mask in pairs if any(g is not None for g in grads[1:])
        ]
        total = sum(term.flatten(ctx.ndim).sum(-1) for term in terms) if terms else None
        return total, *[None] * len(grads)

    @staticmethod
    def jvp(ctx: Any, change: Tensor, *_: Any) -> Any:
        values, *vectors = ctx.saved_tensors
        moved = [mask & (change[..., None, None] != 0) for mask in vectors]
        zero = torch.zeros((), dtype=change.dtype, device=change.device)
        return torch.zeros_like(values, dtype=zero.dtype), *[
            torch.where(m, math.nan, zero) for m in moved
        ]


@follows(*_FUNCTIONS, *[func for name in _OF_VALUES for func in spellings(name)])
class Repeated(Follower):
    """Guards each decomposition. In forward mode it raises where undefined vectors are used."""

    def __init__(self) -> None:
        self.probes: Memory[Tensor] = Memory()
        self.further: Memory[tuple[Tensor, Tensor]] = Memory()  # each unguarded, and their mask

    @staticmethod
    def starts_at(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """At any decomposition, or a norm or a condition number that is made of singular values."""
        return func in _FUNCTIONS or _order_of(call_of(func, args, kwargs)) is not None

    def is_idle(self) -> bool:
        """If no undefined vectors have a tangent, or may yet be sliced off."""
        return not (self.probes.is_used or self.further.is_used)

    def run(
        self, proceed: CallHandler, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make the call."""
        call = call_of(func, args, kwargs)
        known, result = self.probes.recall(call.slots), proceed(func, args, kwargs)
        order = _order_of(call)
        if (func in _FUNCTIONS or order is not None) and "out" not in kwargs:
            A = call.slots[call.first]
            if not (is_floating(A) and may_be_differentiated(A) and A.numel()):
                return result
            if func in _FUNCTIONS:
                return self._guarded(call.name, A, result)
            A = A.to(torch.promote_types(A.dtype, result.dtype)).movedim(_dims_of(call), (-2, -1))
            values = proceed(torch.linalg.svdvals, (A,), {})
            if call.name != "linalg_cond" and order != "nuc":
                used = values == (values.amax if order == 2 else values.amin)(-1, True)
            else:
                used = torch.ones_like(values, dtype=torch.bool)
            values = self._guarded("linalg_svdvals", A, values, used)
            return _reduced(call, order, values).reshape(result.shape)
        is_move = call.name in (*MOVES, "mH", "conj")
        if is_move and (full := self.further.recall(call.slots).get(call.first)) is not None:
            result = self._sliced(proceed, call, result, *full)
        if known and is_floating(result) and may_be_differentiated(result):
            if is_move and call.first in known:
                self.probes.note(result, call.moved(proceed, known[call.first]))
                return result
            for probe in known.values():
                missing(_VECTORS, probe)
        return result

    def _sliced(
        self, proceed: CallHandler, call: Call, result: Tensor, plain: Tensor, mask: Tensor
    ) -> Tensor:
        """Without the further columns, their guard goes. It would refuse a second backward pass."""
        if call.name in FILLS or call.in_place or not can_read_values(mask):
            return result
        plain, mask = call.moved(proceed, plain), call.moved(proceed, mask)
        if not anywhere(mask):
            return plain
        self.further.note(result, (plain, mask))
        return result

    def _guarded(self, name: str, A: Tensor, result: Any, used: Tensor | None = None) -> Any:
        parts = [result] if isinstance(result, Tensor) else list(result)
        at = 1 if name.endswith("svd") else 0
        values, masks, further = parts[at], {}, {}
        own = equal = repeats(values)
        if A.shape[-2] != A.shape[-1]:  # A value that is zero only to rounding cancels out.
            own = equal | (values == 0)
        for i, x in enumerate(parts):
            if i != at and may_be_differentiated(x):
                dim = -2 if name == "linalg_svd" and i == 2 else -1
                masks[i] = _undetermined(equal, values, x, dim)
                if x.shape[dim] > values.shape[-1] + 1:
                    beyond = torch.arange(x.shape[dim], device=x.device) >= values.shape[-1]
                    further[i] = beyond.unsqueeze(-3 - dim).expand(x.shape)
        flags = [own, *masks.values(), *further.values()]
        if not any(map(may_be_set, flags)):
            return result
        if refuses_functions():
            if any(not can_read_values(x) or anywhere(x) for x in flags):
                refuse_ahead(*((_VECTORS, A, 1) if len(parts) > 1 else (_VALUES, A, 2)))
            return result
        entries = A.flatten(-2)  # The compiler fails on `mul` under two forward passes.
        probe = probe_of(entries @ odd_weights(entries), []).to(A.real.dtype)
        each, every = (torch.where(x, probe[..., None], 0) for x in (own, own.any(-1, True)))
        each = each if used is None else torch.where(used, each, 0)
        parts[at] = values + missing(_VALUES, each, each) + missing(_VALUES, every, every, every)

        if masks:
            spread = [mask.expand(parts[i].shape) for i, mask in masks.items()]
            zeros = apply_whole("_Undefined", probe, equal, *spread)
            parts[at] = parts[at] + zeros[0]
            higher = missing(_VALUES, every[..., None, :1], every[..., None, :1])
            for i, mask, zero in zip(masks, spread, zeros[1:], strict=True):
                parts[i] = parts[i] + higher + zero
                if i in further:
                    plain, mask = parts[i], mask | further[i]
                    none = torch.zeros_like(equal)
                    parts[i] = plain + apply_whole("_Undefined", probe, none, further[i])[1]
                    self.further.note(parts[i], (plain, further[i]))
                if in_forward_ad():
                    self.probes.note(parts[i], torch.where(mask, probe[..., None, None], 0))
        return parts[0] if isinstance(result, Tensor) else type(result)(parts)


def _dims_of(call: Call) -> tuple[int, ...]:
    given = call.slots.get("dim", call.slots.get(1 if call.name == "nuclear_norm" else 2))
    if isinstance(given, tuple | list):
        return tuple(given)
    is_vector = call.name == "linalg_norm" and (
        given is not None or call.slots[call.first].ndim != 2
    )
    return (-1,) if is_vector else (-2, -1)


def _order_of(call: Call) -> Any:
    """That of a norm or a condition number, if it is made of singular values."""
    if call.name not in _OF_VALUES or len(_dims_of(call)) != 2:
        return None
    order = call.slots.get("ord", call.slots.get("p", call.slots.get(1)))
    if call.name == "nuclear_norm" or isinstance(order, str):
        return None if order == "fro" else "nuc"
    order = 2 if order is None and call.name == "linalg_cond" else order
    return order if order in (2, -2) else None


def _reduced(call: Call, order: Any, values: Tensor) -> Tensor:
    if call.name != "linalg_cond":
        return (
            values.sum(-1) if order == "nuc" else values.amax(-1) if order == 2 else values.amin(-1)
        )
    if order == "nuc":
        return values.sum(-1) * values.reciprocal().sum(-1)
    return values[..., 0] / values[..., -1] if order == 2 else values[..., -1] / values[..., 0]


def _undetermined(flags: Tensor, values: Tensor, vectors: Tensor, dim: int) -> Tensor:
    """Which of the `vectors` along `dim` are, given the `flags` of the values that repeat."""
    if vectors.shape[-3 - dim] > values.shape[-1]:
        zero, more = values.detach() <= rounding_of(values), vectors.shape[dim] - values.shape[-1]
        flags = torch.cat([flags | zero, zero.any(-1, True).expand(*zero.shape[:-1], more)], -1)
    return flags.unsqueeze(-3 - dim)
