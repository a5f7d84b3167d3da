"""Noticing and undoing draws from `random` and NumPy, which no mode of torch sees."""

import ctypes
import random
import sys
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

from functx._effects.reach import is_installed


class Generators:
    """The present states of the global generators, and of those among `objects`.

    `objects` come from `reachable(f, args)`. A state cannot tell which thread has drawn.
    """

    def __init__(self, objects: Iterable[Any]) -> None:
        kinds, shared = _known(sys.modules.get("numpy"))
        found = list(shared)
        for x in objects:
            if issubclass(kind := type(x), kinds):
                found.append(x)
            elif kind is type:
                found += _of_library(x.__module__, kinds)
        distinct = {id(x): x for x in found if not isinstance(x, random.SystemRandom)}
        self._states = [(x, _state_of(x)) for x in distinct.values()]

    def drawn(self) -> str | None:
        """The library of a generator that has since moved on, or None."""
        for x, state in self._states:
            if not _same(_state_of(x), state):
                return "random" if isinstance(x, random.Random) else "numpy.random"
        return None

    def present(self) -> "Generators":
        """The states that the same generators have now."""
        return Generators([x for x, _ in self._states])

    def rewind(self) -> None:
        """Put every generator back in its state."""
        for x, state in self._states:
            if isinstance(x, random.Random):
                x.setstate(state)
            elif hasattr(x, "set_state"):
                x.set_state(state)
            else:
                getattr(x, "bit_generator", x).state = state


@cache
def _known(numpy: Any) -> tuple[tuple[type, ...], list[Any]]:
    """The types of generators, and the objects behind the functions of `random` and NumPy."""
    shared = [random.seed.__self__]  # type: ignore[attr-defined]
    if numpy is None:
        return (random.Random,), shared
    kinds = numpy.random.RandomState, numpy.random.Generator, numpy.random.BitGenerator
    return (random.Random, *kinds), [*shared, numpy.random.get_state.__self__]


@cache
def _of_library(module: str, kinds: tuple[type, ...]) -> list[Any]:
    """The generators beside a library's class, as the walk does not enter its globals."""
    names = getattr(sys.modules.get(module), "__dict__", {}) if is_installed(module) else {}
    return [x for x in list(names.values()) if issubclass(type(x), kinds)]


def _state_of(x: Any) -> Any:
    if type(x) is random.Random:
        return _state_while(x, (_memory_of(x), x.gauss_next))  # type: ignore[attr-defined]
    if isinstance(x, random.Random):
        return x.getstate()
    if not hasattr(x, "get_state"):
        return getattr(x, "bit_generator", x).state
    api = sys.modules["numpy"].random
    if x is api.get_state.__self__ and type(bits := api.get_bit_generator()) is api.MT19937:
        return _state_while(x, _memory_of(x) + _memory_of(bits))
    return x.get_state(legacy=False)


@lru_cache(maxsize=2)
def _state_while(x: Any, memory: Any) -> Any:
    """Copying these states takes 10 to 40 µs, and each lies wholly in its objects' own `memory`."""
    return x.getstate() if isinstance(x, random.Random) else x.get_state(legacy=False)


def _memory_of(x: Any) -> bytes:
    header = object.__basicsize__
    return ctypes.string_at(id(x) + header, type(x).__basicsize__ - header)


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(x, b[key]) for key, x in a.items())
    return a.tobytes() == b.tobytes() if hasattr(a, "tobytes") else a == b
