"""Watching and describing the operators that run below autograd."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Operator: TypeAlias = torch._ops.OpOverload


class Watcher(TorchDispatchMode):
    """Hands each operator to `handler`, below autograd and the transforms.

    Nothing public sees the operators of a backward pass.
    """

    def __init__(self, handler: Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handler = handler
        # The slot of a tracer. `is_traced` looks there, so functx's own operations take the paths
        # that values do not steer.
        self._mode_key = torch._C._TorchDispatchModeKey.PROXY

    def __enter__(self) -> "Watcher":
        # The base class also saves and restores process-wide flags, which races between threads.
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(self._mode_key)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator spends seconds importing the compiler.

    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._handler(op, args, kwargs or {})


def is_watched() -> bool:
    """Whether a `Watcher` sees the operators, rather than a tracer whose graph will run."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return isinstance(torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY), Watcher)


@contextmanager
def unwatched() -> Iterator[None]:
    """Hide operations from every dispatch mode, such as that of an enclosing trace."""
    with _disable_current_modes():
        yield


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
