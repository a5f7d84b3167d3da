"""Every callable under which a function mode can meet an operator."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from functx._torch.kernels import check_padding_mask, project_for_attention


def spellings(name: str) -> list[Callable[..., Any]]:
    """The built-in functions, the method and the `torch.ops` forms of the ATen operator `name`.

    All take their arguments in one order. Many are reached only through a public function in
    Python, and some have no public name. Empty if this torch has no such operator.
    """
    homes = (torch._C._VariableFunctions, torch._C.TensorBase, torch._C._nn, torch._C._linalg)  # type: ignore[attr-defined]
    found = [getattr(home, name) for home in homes if callable(getattr(home, name, None))]
    if (packet := getattr(torch.ops.aten, name, None)) is not None:
        overloads = [getattr(packet, overload) for overload in packet.overloads()]
        found += [
            packet,
            *(op for op in overloads if not any(a.is_out for a in op._schema.arguments)),
        ]
    return found


def body_of(func: Any, compilable: bool = True) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that does not hand itself to the function modes.

    A mode is off inside a call that it handles. It can run the copy with itself on, and so see the
    operators inside. `redispatch_function` does the same, but torch 2.11 lacks it.
    """
    names = {name: value for name, value in func.__globals__.items() if name != "__name__"}
    for suffix in ("", "_unary", "_variadic"):
        names[f"has_torch_function{suffix}"] = _never
    names["_in_projection_packed"] = project_for_attention
    names["_check_key_padding_mask"] = check_padding_mask
    # The compiler refuses to trace into most of torch's files, which it knows by their paths.
    code = func.__code__.replace(co_filename=f"<{func.__module__}>")
    # It shows a mode `torch.ops.aten.glu`, but not `torch._C._nn.glu`.
    if compilable and "_nn" in code.co_names:
        public = {"_C": "ops", "_nn": "aten"}
        code = code.replace(co_names=tuple(public.get(name, name) for name in code.co_names))
    body = FunctionType(code, names, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


def _never(*_: Any) -> bool:
    return False


def is_mode_on(kind: type) -> bool:
    """Whether a function mode of this class is on, which torch has no public way to ask."""
    count = torch._C._len_torch_function_stack()
    return count > 0 and any(
        isinstance(torch._C._get_function_stack_at(at), kind) for at in range(count)
    )
