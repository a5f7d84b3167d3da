"""Noticing and undoing Python assignments, such as `self.step += 1`, which torch does not see."""

import gc
import operator
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from functx._effects.reach import is_installed, named_globals
from functx._torch.modules import buffer_table, parameter_table

_SHORT = 16  # A longer list or dict is data.


class Bindings:
    """What the names among `objects` are now bound to. They come from `reachable(f, args)`.

    A module's attributes and buffers count whatever they hold. Elsewhere only a number or a tensor
    does, since a flag or a queue is likely to be another thread's business.
    """

    def __init__(self, objects: Iterable[Any]) -> None:
        self._modules: list[nn.Module] = []
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._slots: list[tuple[Any, Any, Any]] = []  # a container, a key and its value
        for x in objects:
            if issubclass(type(x), nn.Module):
                self._modules.append(x)
                self._tables += [(table, dict(table)) for table in (vars(x), buffer_table(x))]
            else:
                for container, name in variables_of(x):
                    self._note(container, name)

    def tensors(self) -> list[Tensor]:
        """The tensors that were bound, the modules' parameters among them."""
        values = [value for *_, value in self._slots]
        for module in self._modules:
            values += (*buffer_table(module).values(), *parameter_table(module).values())
        return [x for x in values if issubclass(type(x), Tensor)]

    def assigned(self) -> list[Any]:
        """The values that have since been assigned."""
        values = [container[key] for container, key, _ in self._changed_slots()]
        for table, old in self._changed_tables():
            values += [x for name, x in table.items() if x is not old.get(name)]
        return values

    def undo(self) -> None:
        """Bind every name as it was."""
        for container, key, value in list(self._changed_slots()):
            container[key] = value
        for table, old in self._changed_tables():
            table.update(old)
            for name in table.keys() - old.keys():
                del table[name]

    def _note(self, container: Any, key: Any, deeper: bool = True) -> None:
        if _is_quantity(value := container[key]):
            self._slots.append((container, key, value))
        elif deeper and type(value) in (list, dict) and len(value) <= _SHORT:
            for inner in list(value) if type(value) is dict else range(len(value)):
                self._note(value, inner, deeper=False)

    def _changed_slots(self) -> Iterator[tuple[Any, Any, Any]]:
        for container, key, value in self._slots:
            with suppress(LookupError):  # It has been deleted.
                if container[key] is not value and _is_quantity(container[key]):
                    yield container, key, value

    def _changed_tables(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        return [
            (table, old)
            for table, old in self._tables
            if len(table) != len(old) or not all(map(operator.is_, table.values(), old.values()))
        ]


def variables_of(x: Any) -> list[tuple[Any, str]]:
    """Each name that a function or an object of the user's binds, with a mapping that holds it."""
    if (kind := type(x)) is FunctionType:
        cells = _Cells(x)
        return [(cells, name) for name in x.__code__.co_freevars if name in cells] + named_globals(
            x
        )
    if kind is SimpleNamespace or not (issubclass(kind, type) or is_installed(kind.__module__)):
        attributes = getattr(x, "__dict__", {})
        return [(attributes, name) for name in list(attributes)]
    if issubclass(kind, type) and not is_installed(x.__module__):
        own = _Attributes(x)
        return [(own, name) for name in vars(x) if not name.startswith("__")]
    return []


class _Cells:
    """The variables of a closure, by name."""

    def __init__(self, f: FunctionType) -> None:
        self.cells = dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))

    def __contains__(self, name: str) -> bool:
        return bool(gc.get_referents(self.cells[name]))

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self.cells[name].cell_contents

    def __setitem__(self, name: str, value: Any) -> None:
        self.cells[name].cell_contents = value


class _Attributes:
    """Those of a class, by name."""

    def __init__(self, owner: type) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        return vars(self.owner)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)


def _is_quantity(x: Any) -> bool:
    return type(x) in (int, float, complex) or issubclass(type(x), Tensor)
