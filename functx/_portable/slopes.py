"""Derivatives for the elementwise functions of `torch.special` that torch takes for constants.

A slope may call the function itself, as Bessel's equation does, so no finite spelling has all the
derivatives. A custom Function works each one out when it is needed, and only then.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from functx._portable.rules import Function, differentiated, replaces
from functx._portable.whole import apply_whole, kept_whole
from functx._torch.functions import without_own_tangent
from functx._torch.running import forward_grad_enabled, running_transforms
from functx._torch.wrappers import derivatives_of

_FUNCTIONS: dict[str, Function] = {}
_SLOPES: dict[str, Function] = {}


def define(name: str, function: Function, slope: Function) -> None:
    """Have `special(name, x, n)` be `function(x, n)`, with the derivative `slope(x, n)`."""
    _FUNCTIONS[name], _SLOPES[name] = function, slope


def has_slope(name: str, slope: Function) -> None:
    """Give `torch.special.<name>(x)` or `(x, n)` the derivative `slope(x)` or `slope(x, n)`."""

    def with_slope(x: Tensor, n: Any = None) -> Any:
        return special(name, x, n.detach() if isinstance(n, Tensor) else n)

    define(name, getattr(torch.special, name), slope)
    operators = getattr(torch.special, name), f"special_{name}"
    replaces(*operators, when=_moves, only=lambda x, n=None: isinstance(x, Tensor))(with_slope)


def _moves(tensors: Sequence[Tensor]) -> bool:
    """Not `differentiated`, which holds in any trace: `functionalize` would refuse constants."""
    if is_compiling():
        return differentiated(tensors)
    return any(any(derivatives_of(x)) for x in tensors)


def special(name: str, x: Tensor, n: Any = None) -> Any:
    """The function of that name, with its derivatives."""
    return apply_whole("_Special", name, x, n)


@kept_whole
class _Special(torch.autograd.Function):
    @staticmethod
    def forward(name: str, x: Tensor, n: Any) -> Any:
        return _FUNCTIONS[name](*((x,) if n is None else (x, n)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        name, x, n = inputs
        ctx.slope, ctx.dtype = _SLOPES[name], output.dtype
        if not (n is None or isinstance(n, Tensor)):
            ctx.slope = partial(ctx.slope, n=n)
        saved = (x, n) if isinstance(n, Tensor) else (x,)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def vmap(_: Any, dims: Any, name: str, x: Tensor, n: Any) -> tuple[Tensor, int]:
        """With the batch last, the other dims broadcast as they do in one example."""
        x, n = (
            y.movedim(dim, -1) if dim is not None else y[..., None] if isinstance(y, Tensor) else y
            for y, dim in zip((x, n), dims[1:], strict=True)
        )
        result = special(name, x, n)
        return result, result.ndim - 1

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, __: Any) -> Any:
        x, *n = ctx.saved_tensors
        if sum(transform.kind == "Jvp" for transform in running_transforms()) < 2:
            return (tangent * ctx.slope(x, *n)).to(ctx.dtype)
        with forward_grad_enabled():
            return (tangent * ctx.slope(without_own_tangent(x), *n)).to(ctx.dtype)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor, None]:
        x, *n = ctx.saved_tensors
        return None, (cotangent * ctx.slope(x, *n)).sum_to_size(x.shape), None
