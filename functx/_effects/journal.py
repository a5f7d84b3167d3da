"""The state that runs of `f` change outside themselves, kept so that it can be put back."""

import operator
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from functx._torch.modules import buffer_table, child_table, parameter_table
from functx._torch.questions import is_plain
from functx._torch.running import outside_transforms
from functx._torch.wrappers import storage_id


class Change(NamedTuple):
    """One piece of state. `read` gives None once nothing else holds it: it was a temporary."""

    read: Callable[[], Tensor | None]
    undo: Callable[[], None]
    before: Tensor


class Tables(NamedTuple):
    """What a module held, by name."""

    parameters: dict[str, Any]
    buffers: dict[str, Any]
    attributes: dict[str, Any]


class Journal:
    """A watcher tells it of each change before that is made.

    Attributes:
        has_made: Whether a run made a tensor. Assigning any other is not the run's doing: it is
            that of `functional_call`, or of another thread.
        numbers: The attributes whose numbers are state. None stands for all.
        changes: Those of tensors, in order.
        modules: The tables of each module, as the run first found them.
    """

    def __init__(self, has_made: Callable[[Tensor], bool]) -> None:
        self.has_made = has_made
        self.numbers: Container[str] | None = None
        self.changes: dict[Any, Change] = {}
        self.modules: dict[nn.Module, Tables] = {}

    def before_write(self, x: Tensor) -> None:
        """The memory of `x` is about to be written to."""
        x, key = torch.func.debug_unwrap(x), storage_id(x)
        if not is_plain(x) or (key in self.changes and self.changes[key].read() is not None):
            return
        storage, device = weakref.ref(x.untyped_storage()), x.device

        def read() -> Tensor | None:  # as bytes, which leaves the version counter of `x` alone
            if (alive := storage()) is None:
                return None
            with outside_transforms():
                return torch.empty(0, dtype=torch.uint8, device=device).set_(alive)

        def undo() -> None:
            if (memory := read()) is not None:
                memory[: len(before)] = before

        with outside_transforms():
            before = torch.clone(read())  # type: ignore[arg-type]
        self.changes[key] = Change(read, undo, before)

    def before_new_data(self, x: Tensor) -> None:
        """`x` is about to get other `.data`."""
        with outside_transforms():
            before = x.data
        change = Change(x.detach, lambda: setattr(x, "data", before), before)
        self.changes.setdefault(("data", id(x)), change)

    def before_module(self, module: nn.Module) -> None:
        """`module` is about to run. It may use its children without calling them."""
        if module not in self.modules:
            tables = parameter_table(module), buffer_table(module), vars(module)
            self.modules[module] = Tables(*map(dict, tables))
            for child in child_table(module).values():
                if child is not None:
                    self.before_module(child)
        elif torch.is_grad_enabled():  # `functional_call` may have given it other parameters.
            self.modules[module].parameters.update(parameter_table(module))

    @contextmanager
    def as_the_run_found(self) -> Iterator[list[tuple[Any, Any]]]:
        """Give the modules the tensors that they ran with, for a checkpoint to run them again.

        Yields the tensors that are put in, each with the one that it replaces.
        """
        swaps = [
            (table, name, then, table[name])
            for module, before in self.modules.items()
            for table, old in (
                (parameter_table(module), before.parameters),
                (buffer_table(module), before.buffers),
            )
            for name, then in old.items()
            if table.get(name, then) is not then
        ]
        try:
            for table, name, then, _ in swaps:
                table[name] = then
            yield [swap[2:] for swap in swaps]
        finally:
            for table, name, _, now in swaps:
                table[name] = now

    def assignments(self) -> list[tuple[nn.Module, dict[str, Any], str]]:
        """Where the run has put a number or its own tensor: a module, a table of it, and a name."""
        return [
            (module, table, name)
            for module, before in self.modules.items()
            for table, old in (
                (buffer_table(module), before.buffers),
                (vars(module), before.attributes),
            )
            if len(table) != len(old) or not all(map(operator.is_, table.values(), old.values()))
            for name, x in table.items()
            if x is not old.get(name, getattr(type(module), name, x)) and self._is_state(name, x)
        ]

    def _is_state(self, name: str, x: Any) -> bool:
        if isinstance(x, Tensor):
            return self.has_made(x)
        return type(x) in (int, float) and (self.numbers is None or name in self.numbers)

    def undo(self) -> None:
        """Go back to the state before the first change."""
        for module, table, name in self.assignments():
            before = self.modules[module]
            was_tensor, known = isinstance(table[name], Tensor), before.buffers | before.attributes
            if name in known:
                table[name] = known[name]
            else:  # It hides a default of the class.
                del table[name]
            if was_tensor:  # Another attribute may say what it holds, as a cache's length does.
                vars(module).update(
                    {key: x for key, x in before.attributes.items() if not isinstance(x, Tensor)}
                )
        self.modules = {}
        if self.changes:
            with outside_transforms(), torch.no_grad():
                for change in reversed(self.changes.values()):
                    change.undo()
