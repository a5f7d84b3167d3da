"""Reductions with a backward rule of their own, whose kernels may look at values.

An eager call runs a rule as an autograd Function, and a compiled one as an opaque operator.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from functx._core.opaque import define_opaque
from functx._torch.questions import only_autograd
from functx._torch.running import is_traced

if TYPE_CHECKING:
    from functx._segments.segments import Segments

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
        value: Callable[[Tensor, "Segments"], Tensor],
        vjp: Callable[..., Tensor],
        reads: str = "",
        keep: Callable[..., tuple[Tensor | None, ...]] = lambda _, *read: read,
        per_entry: bool = False,
    ) -> None:
        self.name, self.value, self.vjp, self.keep = name, value, vjp, keep
        self.reads, self.per_entry = reads, per_entry
        _RULES[name] = self

    def apply(self, x: Tensor, segments: "Segments") -> Tensor:
        if torch.compiler.is_compiling():
            extent = segments.length() if self.per_entry else segments.size
            return torch.ops.functx.segments(x, self.name, extent, *segments[:4])
        if not x.requires_grad:
            return self.value(x, segments)
        if not torch.is_grad_enabled():
            return self.value(x.detach(), segments)
        return _Eager.apply(x, self, segments)

    def read(self, x: Tensor, y: Tensor) -> list[Tensor]:
        return [x if name == "x" else y for name in self.reads]


def _segments(*fields: Any) -> "Segments":
    from functx._segments.segments import Segments  # which defines two rules

    return Segments(*fields)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rule: Rule, segments: "Segments") -> Tensor:
        y = rule.value(x.detach(), segments)
        ctx.save_for_backward(segments.ids, *rule.keep(segments, *rule.read(x, y)))
        ctx.rule, ctx.layout = rule, segments[1:4]
        return y

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        ids, *kept = ctx.saved_tensors
        segments = _segments(ids, *ctx.layout, only_autograd(cotangent))
        return ctx.rule.vjp(cotangent, segments, *kept), None, None


def _value(x: Tensor, name: str, _: int, *fields: Any) -> Tensor:
    return _RULES[name].value(x.detach(), _segments(*fields, True))


def _vjp(cotangent: Tensor, name: str, _: int, read: list[Tensor], *fields: Any) -> Tensor:
    rule, segments = _RULES[name], _segments(*fields, only_autograd(cotangent))
    with torch.no_grad():
        kept = rule.keep(_segments(*fields, True), *read)
    return rule.vjp(cotangent, segments, *kept)


def _shape(x: Tensor, _: str, extent: int, *rest: Any) -> list[int]:
    return _segments(*rest[-4:], True).shape(x, extent)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.name, _, ids, *ctx.layout = inputs
    ctx.extent = x.shape[ctx.layout[1]]
    ctx.save_for_backward(ids, *_RULES[ctx.name].read(x, output))


def _backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    ids, *read = ctx.saved_tensors
    vjp = torch.ops.functx.segments_vjp if is_traced() else _vjp
    return vjp(cotangent, ctx.name, ctx.extent, read, ids, *ctx.layout), *[None] * 6


_FIELDS = "Tensor ids, SymInt size, int dim, str complaint) -> Tensor"
_HEAD = "(Tensor x, str rule, SymInt extent,"
define_opaque(f"segments{_HEAD} {_FIELDS}", _value, _shape, _backward, _setup_context)
define_opaque(f"segments_vjp{_HEAD} Tensor[] read, {_FIELDS}", _vjp, _shape)
