"""What an operator's schema says of it."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import torch

from functx._torch.constants import while_tracing

Operator: TypeAlias = torch._ops.OpOverload
OPERATOR_TYPES = {Operator, torch._ops.OpOverloadPacket}


@while_tracing
def is_foreign(func: Any) -> bool:
    """Whether an operator of `torch.ops`, or an overload of one, is neither ATen's nor functx's."""
    name = name_of(func) if isinstance(func, Operator) else func._qualified_op_name
    return not name.startswith(("aten::", "prim::", "prims::", "functx::"))


def overload_for(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Operator:
    """The overload that a call of an operator of `torch.ops` runs."""
    if isinstance(func, Operator):
        return func
    return getattr(func, torch._C._jit_resolve_packet(func._qualified_op_name, *args, **kwargs))


def split_arguments(
    op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """All arguments of a call: those that may come by position, and those that may not."""
    named = named_arguments(op, args, kwargs)
    options = {a.name: named.pop(a.name) for a in op._schema.arguments if a.kwarg_only}
    return list(named.values()), options


def name_of(op: Operator) -> str:
    """`aten::add` for every overload of `add`."""
    return op._schema.name


def named_arguments(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call in the schema's order, with the defaults that the call left out."""
    return {
        argument.name: args[at]
        if at < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for at, argument in enumerate(op._schema.arguments)
    }


def written_arguments(op: Operator) -> list[str]:
    """The names of the arguments that `op` writes into."""
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def decomposition_of(op: Operator) -> Callable[..., Any] | None:
    """torch's own spelling of `op` in simpler operators, which spares writing a rule for it."""
    from torch._decomp import decomposition_table

    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return op.decompose
    # The table's entries use `prims` operators, each of which keeps its spelling in `impl_aten`.
    return decomposition_table.get(op) or getattr(op, "impl_aten", None)


def written_positions(func: Any) -> list[tuple[int, str]] | None:
    """The position and name of each argument that an operator of `torch.ops` writes into.

    None for any other function, which has no schema to ask.
    """
    if isinstance(func, torch._ops.OpOverloadPacket):
        func = getattr(func, func.overloads()[0])
    if not isinstance(func, torch._ops.OpOverload):
        return None
    written = written_arguments(func)
    return [(at, a.name) for at, a in enumerate(func._schema.arguments) if a.name in written]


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


@cache
def pure_form_of(op: Operator) -> Operator | None:
    """ATen's operator that returns what the in-place or `out=` operator `op` writes, if any."""

    def signature(overload: Operator) -> list[tuple[str, str, Any]]:
        given = [a for a in overload._schema.arguments if not a.is_out]
        return [(a.name, str(a.type), a.default_value) for a in given]

    packet = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"), None)
    for name in packet.overloads() if packet is not None and op.namespace == "aten" else ():
        other, count = getattr(packet, name), len(signature(op))
        rest_has_defaults = all(a.has_default_value() for a in other._schema.arguments[count:])
        is_like = signature(other)[:count] == signature(op) and rest_has_defaults
        if is_like and not written_arguments(other):
            return other
    return None
