"""The Python values that a function could read at one moment, kept so that it can see them again.

No tensor is kept alive. A name whose value has gone keeps its present one, which will do for a
tensor, since a second run is handed substitutes anyway.
"""

import gc
import operator
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from functx._effects.generators import Generators
from functx._effects.reach import ATOMS, is_entered, is_installed, named_globals, reachable

_MUTABLE = (dict, OrderedDict, list)
_ARRAY_BYTES = 2**20  # A larger array is not copied.
_COPIES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by array


class _Weak(weakref.ref[Any]):
    """Told from a weak reference of the user's by its type."""


class _Global(NamedTuple):
    space: dict[str, Any]
    name: str


_GONE = object()
Contents = dict[Any, Any]
_EMPTY: Contents = {}  # Each module has a dozen empty tables of hooks.


class Snapshot:
    """The variables, attributes, lists, dicts, arrays and generators that `roots` lead to.

    Attributes:
        generators: Set it to None if they need no rewinding.
        tensors: The ids of the tensors that a variable or an attribute held.
    """

    def __init__(self, *roots: Any) -> None:
        objects = reachable(*roots, libraries=False)
        self.generators: Generators | None = Generators(objects)
        self.tensors: set[int] = set()
        self._heavy = _holding_tensors(objects)
        self._places: dict[Any, Any] = {}
        self._contents: dict[Any, Contents] = {}
        array = getattr(sys.modules.get("numpy"), "ndarray", None)
        for x in objects:
            if (kind := type(x)) in _MUTABLE or kind is SimpleNamespace:
                if id(x) not in self._heavy:
                    self._note(vars(x) if kind is SimpleNamespace else x)
            elif kind is FunctionType and not is_installed(x.__globals__.get("__name__")):
                for cell in x.__closure__ or ():
                    self._note(cell)
                for space, name in named_globals(x):
                    self._note(_Global(space, name), (id(space), name))
            elif issubclass(kind, type):
                if not is_installed(x.__module__):
                    self._note(x)
            elif kind is array:
                if x.flags.writeable and x.nbytes <= _ARRAY_BYTES and not x.dtype.hasobject:
                    self._note(x)
            elif _is_instance(x) and (
                isinstance(x, nn.Module) or not is_installed(kind.__module__)
            ):
                self._note(_Weak(x), id(vars(x)))

    def present(self) -> "Present":
        """What the same places hold now."""
        contents = {key: _read(place) for key, place in self._places.items()}
        return Present(contents, self.generators and self.generators.present())

    def differs_from(self, present: "Present") -> bool:
        """Whether rewinding from `present` could change anything."""
        pairs = [(self._contents[key], now) for key, now in present.contents.items()]
        return bool(self.generators) or not all(_same(_found(*pair), pair[1]) for pair in pairs)

    def restore(self, present: "Present | None" = None) -> None:
        """Have everything be as it was."""
        for key, place in self._places.items():
            now = _read(place) if present is None else present.contents[key]
            _write(place, _found(self._contents[key], now))
        if self.generators:
            self.generators.rewind()

    @contextmanager
    def rewound(self, present: "Present") -> Iterator[None]:
        """Have everything be as it was inside the block, and as in `present` after it."""
        try:
            self.restore(present)
            yield
        finally:
            for key, place in self._places.items():
                _write(place, present.contents[key])
            if present.generators:
                present.generators.rewind()

    def _note(self, place: Any, key: Any = None) -> None:
        if (key := key or id(place)) not in self._places:
            self._places[key] = place
            self._contents[key] = contents = _read(place)
            for name, x in contents.items():
                if type(x) not in ATOMS:
                    contents[name] = self._kept(x)

    def _kept(self, x: Any) -> Any:
        if type(x) in _MUTABLE and not x:  # The walk passes over it.
            self._places[id(x)], self._contents[id(x)] = x, _EMPTY
        elif isinstance(x, Tensor):
            self.tensors.add(id(x))
            return _Weak(x)
        elif id(x) in self._heavy:
            return _Weak(x) if _is_instance(x) else _GONE
        return x


class Present(NamedTuple):
    """The contents of a snapshot's places at a later moment."""

    contents: dict[Any, Contents]
    generators: Generators | None


def _is_instance(x: Any) -> bool:
    kind = type(x)
    return bool(kind.__dictoffset__ and kind.__weakrefoffset__) and not issubclass(kind, type)


def _holding_tensors(objects: list[Any]) -> set[int]:
    """The ids of the data that may. Each comes before its items in `objects`."""
    heavy: set[int] = set()
    for x in reversed(objects):
        if not callable(x) and (
            (_is_instance(x) and not is_entered(type(x)))
            or any(issubclass(type(y), Tensor) or id(y) in heavy for y in gc.get_referents(x))
        ):
            heavy.add(id(x))
    return heavy


def _read(place: Any) -> Contents:
    if isinstance(place, dict):
        return dict(place) if place else _EMPTY
    if isinstance(place, list):
        return dict(enumerate(place))
    if isinstance(place, _Weak):
        return dict(getattr(place(), "__dict__", {}))
    if isinstance(place, type):
        return {name: x for name, x in vars(place).items() if type(x) in (bool, int, float)}
    if isinstance(place, _Global):
        return {0: place.space[place.name]} if place.name in place.space else {}
    if isinstance(place, CellType):
        with suppress(ValueError):
            return {0: place.cell_contents}
        return {}
    # An array that keeps its contents has one copy, however many calls see it.
    copy = _COPIES.get(id(place))
    if copy is None or _bits(copy) != _bits(place):
        copy = _COPIES[id(place)] = place.copy()
    return {0: copy}


def _write(place: Any, contents: Contents) -> None:
    if _same(contents, now := _read(place)):
        return
    if isinstance(place, _Weak):
        place = getattr(place(), "__dict__", {})
    if isinstance(place, dict):
        if list(now) != list(contents):
            place.clear()
        place.update(contents)
    elif isinstance(place, list):
        place[:] = contents.values()
    elif isinstance(place, type):
        for name, x in contents.items():
            setattr(place, name, x)
    elif contents and isinstance(place, _Global):
        place.space[place.name] = contents[0]
    elif contents and isinstance(place, CellType):
        place.cell_contents = contents[0]
    elif contents and contents[0].shape == place.shape:
        place[...] = contents[0]


def _found(then: Contents, now: Contents) -> Contents:
    """`then`, with what is `now` in the place of each value that has gone."""
    found = {}
    for name, x in then.items():
        if type(x) is _Weak:
            x = _GONE if (alive := x()) is None else alive
        if x is not _GONE or name in now:
            found[name] = now[name] if x is _GONE else x
    return found


def _same(a: Contents, b: Contents) -> bool:
    return list(a) == list(b) and all(map(operator.is_, a.values(), b.values()))


def _bits(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()
