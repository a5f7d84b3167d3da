"""`checkpoint`: run `f` once as it is, then keep only what is needed to run it again.

`first_run.py` notes what the call reads, and `rerun.py` makes it a pure function of that. Under
`torch.func`, `recomputed.py` puts that function in the place of the graph. Under plain autograd the
graph has to stay, since no mode sees what `Function.apply` is given, and `dropped.py` empties it.
`steps.py` and `fingerprints.py` show whether two runs differ.
"""

import gc
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import torch
import torch.utils.checkpoint

from functx._checkpoint.dropped import drop_saved_tensors
from functx._checkpoint.first_run import FirstRun
from functx._checkpoint.guises import show_attributes
from functx._checkpoint.recomputed import attach_derivatives, is_dual_level_open
from functx._core.checks import check_callable, named_after
from functx._core.eager import uncompiled
from functx._core.log import log_slow_path
from functx._effects.reach import reachable
from functx._portable import zero_norm_enters, zero_norm_leaves
from functx._torch.calls import tensors_in
from functx._torch.graph import nodes_so_far
from functx._torch.questions import is_replayed
from functx._torch.running import in_transform, is_functionalized

_P = ParamSpec("_P")
_R = TypeVar("_R")


def checkpoint(f: Callable[_P, _R], /) -> Callable[_P, _R]:
    """Make `f` run again in the backward pass, in place of keeping its intermediate results.

    Plain spelling: `f`. Only the arguments and the other tensors that `f` reads are kept. The
    second run has the random draws, the settings and the state of the first, and what it writes to
    tensors is discarded. Unlike `torch.utils.checkpoint`, it works under every transform.

    Examples:
        >>> import torch
        >>> block = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())
        >>> def energy(x):
        ...     return checkpoint(block)(checkpoint(block)(x)).sum()
        >>> torch.vmap(torch.func.hessian(energy))(torch.ones(8, 3)).shape
        torch.Size([8, 3, 3])

    Args:
        f: A function or a module, whose parameters `functional_call` may have swapped. Its
            arguments and results are trees.

    Raises:
        TypeError: If `f` is not callable.
        ValueError: In the backward pass, if `f` cannot be made to do what it did at first,
            or if a tensor that it read has since been changed in place.
    """
    check_callable(f, "checkpoint")

    return named_after(f, _Checkpointed(f))


class _Checkpointed:
    """Unlike a closure, it follows the layer that it runs into a `deepcopy` or a pickle."""

    __signature__ = inspect.signature(lambda *args, **kwargs: None)  # `__get__` would hide it.

    def __init__(self, f: Callable[..., Any]) -> None:
        self.f = f

    def __get__(self, owner: Any, _: Any = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        f, compiling = self.f, torch.compiler.is_dynamo_compiling()
        for x in tensors_in(args, kwargs) if in_transform() and not compiling else ():
            show_attributes(x)
        if not torch.is_grad_enabled() or (compiling and in_transform()):
            return f(*args, **kwargs)
        if compiling:
            with suppress(_NotCompiled):
                return _compiled(f, args, kwargs)
        return uncompiled(_eager)(f, args, kwargs)


def _eager(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if obstacle := _obstacle(f, args, kwargs):
        log_slow_path("checkpoint keeps the intermediate results of f, as %s", obstacle)
        return f(*args, **kwargs)
    first_node = nodes_so_far()
    first = FirstRun(f, args, kwargs)
    if zero_norm_leaves(list(first.outputs.values())):
        first.obstacle = "it returns a norm that is zero, whose curvature would be lost"
    if first.obstacle:
        log_slow_path("checkpoint keeps the intermediate results of f, as %s", first.obstacle)
    elif in_transform():
        return attach_derivatives(first)
    else:
        drop_saved_tensors(first, first_node)
    return first.result


def _obstacle(*roots: Any) -> str | None:
    if is_replayed():
        return "it is being traced"
    if is_functionalized():
        return "it runs under functionalize"
    if zero_norm_enters(lambda: gc.get_referents(*reachable(*roots, libraries=False))):
        return "it can read a norm that is zero, whose curvature would be lost"
    return "a forward_ad.dual_level is open" if is_dual_level_open() else None


class _NotCompiled(Exception):
    """The compiler gave up on `f`. Run eagerly, torch's checkpoint misses `functional_call`."""


def _compiled(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The compiler recognises torch's checkpoint, and recomputes `f` in its backward graph."""

    def call() -> Any:
        if not torch.compiler.is_dynamo_compiling():
            raise _NotCompiled
        return f(*args, **kwargs)

    return torch.utils.checkpoint.checkpoint(call, use_reentrant=False)
