"""The two calls that torch shows to no function mode: `Function.apply`, and one of TorchScript.

`apply` refuses a Function without `setup_context` before any mode is asked. Programs keep bound
copies of it, as in `gelu = Gelu.apply`, so its code is exchanged and not the attribute.
"""

import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch.autograd import Function

from functx._torch.constants import only_inlined
from functx._torch.higher_order import redirect_control_flow
from functx._torch.spellings import is_mode_on

_APPLY: Any = Function.apply.__func__  # type: ignore[attr-defined]
_TORCH_S_APPLY = FunctionType(_APPLY.__code__, _APPLY.__globals__, closure=_APPLY.__closure__)
_SCRIPTS: dict[Any, Any] = {
    kind: vars(kind)["__call__"] for kind in (torch.ScriptFunction, torch.ScriptMethod)
}


class Redirection:
    """A context that redirects both, and torch's control flow, for threads that have a `mode` on.

    The first to enter changes torch, and the last to leave changes it back. There is one instance.

    Args:
        mode: A class of function modes.
        apply: Is called with torch's own `apply`, the Function and its arguments.
        call: The same for a `ScriptFunction` or `ScriptMethod`.
    """

    only: ClassVar["Redirection"]

    def __init__(self, mode: type, apply: Callable[..., Any], call: Callable[..., Any]) -> None:
        self.mode, self.apply, self.call = mode, apply, call
        self.lock, self.holders = threading.Lock(), 0
        Redirection.only = self

    def __enter__(self) -> None:
        with self.lock:
            self.holders += 1
            if self.holders == 1:
                _APPLY.__code__ = _StandIns.apply.__code__
                redirect_control_flow(self.mode)
                for kind in _SCRIPTS:
                    kind.__call__ = _StandIns.call

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.holders -= 1
            if self.holders == 0:
                _APPLY.__code__ = _TORCH_S_APPLY.__code__
                redirect_control_flow(None)
                for kind, call in _SCRIPTS.items():
                    kind.__call__ = call


class _StandIns:
    @only_inlined
    def apply(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It runs with the globals of torch's `apply`, and must share its closure, `__class__`."""
        from functx._torch.redirecting import _TORCH_S_APPLY, Redirection, is_mode_on

        __class__  # type: ignore[name-defined]  # noqa: B018
        if is_mode_on(Redirection.only.mode):
            return Redirection.only.apply(_TORCH_S_APPLY, self, *args, **kwargs)
        return _TORCH_S_APPLY(self, *args, **kwargs)

    @only_inlined
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_mode_on(Redirection.only.mode):
            return Redirection.only.call(_SCRIPTS[type(self)], self, *args, **kwargs)
        return _SCRIPTS[type(self)](self, *args, **kwargs)
