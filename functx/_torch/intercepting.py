"""The one dispatch mode, which hands each operator of this thread to a function.

It works below autograd and the transforms. Nothing public sees the operators of a backward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from functx._torch.autocast import resume_autocast
from functx._torch.constants import only_inlined
from functx._torch.operators import Operator

Handler: TypeAlias = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]

_TRACER = torch._C._TorchDispatchModeKey.PROXY  # the slot in which `is_traced` looks

# torch turns these off inside a mode, though kernels count on them. The complex `pinv` then drops
# a conjugation, and scaling the zero tangent of a constant reads a null pointer.
_KEYS = torch._C.DispatchKey
_LAZY_TENSORS = (_KEYS.Conjugate, _KEYS.Negative, _KEYS.ZeroTensor)


class _Interceptor(TorchDispatchMode):
    def __init__(self, handler: Handler, as_trace: bool) -> None:
        super().__init__()
        self.handler, self.as_trace = handler, as_trace
        self.supports_higher_order_operators = not as_trace
        if as_trace:
            self._mode_key = _TRACER

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import the compiler. `only_inlined` has the same effect.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Compiled code stays compiled. It still takes its seeds from an operator.

    @only_inlined
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for key in _LAZY_TENSORS:  # Left on: torch itself turns them on when this returns.
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
        if op.namespace != "aten" and isinstance(op, Operator):
            resume_autocast(op)
        with torch._C.DisableTorchFunction():
            if isinstance(op, Operator):
                return self.handler(op, args, kwargs or {})
            return op(*args, **(kwargs or {}))


@contextmanager
def intercepting(handler: Handler, as_trace: bool = False) -> Iterator[None]:
    """Have `handler(op, args, kwargs)` run each operator.

    With `as_trace` the block counts as a trace, so functx's own operations take the paths that
    values do not steer. Operators that hold others, such as `torch.cond`, then raise; otherwise
    they run unseen.
    """
    # Entering a mode with `with` saves and restores process-wide flags, which races in threads.
    torch._C._push_on_torch_dispatch_stack(_Interceptor(handler, as_trace))
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(_TRACER if as_trace else None)


def handlers() -> list[Handler]:
    """The handlers that an operator called now would pass, innermost first, less any trace."""
    depths = reversed(range(torch._C._len_torch_dispatch_stack()))
    modes = [torch._C._get_dispatch_stack_at(depth) for depth in depths]
    return [mode.handler for mode in modes if isinstance(mode, _Interceptor) and not mode.as_trace]


def unwatched() -> AbstractContextManager[Any]:
    """Hide operations from every dispatch mode, such as that of an enclosing trace."""
    if torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch():
        return _disable_current_modes()
    return nullcontext()  # That takes a tenth of the time.
