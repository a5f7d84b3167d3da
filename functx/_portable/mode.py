"""`transformable`, and its mode, which runs each operator by its rule."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from functx._core.checks import check_callable, named_after
from functx._core.eager import uncompiled
from functx._portable.applying import apply_rules, is_ordinary
from functx._portable.custom_functions import apply_custom_function
from functx._portable.followers import FOLLOWERS, KINDS, Follower
from functx._portable.scripts import call_script
from functx._torch.constants import only_inlined
from functx._torch.redirecting import Redirection
from functx._torch.running import derivative_count
from functx._torch.spellings import is_mode_on
from functx._torch.tracing import calls_builtin_abs, steps_traced
from functx._torch.watched import saving_hook, traced_graph_id

_P = ParamSpec("_P")
_R = TypeVar("_R")


def transformable(f: Callable[_P, _R], /) -> Callable[_P, _R]:
    """Give `f` its true derivatives under every stack of transforms.

    Plain spelling: `f`. `torch.func` is silently wrong through some operators, such as `LayerNorm`,
    `slogdet`, `solve` and `cdist`, and raises in others, such as attention and recurrent layers.
    Inside the result these are spelled in operators that every transform gets right.

    Examples:
        >>> import torch
        >>> matrices = torch.tensor([[[1.0, 2.0], [0.0, 1.0]]])
        >>> torch.vmap(torch.func.jacfwd(transformable(torch.logdet)))(matrices)
        tensor([[[ 1.,  0.],
                 [-2.,  1.]]])
        >>> lstm = torch.nn.LSTM(3, 4)
        >>> last_output = transformable(lambda x: lstm(x)[0][-1])
        >>> torch.vmap(torch.func.jacfwd(last_output))(torch.ones(8, 5, 3)).shape
        torch.Size([8, 4, 5, 3])

    Args:
        f: A function or a module.

    Raises:
        TypeError: If `f` is not callable.
    """
    check_callable(f, "transformable")

    def portable(*args: Any, **kwargs: Any) -> Any:  # The compiler cannot trace `_P.args`.
        if is_dynamo_compiling():
            # After a graph break inside a loop the compiler leaves this whole frame, which then
            # runs as below. The followers could not keep their notes from one graph to the next.
            for run in [_traced]:
                result = run(f, args, kwargs)
            return result
        return uncompiled(_run)(f, args, kwargs)

    return named_after(f, portable)


def _run(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with seeing_hidden_calls():
        if is_mode_on(PortableKernels):
            return f(*args, **kwargs)
        mode = PortableKernels()
        with mode:
            result = f(*args, **kwargs)
    for follower in mode.followers.values():
        result = follower.returned(result)
    return result


def _traced(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    start = steps_traced() if derivative_count() > 1 else None
    result = _run(f, args, kwargs)
    if start is not None and calls_builtin_abs(start):
        raise NotImplementedError(
            "torch.compile hides abs(x) from transformable, and the curvature of its square at "
            "zero would be lost; write x.abs(), or compile without fullgraph=True"
        )
    return result


def seeing_hidden_calls() -> AbstractContextManager[None]:
    """Let `PortableKernels` reach what torch shows to no mode: `Function.apply` and TorchScript."""
    return nullcontext() if is_dynamo_compiling() else _REDIRECTION


class PortableKernels(TorchFunctionMode):
    """Applies the rules. The Transformer layers leave their fast path whenever any mode is on."""

    def __init__(self) -> None:
        super().__init__()
        self.followers: dict[type[Follower], Follower] = {}
        self._graph = traced_graph_id() if is_dynamo_compiling() else None
        self._saving_hook = None if is_dynamo_compiling() else saving_hook()

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():  # It cannot look up a method that is written in Python.
            if func is Tensor.__rtruediv__:
                with self:
                    return args[0].reciprocal() * args[1]
            if func is Tensor.__rpow__:
                func, args = torch.pow, args[::-1]
            elif func is Tensor.__pow__ or func is Tensor.__ipow__:
                func = Tensor.pow if func is Tensor.__pow__ else Tensor.pow_
        elif not self.followers and is_ordinary(func, args, kwargs):
            return func(*args, **kwargs)
        if not ((self.followers or func in FOLLOWERS) and self._may_follow()):
            return apply_rules(self, transformable, func, args, kwargs)
        started = []
        for kind in FOLLOWERS.get(func, ()):
            if kind not in self.followers and kind.starts_at(func, args, kwargs):
                self.followers[kind] = kind()
                started.append(kind)
        run: Any = partial(apply_rules, self, transformable)
        for kind in KINDS:
            if kind in self.followers:
                run = partial(self.followers[kind].run, run)
        result = run(func, args, kwargs)
        for kind in started:
            if self.followers[kind].is_idle():
                del self.followers[kind]
        return result

    def again(self) -> "PortableKernels":
        """The mode for a checkpoint to run a part of `f` in again, under transforms of its own."""
        return PortableKernels()

    def _may_follow(self) -> bool:
        """Not in another compiled graph, nor in a torch checkpoint, which reruns with no mode."""
        if is_dynamo_compiling():
            return self._graph == traced_graph_id()
        return saving_hook() in (None, self._saving_hook)


_REDIRECTION = Redirection(
    PortableKernels, partial(apply_custom_function, transformable), call_script
)
