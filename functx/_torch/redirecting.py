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

_APPLY: Any = vars(Function)["apply"]
if isinstance(_APPLY, classmethod):
    _BODY: Any = _APPLY.__func__
    _TORCH_S_APPLY: Any = FunctionType(_BODY.__code__, _BODY.__globals__, closure=_BODY.__closure__)

    def _redirect_apply(is_on: bool) -> None:
        _BODY.__code__ = (_StandIns.apply if is_on else _TORCH_S_APPLY).__code__

else:  # It is built in, as in torch 2.16. A bound copy then stays torch's, and may refuse.

    def _TORCH_S_APPLY(function: type, /, *args: Any, **kwargs: Any) -> Any:
        return _APPLY.__get__(None, function)(*args, **kwargs)

    def _redirect_apply(is_on: bool) -> None:
        Function.apply = classmethod(_StandIns.apply) if is_on else _APPLY  # type: ignore[method-assign, assignment, arg-type]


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
                _redirect_apply(True)
                redirect_control_flow(self.mode)
                for kind in _SCRIPTS:
                    kind.__call__ = _StandIns.call

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.holders -= 1
            if self.holders == 0:
                _redirect_apply(False)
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
