"""Eigenvalues and singular values that repeat, to rounding.

Their vectors have no derivative. `V f(w) Vᴴ` has one, but it cannot be had from the cotangents of
`w` and `V`. So a derivative raises if it needs those vectors: the first of such a vector, the
second of its value or of another vector, and the third of another value.
"""

import math
from typing import Any

import torch
from torch import Tensor

from functx._portable.followers import Follower, follows
from functx._portable.operators.eigenvalues import repeats
from functx._portable.special.memory import Memory
from functx._portable.special.missing import missing, odd_weights, probe_of, refuse_ahead
from functx._portable.special.steps import MOVES, Call, call_of, is_floating
from functx._portable.whole import apply_whole, kept_whole, refuses_functions
from functx._torch.calls import CallHandler
from functx._torch.questions import anywhere, can_read_values, may_be_differentiated
from functx._torch.running import in_forward_ad
from functx._torch.spellings import spellings
from functx._torch.watched import may_be_set

_VECTORS = (
    "a derivative is taken of eigenvectors or singular vectors whose values repeat, to rounding, "
    "so that it does not exist; slice out the vectors of the distinct values first, or spell the "
    "matrix function without vectors, as by matrix_exp, solve or pinv"
)
_VALUES = (
    "a higher derivative is taken through eigenvalues or singular values that repeat, to rounding, "
    "and it needs that of their vectors, which does not exist; spell the function without the "
    "decomposition, as by the trace of a power, logdet or matrix_exp"
)
_NAMES = ["svd", *(f"linalg_{n}" for n in ("eig", "eigh", "eigvals", "eigvalsh", "svd", "svdvals"))]
_FUNCTIONS = {func: None for name in _NAMES for func in spellings(name)}  # a set that compiles
_NORMS = [
    f for name in ("nuclear_norm", "linalg_norm", "linalg_matrix_norm") for f in spellings(name)
]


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


@follows(*_FUNCTIONS, *_NORMS)
class Repeated(Follower):
    """Guards each decomposition. In forward mode it raises where undefined vectors are used."""

    def __init__(self) -> None:
        self.probes: Memory[Tensor] = Memory()

    @staticmethod
    def starts_at(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """At any decomposition, or a nuclear norm."""
        return func in _FUNCTIONS or _is_nuclear(call_of(func, args, kwargs))

    def is_idle(self) -> bool:
        """If no undefined vectors have a tangent."""
        return not self.probes.is_used

    def run(
        self, proceed: CallHandler, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make the call."""
        call = call_of(func, args, kwargs)
        known, result = self.probes.recall(call.slots), proceed(func, args, kwargs)
        if (func in _FUNCTIONS or _is_nuclear(call)) and "out" not in kwargs:
            A = call.slots[call.first]
            if not (is_floating(A) and may_be_differentiated(A)):
                return result
            if func in _FUNCTIONS:
                return self._guarded(call.name, A, result)
            dims = next((x for x in call.slots.values() if isinstance(x, tuple | list)), (-2, -1))
            A = A.movedim(tuple(dims), (-2, -1))
            values = torch.linalg.svdvals(A.detach())
            zeros = self._guarded("linalg_svdvals", A, values) - values
            return result + zeros.sum(-1).reshape(result.shape)
        if known and is_floating(result) and may_be_differentiated(result):
            if call.name in (*MOVES, "mH", "conj") and call.first in known:
                self.probes.note(result, call.moved(proceed, known[call.first]))
                return result
            for probe in known.values():
                missing(_VECTORS, probe)
        return result

    def _guarded(self, name: str, A: Tensor, result: Any) -> Any:
        parts = [result] if isinstance(result, Tensor) else list(result)
        at = 1 if name.endswith("svd") else 0
        values = parts[at]
        if not may_be_set(own := repeats(values)):
            return result
        if refuses_functions():
            if not can_read_values(own) or anywhere(own):
                refuse_ahead(*((_VECTORS, A, 1) if len(parts) > 1 else (_VALUES, A, 2)))
            return result
        entries = A.flatten(-2)  # The compiler fails on `mul` under two forward passes.
        probe = probe_of(entries @ odd_weights(entries), []).to(A.real.dtype)
        each, every = (torch.where(x, probe[..., None], 0) for x in (own, own.any(-1, True)))
        parts[at] = values + missing(_VALUES, each, each) + missing(_VALUES, every, every, every)

        columns = [i for i, x in enumerate(parts) if i != at and may_be_differentiated(x)]
        masks = [_of_columns(own, parts[i], name == "linalg_svd" and i == 2) for i in columns]
        if columns:
            zeros = apply_whole("_Undefined", probe, own, *masks)
            parts[at] = parts[at] + zeros[0]
            higher = missing(_VALUES, every[..., None, :1], every[..., None, :1])
            for i, mask, zero in zip(columns, masks, zeros[1:], strict=True):
                parts[i] = parts[i] + higher + zero
                if in_forward_ad():
                    self.probes.note(parts[i], torch.where(mask, probe[..., None, None], 0))
        return parts[0] if isinstance(result, Tensor) else type(result)(parts)


def _is_nuclear(call: Call) -> bool:
    orders = [x for x in call.slots.values() if isinstance(x, str)]
    return call.name == "nuclear_norm" or (call.name.startswith("linalg") and orders == ["nuc"])


def _of_columns(flags: Tensor, vectors: Tensor, transposed: bool) -> Tensor:
    """A flag for each of the first vectors, spread over its entries."""
    count = vectors.shape[-2 if transposed else -1]
    flags = torch.nn.functional.pad(flags, (0, count - flags.shape[-1]))
    return flags.unsqueeze(-1 if transposed else -2).expand(vectors.shape)
