"""`transformable`, and its mode, which runs each operator by its rule."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from functx._core.checks import check_callable, named_after
from functx._portable.custom_functions import apply_custom_function, refuse_dropped_jvp
from functx._portable.rules import BODIES, RULES
from functx._torch.constants import only_inlined
from functx._torch.functions import apply_function
from functx._torch.spellings import is_mode_on

_P = ParamSpec("_P")
_R = TypeVar("_R")

# The names that torch's functions give their first argument, and those that it takes from NumPy.
_FIRST = ("input", "self", "A", "x", "x1", "a", "LU", "query", "weight", "tensors")
_RENAMED = {"axis": "dim", "keepdims": "keepdim"}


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
        if is_mode_on(PortableKernels):
            return f(*args, **kwargs)
        with PortableKernels():
            return f(*args, **kwargs)

    return named_after(f, portable)


class PortableKernels(TorchFunctionMode):
    """Applies the rules. The Transformer layers leave their fast path whenever any mode is on."""

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            refuse_dropped_jvp()
            if getattr(func, "__name__", None) == "unflatten":
                func = torch.unflatten  # It cannot trace the method under a mode.
        if func in RULES and kwargs.get("out") is None:  # `out=` has no derivative.
            rule, tensors = RULES[func], _tensors_in(args, kwargs)
            if rule.when(tensors) and all(_is_dense(x) for x in tensors):
                ordered, named = _in_one_form(args, kwargs)
                if rule.only is None or rule.only(*ordered, **named):
                    return rule.run(func, *ordered, **named)
        if func is Tensor.norm:  # The compiler cannot look up a method written in Python.
            func = torch.norm
        if func in BODIES:
            body, when = BODIES[func]
            if when(_tensors_in(args, kwargs)):
                with self:
                    return body(*args, **kwargs)
        if func is apply_function:
            return apply_custom_function(transformable, *args, **kwargs)
        return func(*args, **kwargs)


def _tensors_in(args: tuple[Any, ...], kwargs: Any) -> list[Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


def _in_one_form(args: tuple[Any, ...], kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The first argument by position, and the others under ATen's names."""
    named = {_RENAMED.get(name, name): x for name, x in kwargs.items() if name != "out"}
    for name in _FIRST:
        if not args and name in named:
            args = (named.pop(name),)
    return args, named
