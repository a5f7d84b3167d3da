"""Keeping the derivatives of masked samples from a tensor, whose values stay as they are."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from functx._control.forms import beside
from functx._core.dtypes import is_integer
from functx._effects.writes import NORMS
from functx._torch.calls import Calls, map_tensors, tensors_in
from functx._torch.control import may_be_view, writes_to_its_first
from functx._torch.questions import may_be_differentiated
from functx._torch.running import forward_grad_enabled, is_functionalized

_LOOKUPS = ("__getitem__", "embedding", "gather", "index_select", "take", "take_along_dim")


def refuse_write() -> NoReturn:
    """A masked function is about to write to a tensor from outside."""
    raise ValueError(
        "a branch or step that not all samples take writes to a tensor that it did not make, such "
        "as an operand, the carry or a buffer; write to a clone and return that, or write "
        "x = x + 1 for x += 1"
    )


def gated(x: Tensor, live: Tensor) -> Tensor:
    """`where(live, x, x.detach())`, without a copy of `x` for each sample."""
    if x.layout != torch.strided:
        return x
    if is_functionalized():
        return torch.where(live, x, x.detach())
    return _Gate.apply(x, live.reshape([1] * x.ndim))


class _Gate(torch.autograd.Function):
    """`live` has as many dims as `x`."""

    @staticmethod
    def forward(x: Tensor, live: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.saved_tensors[0], cotangent, 0), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        with forward_grad_enabled():
            return _Gate.apply(tangent, ctx.saved_tensors[0])

    @staticmethod
    def vmap(_: Any, in_dims: tuple[int | None, int | None], x: Tensor, live: Tensor) -> Any:
        if in_dims[0] is None:  # Further out, the cotangents of these samples come as their sum.
            return _Gate.apply(x, live.any(in_dims[1])), None
        live = live[None] if in_dims[1] is None else live.movedim(in_dims[1], 0)
        return _Gate.apply(x.movedim(in_dims[0], 0), live), 0


def call_gated(live: Tensor, f: Callable[..., Any], args: Sequence[Any]) -> Any:
    """`f(*args)` in a trace, where no stand-in can be found, as perhaps no sample is `live`.

    Masked samples keep their own values, but look up position 0.
    """
    made: dict[Tensor, bool] = {}  # whether it has memory of its own

    def gate(x: Tensor) -> Tensor:
        if x in made or x.layout != torch.strided or not may_be_differentiated(x):
            return x
        return torch.where(beside(live, x), x, x.detach())

    def in_range(x: Tensor) -> Tensor:
        return x * beside(live, x) if is_integer(x.dtype) else x

    def run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("grad", "requires_grad_", "__set__"):
            return func(*args, **kwargs)
        is_own = not (args and isinstance(args[0], Tensor)) or made.get(args[0], False)
        if not all(made.get(x, False) for x in _written_in_a_trace(name, args, kwargs)):
            refuse_write()
        args, kwargs = map_tensors(gate, args), map_tensors(gate, kwargs)
        if name in _LOOKUPS:
            table = 1 if name == "embedding" else 0
            args = tuple(
                [x if at == table else map_tensors(in_range, x) for at, x in enumerate(args)]
            )
            kwargs = map_tensors(in_range, kwargs)
        result = func(*args, **kwargs)
        for y in tensors_in(result):
            made[y] = is_own or not may_be_view(name)
        return result

    with Calls(run):
        return f(*args)


def _written_in_a_trace(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """`written_by`, whose caches and patterns the compiler cannot follow."""
    if kwargs.get("inplace") or writes_to_its_first(name):
        return tensors_in(args, kwargs)[:1]
    if name in NORMS and len(args) > 5:  # a kernel, which takes weight and bias first
        return tensors_in(args[3:5]) if args[5] else []
    if name in NORMS and kwargs.get("training", kwargs.get("use_input_stats")):
        return tensors_in(args[1:3], kwargs.get("running_mean"))
    return tensors_in(kwargs.get("out") if kwargs.get("max_norm") is None else args[1:2])
