"""The function mode that hands each call of torch's API to a function, as the user spelled it."""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from functx._torch.constants import only_inlined
from functx._torch.higher_order import CONTROL_FLOW

CallHandler: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_HOLD_FUNCTIONS = ("cond", "while_loop", "scan", "associative_scan", "map_impl", "flex_attention")
_SEQUENCES, _SCALARS = (tuple, list), {int, float, bool, str, type(None)}


class Calls(TorchFunctionMode):
    """A context in which `handler(func, args, kwargs)` makes each call, with this mode off.

    A handler that puts other tensors into calls says so with `substitutes`. It is then also handed
    functx's questions about a tensor, as calls.
    """

    def __init__(self, handler: CallHandler, substitutes: bool = False) -> None:
        super().__init__()
        self.handler, self.substitutes = handler, substitutes

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):
            if is_dynamo_compiling():  # The graph that is made of it comes here again.
                return func(*args, **kwargs)
            is_graph = any(isinstance(x, torch.fx.GraphModule) for x in args)
            if func in CONTROL_FLOW or (is_control_flow(func) and not is_graph):
                with self:
                    return in_python(func, *args)
        return self.handler(func, args, kwargs)


def is_control_flow(func: Any) -> bool:
    """Whether `func`, uncompiled, drops the gradient of whatever its functions close over."""
    return isinstance(func, HigherOrderOperator) and func.name() in _HOLD_FUNCTIONS


def in_python(func: Any, *args: Any) -> Any:
    """An operator that `is_control_flow`, by its entry in `CONTROL_FLOW`."""
    if func not in CONTROL_FLOW:
        raise ValueError(
            f"f uses torch's {func.name()} operator, which needs the compiler, and here f has to "
            "run uncompiled; spell it in plain operations, or with functx.scan"
        )
    return CONTROL_FLOW[func](*args)


def tensors_in(*values: Any) -> list[Tensor]:
    """The tensors in the arguments or results of a call or an operator, in order.

    It runs on every call, and is several times quicker than flattening a tree.
    """
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += tensors_in(*value)
        elif type(value) is dict:
            found += tensors_in(*value.values())
        elif type(value) is slice:
            found += tensors_in(value.start, value.stop, value.step)
    return found


def map_tensors(f: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `f` applied to its `tensors_in`. A sequence that does not change is kept."""
    if isinstance(value, Tensor):
        return f(value)
    if isinstance(value, _SEQUENCES):
        items = [item if type(item) in _SCALARS else map_tensors(f, item) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return items if isinstance(value, list) else tuple(items)
    if type(value) is dict:
        return {key: map_tensors(f, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_tensors(f, (value.start, value.stop, value.step)))
    return value


def function_modes() -> list[TorchFunctionMode]:
    """The active function modes, outermost first, which nothing public lists."""
    return torch.overrides._get_current_function_mode_stack()


@contextmanager
def under_only(modes: list[TorchFunctionMode]) -> Iterator[None]:
    """Make `modes` the active ones, without repeating whatever their `__enter__` does."""

    def exchange(new: list[TorchFunctionMode]) -> list[TorchFunctionMode]:
        old = [torch.overrides._pop_mode() for _ in function_modes()]
        for mode in new:
            torch.overrides._push_mode(mode)
        return old[::-1]

    old = exchange(modes)
    try:
        yield
    finally:
        exchange(old)


def unseen() -> AbstractContextManager[Any]:
    """Hide calls from every function mode."""
    return torch._C.DisableTorchFunction()
