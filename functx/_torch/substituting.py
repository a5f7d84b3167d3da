"""Handing a function other tensors than the ones that it closes over."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.overrides import handle_torch_function

from functx._torch.calls import Calls, function_modes

_R = TypeVar("_R")
ENDED = -2  # The level of a wrapper whose `grad` or `jvp` has returned. A plain tensor has -1.


def of_substitute(question: Callable[[Tensor], _R]) -> Callable[[Tensor], _R]:
    """Make a question about a tensor's wrappers one call, which a mode that substitutes sees."""

    @wraps(question)
    def ask(x: Tensor) -> _R:
        if torch.compiler.is_dynamo_compiling() or not torch._C._is_torch_function_mode_enabled():
            return question(x)
        if any(isinstance(mode, Calls) and mode.substitutes for mode in function_modes()):
            return handle_torch_function(ask, (x,), x)
        return question(x)

    return ask


@of_substitute
def substitute_of(x: Tensor) -> Tensor:
    """What a call gets in place of `x`."""
    return x


def address_of(x: Tensor) -> int:
    """What identifies `x` while it lives. Its Python object may be made much later than itself."""
    return x._cdata


def unwrappings(x: Tensor) -> list[Tensor]:
    """`x`, then what it wraps, and so on down to a plain tensor."""
    found = [x]
    while _functorch.is_functorch_wrapped_tensor(found[-1]):
        found.append(_functorch.get_unwrapped(found[-1]))
    return found


def level_of(x: Tensor) -> int:
    """The level of the transform that made the outermost wrapper of `x`."""
    return _functorch.maybe_get_level(x)


def are_of_vmap(wrappers: list[Tensor]) -> bool:
    """Whether `batched_like` can make all of `wrappers` again."""
    return all(_functorch.is_batchedtensor(x) for x in wrappers)


def batched_like(wrappers: list[Tensor], x: Tensor) -> Tensor:
    """`x` inside those of `wrappers`, a start of some `unwrappings`, that a `vmap` made."""
    for wrapper in reversed(wrappers):
        if _functorch.is_batchedtensor(wrapper):
            x = _functorch._add_batch_dim(x, _functorch.maybe_get_bdim(wrapper), level_of(wrapper))
    return x


def batched_by_all(but: Container[int] = ()) -> Tensor:
    """An empty tensor that every running `vmap` batches, `but` those at these levels."""
    stack = [e for e in _functorch.get_interpreter_stack() or [] if e.level() not in but]
    vmaps = [
        _functorch.CVmapInterpreterPtr(e) for e in stack if e.key() == _functorch.TransformType.Vmap
    ]
    with torch._C._DisableFuncTorch():
        x = torch.empty([*(vmap.batchSize() for vmap in vmaps), 0], dtype=torch.bool)
    for vmap in vmaps:
        x = _functorch._add_batch_dim(x, 0, vmap.level())
    return x


@contextmanager
def without_transforms() -> Iterator[None]:
    """Run as if no transform were, nor the older `vmap` of `is_grads_batched`. Others may start."""
    key: Any = torch._C._parse_dispatch_key("VmapMode")
    older_vmap = torch._C.DispatchKeySet(key)
    with temporarily_clear_interpreter_stack(), torch._C._ExcludeDispatchKeyGuard(older_vmap):
        yield
