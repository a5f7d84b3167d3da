"""Reductions with a backward rule of their own, whose kernels may look at values.

An eager call runs a rule as an autograd Function, and a compiled one as an opaque operator.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functx._core.opaque import define_opaque
from functx._segments.segments import Segments
from functx._torch.questions import only_autograd
from functx._torch.running import is_traced

_RULES: dict[str, "Rule"] = {}


class Rule:
    """A function `y = value(x, segments)`, which may write in place, with its derivative.

    Args:
        name: How a compiled graph refers to it.
        value: It gets `x` detached.
        vjp: `vjp(cotangent, segments, *kept)`, in differentiable operations.
        reads: Which of "x" and "y" the derivative depends on. By default, those are what is kept.
        keep: Turns `segments` and those tensors into what is kept. It may look at their values.
        per_entry: Whether `y` has a value for each entry, and not for each segment.
    """

    def __init__(
        self,
        name: str,
        value: Callable[[Tensor, Segments], Tensor],
        vjp: Callable[..., Tensor],
        reads: str = "",
        keep: Callable[..., tuple[Tensor | None, ...]] = lambda _, *read: read,
        per_entry: bool = False,
    ) -> None:
        self.name, self.value, self.vjp, self.keep = name, value, vjp, keep
        self.reads, self.per_entry = reads, per_entry
        _RULES[name] = self

    def apply(self, x: Tensor, segments: Segments) -> Tensor:
        if torch.compiler.is_compiling():
            extent = segments.length() if self.per_entry else segments.size
            return torch.ops.functx.segment_rule(x, self.name, extent, *segments[:4])
        if not x.requires_grad:
            return self.value(x, segments)
        if not torch.is_grad_enabled():
            return self.value(x.detach(), segments)
        return _Eager.apply(x, self, segments)

    def read(self, x: Tensor, y: Tensor) -> list[Tensor]:
        return [x if name == "x" else y for name in self.reads]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rule: Rule, segments: Segments) -> Tensor:
        y = rule.value(x.detach(), segments)
        ctx.save_for_backward(segments.ids, *rule.keep(segments, *rule.read(x, y)))
        ctx.rule, ctx.size, ctx.dim = rule, segments.size, segments.dim
        return y

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        ids, *kept = ctx.saved_tensors
        segments = Segments(ids, ctx.size, ctx.dim, by_rules=only_autograd(cotangent))
        return ctx.rule.vjp(cotangent, segments, *kept), None, None


# The operators' arguments: a tensor, the rule's name, the result's extent along `dim`, `Segments`.


def _value(
    x: Tensor, name: str, _: int, ids: Tensor, size: int, dim: int, complaint: str
) -> Tensor:
    return _RULES[name].value(x.detach(), Segments(ids, size, dim, complaint, by_rules=True))


def _vjp(
    cotangent: Tensor, name: str, _: int, ids: Tensor, size: int, dim: int, read: list[Tensor]
) -> Tensor:
    with torch.no_grad():
        kept = _RULES[name].keep(Segments(ids, size, dim, by_rules=True), *read)
    segments = Segments(ids, size, dim, by_rules=only_autograd(cotangent))
    return _RULES[name].vjp(cotangent, segments, *kept)


def _shape(x: Tensor, _: str, extent: int, ids: Tensor, size: int, dim: int, __: Any) -> list[int]:
    return Segments(ids, size, dim).shape(x, extent)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.name, _, ids, ctx.size, ctx.dim, _ = inputs
    ctx.extent = x.shape[ctx.dim]
    ctx.save_for_backward(ids, *_RULES[ctx.name].read(x, output))


def _backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    ids, *read = ctx.saved_tensors
    vjp = (
        torch.ops.functx.segment_rule_vjp if is_traced() else _vjp
    )  # The second is differentiable.
    return vjp(cotangent, ctx.name, ctx.extent, ids, ctx.size, ctx.dim, read), *[None] * 6


_SHARED = "Tensor x, str rule, SymInt extent, Tensor ids, SymInt size, int dim"
define_opaque(
    f"segment_rule({_SHARED}, str complaint) -> Tensor", _value, _shape, _backward, _setup_context
)
define_opaque(f"segment_rule_vjp({_SHARED}, Tensor[] read) -> Tensor", _vjp, _shape)
