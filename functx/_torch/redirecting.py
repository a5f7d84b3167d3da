"""The calls that torch shows to no function mode: `Function.apply`, TorchScript's, and `set_`.

`apply` refuses a Function without `setup_context` before any mode is asked. Programs keep bound
copies of it, as in `gelu = Gelu.apply`, so its code is exchanged and not the attribute.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import Function
from torch.overrides import handle_torch_function

from functx._torch.calls import tensors_in
from functx._torch.constants import only_inlined
from functx._torch.higher_order import redirect_control_flow
from functx._torch.settings import Shared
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
_TORCH_S_SET = Tensor.set_


@only_inlined
def set_(x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.set_` as the modes see it, except in unpickling, which fills an empty tensor."""
    if is_mode_on(Redirection.only.mode) and (tensors_in(args, kwargs) or x.numel()):
        return handle_torch_function(set_, (x,), x, *args, **kwargs)
    return _TORCH_S_SET(x, *args, **kwargs)


@contextmanager
def _showing_set() -> Iterator[None]:
    Tensor.set_ = set_  # type: ignore[method-assign, assignment]
    yield
    del Tensor.set_  # It is inherited.


SHOWING_SET = Shared(_showing_set)


class Redirection(Shared):
    """A context that redirects these, and torch's control flow, for threads that have a `mode` on.

    There is one instance.

    Args:
        mode: A class of function modes.
        apply: Is called with torch's own `apply`, the Function and its arguments.
        call: The same for a `ScriptFunction` or `ScriptMethod`.
    """

    only: ClassVar["Redirection"]

    def __init__(self, mode: type, apply: Callable[..., Any], call: Callable[..., Any]) -> None:
        super().__init__(self._redirected)
        self.mode, self.apply, self.call = mode, apply, call
        Redirection.only = self

    @contextmanager
    def _redirected(self) -> Iterator[None]:
        _redirect_apply(True)
        redirect_control_flow(self.mode)
        for kind in _SCRIPTS:
            kind.__call__ = _StandIns.call
        with SHOWING_SET:
            yield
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
