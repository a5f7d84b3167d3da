"""The Python state that `f` reads, and by which one run could reach the next.

What `f` only updates, such as a counter or a log, is left out. So is what it assigns to a module,
which is the journal's.
"""

import gc
import itertools
import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType, GeneratorType
from typing import Any

from torch import Tensor, nn

from functx._effects.bindings import variables_of
from functx._effects.reach import is_installed
from functx._torch.bytecode import names_read

_CONTAINERS = {list, deque, set, dict, OrderedDict, defaultdict, Counter}
_EMPTY: list[Any] = [[], (), range(0), {}, {}.items(), {}.values(), set()]
_ITERATORS = {type(iter(x)) for x in _EMPTY}
_ITERATORS |= {GeneratorType, itertools.count, reversed, type(reversed([]))}
_LONG = 1024  # items, or entries of an array. Of a longer container, only the length is kept.


class Variables:
    """That state as it is now, among the `objects` that `reachable(f, arguments)` gives.

    Attributes:
        codes: Of the user's functions.
        names: Those that they read.
    """

    def __init__(self, objects: list[Any], arguments: Iterable[Any] = ()) -> None:
        own = [x for x in objects if type(x) is FunctionType]
        self.codes = [f.__code__ for f in own if not is_installed(f.__globals__.get("__name__"))]
        self._slots: list[tuple[Any, str, Any]] = []  # a mapping, a name in it, and its value
        self._copies: dict[int, tuple[str, Any, Any]] = {}  # a name, a container, and its items
        self._gauges: list[tuple[Any, Any]] = []  # what cannot be put back, and how far it was
        self._array: Any = getattr(sys.modules.get("numpy"), "ndarray", None)
        self.names = names = frozenset[str]().union(*map(names_read, self.codes))
        if not self.codes:
            return
        for x in objects:
            if (kind := type(x)) in _ITERATORS:
                self._gauges.append((x, _progress(x)))
            elif issubclass(kind, nn.Module):
                for name in names & vars(x).keys():
                    self._copy(name, vars(x)[name])
            elif kind not in _CONTAINERS:
                for mapping, name in variables_of(x):
                    if name in names:
                        self._slots.append((mapping, name, mapping[name]))
                        self._copy(name, mapping[name])
        for x in arguments:
            self._copy("an argument", x)

    def changed(self, fills: bool = True) -> str | None:
        """The name of a variable that has since changed.

        Without `fills`, a tensor may have taken the place of another, and a cache have been filled.
        """

        def counts(then: Any, now: Any) -> bool:
            if type(then) in (int, float, str):
                return type(now) is not type(then) or now != then
            return now is not then and (fills or not (then is None or _holds_tensors(then, now)))

        for mapping, name, then in self._slots:
            with suppress(KeyError):  # It has been deleted.
                if mapping[name] is not then and counts(then, mapping[name]):
                    return name
        for name, x, then in self._copies.values():
            if type(x) is self._array:
                is_changed = x.tobytes() != then.tobytes()
            elif isinstance(x, dict):
                is_changed = len(x) < len(then) or (fills and len(x) > len(then))
                is_changed = is_changed or any(counts(y, x.get(key)) for key, y in then.items())
            else:
                is_changed = len(x) != len(then) or any(map(counts, then, x))
            if is_changed:
                return name
        return None

    def has_moved_on(self) -> bool:
        """Whether an iterator or a long container has, which cannot be put back."""
        return any(not _same(_progress(x), then) for x, then in self._gauges)

    def undo(self) -> None:
        """Put back the rest."""
        if self.changed() is None:
            return
        for mapping, name, then in self._slots:
            mapping[name] = then
        for _, x, then in self._copies.values():
            if type(x) is self._array:
                x[...] = then
            elif not _same(gc.get_referents(x), gc.get_referents(then)):
                x.clear()
                (x.update if isinstance(x, dict | set) else x.extend)(then)

    def _copy(self, name: str, x: Any, depth: int = 2) -> None:
        if type(x) is self._array:
            if x.flags.writeable and x.size <= _LONG:
                self._copies[id(x)] = name, x, x.copy()
        elif type(x) in _CONTAINERS and id(x) not in self._copies:
            if len(x) > _LONG:
                self._gauges.append((x, _progress(x)))
                return
            self._copies[id(x)] = name, x, x.copy()
            for item in (x.values() if isinstance(x, dict) else x) if depth else ():
                self._copy(name, item, depth - 1)


def _holds_tensors(then: Any, now: Any) -> bool:
    """Whether two values differ in their tensors at most."""
    if type(then) in (list, tuple) and type(now) is type(then) and len(now) == len(then):
        return all(a is b or _holds_tensors(a, b) for a, b in zip(then, now, strict=True))
    return isinstance(then, Tensor) and isinstance(now, Tensor)


def _progress(x: Any) -> Any:
    if type(x) is GeneratorType:
        return gc.get_referents(x)
    return repr(x) if type(x) is itertools.count else operator.length_hint(x)


def _same(a: Any, b: Any) -> bool:
    if type(a) is list:
        return len(a) == len(b) and all(map(operator.is_, a, b))
    return bool(a == b)
