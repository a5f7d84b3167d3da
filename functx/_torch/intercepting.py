"""Intercepting the operators of this thread, without counting as a trace as a `Watcher` does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from functx._torch.constants import only_inlined
from functx._torch.operators import Operator

Handler: TypeAlias = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]


class _Interceptor(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import the compiler. The frame is marked below instead.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Compiled code stays compiled. It still takes its seeds from an operator.

    @only_inlined
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if isinstance(op, Operator):
                return self.handler(op, args, kwargs or {})
            return op(*args, **(kwargs or {}))


@contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Have `handler(op, args, kwargs)` run each operator, below autograd and the transforms.

    Entering a mode with `with` saves and restores process-wide flags, which races between threads.
    """
    torch._C._push_on_torch_dispatch_stack(_Interceptor(handler))
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def handlers() -> list[Handler]:
    """The handlers that an operator called now would pass, innermost first."""
    depths = reversed(range(torch._C._len_torch_dispatch_stack()))
    modes = [torch._C._get_dispatch_stack_at(depth) for depth in depths]
    return [mode.handler for mode in modes if isinstance(mode, _Interceptor)]


@cache
def overload_with_generator(op: Operator) -> Operator | None:
    """The overload that takes the arguments of `op` and the keyword `generator`, if any does."""

    def signature(overload: Operator) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if a.name != "generator"]

    packet = op.overloadpacket
    for other in [op, *(getattr(packet, name) for name in packet.overloads())]:
        takes_one = any(a.name == "generator" and a.kwarg_only for a in other._schema.arguments)
        if takes_one and signature(other) == signature(op):
            return other
    return None
