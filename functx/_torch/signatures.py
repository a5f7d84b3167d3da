"""One form for all the ways in which torch lets a call be spelled, read from the schemas."""

import re
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functx._torch.questions import may_be_differentiated
from functx._torch.wrappers import is_batched

# The other names that torch's parser takes for an argument, most of them NumPy's.
_ALIASES = {"axis": "dim", "keepdims": "keepdim", "x2": "other"}
_ALIASES |= dict.fromkeys(["input", "x", "a", "x1"], "self")
_REQUIRED = "<required>"


class Overload(NamedTuple):
    """The arguments of one overload, as plain data that the compiler can read."""

    positional: tuple[tuple[str, Any], ...]  # each name with its default
    names: tuple[str, ...]  # those that only come by keyword too


class Signature(NamedTuple):
    """What one spelling of an operator takes. A Python function has no overloads."""

    overloads: tuple[Overload, ...]
    numbers: tuple[int | str, ...]  # the positions and names at which no overload takes a tensor
    reals: tuple[int | str, ...]  # those that take a float, and no tensor outside a list
    required: tuple[str, ...] = ()  # the parameters of a Python function
    optional: tuple[str, ...] = ()


def signature_of(func: Any) -> Signature:
    """The signature of a function, a method or an operator of `torch.ops`."""
    if isinstance(func, FunctionType):
        names = func.__code__.co_varnames[: func.__code__.co_argcount]
        count = len(names) - len(func.__defaults__ or ())
        return Signature((), (), (), names[:count], names[count:])
    overloads, (every, tensors, singles, reals) = [], [set[int | str]() for _ in range(4)]
    for schema in _schemas_of(func):
        arguments = schema.arguments
        if any(a.is_out for a in arguments):
            continue
        if isinstance(func, MethodDescriptorType):  # as in `x.where(condition, other)`
            arguments.sort(key=lambda a: a.name != "self")
        positional = [(a.name, _default_of(a, func)) for a in arguments if not a.kwarg_only]
        overloads.append(Overload(tuple(positional), tuple(a.name for a in arguments)))
        for at, a in enumerate(arguments):
            keys = [a.name] if a.kwarg_only else [a.name, at]
            every.update(keys)
            tensors.update(keys if "Tensor" in str(a.type) else ())
            singles.update(keys if "Tensor" in str(a.type).replace("List[Tensor]", "") else ())
            reals.update(keys if re.search("float|number|complex", str(a.type)) else ())
    return Signature(tuple(overloads), tuple(every - tensors), tuple(reals - singles))


def _default_of(argument: Any, func: Any) -> Any:
    if not argument.has_default_value():
        return _REQUIRED
    if argument.name == "reduction" and isinstance(func, BuiltinFunctionType):
        return 0  # The parser misreads the schema's mean as no reduction.
    return argument.default_value


def _schemas_of(func: Any) -> list[Any]:
    if isinstance(func, torch._ops.OpOverload):
        return [func._schema]
    if isinstance(func, torch._ops.OpOverloadPacket):
        return torch._C._jit_get_schemas_for_operator(func._qualified_op_name)
    return torch._C._jit_get_schemas_for_operator(f"aten::{getattr(func, '__name__', '')}")


def bind(
    signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call with Python's own numbers, and with every argument by position that can be.

    A call that fits no overload keeps its keywords. A Python function's options all go by name.
    """
    kwargs = {name: x for name, x in kwargs.items() if name != "out"}
    if signature.optional:  # Eagerly, torch's Python functions hand a mode this form themselves.
        kwargs |= dict(zip(signature.required + signature.optional, args, strict=False))
        args = tuple([kwargs.pop(name) for name in signature.required])
    for overload in signature.overloads if kwargs or "reduction" in signature.numbers else ():
        if (bound := _by_position(overload, args, kwargs)) is not None:
            args, kwargs = bound
            break
    kwargs = {name: _plain(x, name in signature.numbers) for name, x in kwargs.items()}
    return tuple([_plain(x, at in signature.numbers) for at, x in enumerate(args)]), kwargs


def _by_position(
    overload: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    named = {}
    for name, x in kwargs.items():
        own = name if name in overload.names else _ALIASES.get(name)
        if own == "self" and "self" not in overload.names:
            own = "input"
        if own not in overload.names[len(args) :]:
            return None
        named[own] = x
    rest = overload.positional[len(args) :]
    while rest and rest[-1][0] not in (*named, "reduction") and rest[-1][1] is not _REQUIRED:
        rest = rest[:-1]  # A rule has the schema's defaults.
    values = [named.pop(name, default) for name, default in rest]
    if len(args) > len(overload.positional) or any(x is _REQUIRED for x in values):
        return None
    return (*args, *values), named


def _plain(x: Any, is_number: bool) -> Any:
    """A tensor that a transform batches or differentiates has more than one number to give."""
    if isinstance(x, Tensor):
        is_constant = is_number and x.numel() == 1 and not may_be_differentiated(x)
        return x.item() if is_constant and not is_batched(x) else x
    if type(x) in (list, tuple):
        return type(x)([_plain(item, is_number) for item in x])
    is_numpy_scalar = type(x).__module__ == "numpy" and type(x).__name__ != "ndarray"
    return x.item() if is_numpy_scalar and hasattr(x, "item") else x
