"""Reductions with a backward rule of their own, whose kernels may look at values.

An eager call runs a rule as an autograd Function, and a compiled one as an opaque operator.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from functx._core.opaque import define_opaque
from functx._segments.segments import Segments
from functx._torch.questions import can_read_values, only_autograd

_RULES: dict[str, "Rule"] = {}


@dataclass
class Rule:
    """A function `y = value(x, segments)` with its derivative `vjp(cotangent, segments, *kept)`."""

    name: str  # how a compiled graph refers to it
    value: Callable[[Tensor, Segments], Tensor]
    vjp: Callable[..., Tensor]  # in differentiable operations
    reads: str = ""  # which of "x" and "y" the derivative depends on
    # Turns `segments` and those tensors into what is kept. It may look at their values.
    keep: Callable[..., tuple[Tensor | None, ...]] = lambda segments, *read: read
    per_entry: bool = False  # whether `y` has a value for each entry, and not for each segment

    def __post_init__(self) -> None:
        _RULES[self.name] = self

    def apply(self, x: Tensor, segments: Segments) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.functx.segments(x, self.name, *segments[:3], *segments.names)
        if x.requires_grad and torch.is_grad_enabled():
            return _Eager.apply(x, self, segments)
        return self.value(x, segments)

    def read(self, x: Tensor, y: Tensor) -> list[Tensor]:
        return [x if name == "x" else y for name in self.reads]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rule: Rule, segments: Segments) -> Tensor:
        y = rule.value(x, segments)
        ctx.save_for_backward(segments.ids, *rule.keep(segments, *rule.read(x, y)))
        ctx.rule, ctx.size_and_dim = rule, segments[1:3]
        return y

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        (ids, *kept), (size, dim) = ctx.saved_tensors, ctx.size_and_dim
        segments = Segments(ids, size, dim, only_autograd(cotangent))
        return ctx.rule.vjp(cotangent, segments, *kept), None, None


def _value(x: Tensor, rule: str, ids: Tensor, size: int, dim: int, *names: Any) -> Tensor:
    return _RULES[rule].value(x.detach(), Segments(ids, size, dim, True, names))


def _value_shape(x: Tensor, rule: str, ids: Tensor, size: int, dim: int, *_: Any) -> list[int]:
    return list(x.shape) if _RULES[rule].per_entry else Segments(ids, size, dim).shape(x, size)


def _vjp(cotangent: Tensor, rule: str, ids: Tensor, size: int, dim: int, read: Any) -> Tensor:
    with torch.no_grad():
        kept = _RULES[rule].keep(Segments(ids, size, dim, True), *read)
    return _RULES[rule].vjp(cotangent, Segments(ids, size, dim, only_autograd(cotangent)), *kept)


def _vjp_shape(cotangent: Tensor, _: str, ids: Tensor, size: int, dim: int, __: Any) -> list[int]:
    segments = Segments(ids, size, dim)
    return segments.shape(cotangent, segments.length())


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.rule, ids, ctx.size, ctx.dim = inputs[:5]
    ctx.save_for_backward(ids, *_RULES[ctx.rule].read(x, output))


def _backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    ids, *read = ctx.saved_tensors
    vjp = _vjp if can_read_values() else torch.ops.functx.segments_vjp  # which has no derivative
    return vjp(cotangent, ctx.rule, ids, ctx.size, ctx.dim, read), *[None] * 6


_SHARED = "Tensor x, str rule, Tensor ids, SymInt size, int dim"
_SCHEMA = f"segments({_SHARED}, str ids_name, str size_name) -> Tensor"
define_opaque(_SCHEMA, _value, _value_shape, _backward, _setup_context)
define_opaque(f"segments_vjp({_SHARED}, Tensor[] read) -> Tensor", _vjp, _vjp_shape)
