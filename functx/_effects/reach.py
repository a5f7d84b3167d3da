"""The Python objects that a function can reach, found without running it.

The walk follows closures, defaults, attributes and items, and the globals that the user's own code
names. It takes a whole level at a time, as it runs on every call of some transforms.
"""

import gc
import logging
import site
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable
from functools import cache, lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

_DEPTH = 8  # steps from a function or a module. An object and its `__dict__` may take one each.
_LONG = 256  # A longer container is data, unless it starts with a module or a generator.
ATOMS = {int, float, complex, bool, str, bytes, type(None)}
_LEAVES = ATOMS | {Tensor, nn.Parameter}
_CONTAINERS = {dict, OrderedDict, list, tuple, set, frozenset, deque}
_ENDS = (Tensor, ModuleType, CodeType, logging.Logger)
# The objects of these libraries only hold what the user has put into them.
_HOLDERS = ("builtins", "functools", "types", "collections", "functx._checkpoint.transform")


def reachable(*roots: Any, libraries: bool = True) -> list[Any]:
    """The objects that `roots` lead to, but for numbers, strings, tensors and empty containers.

    Without `libraries`, the objects of a library are not entered, unless they are modules.
    """
    found: dict[int, Any] = {}
    starts = list(roots)
    while starts:
        level, starts = starts, []
        for _ in range(_DEPTH):
            plain = []
            for x in [
                x for x in level if (x if type(x) in _CONTAINERS else type(x) not in _LEAVES)
            ]:
                if (kind := type(x)) in _CONTAINERS:
                    if id(x) not in found and (len(x) <= _LONG or not _is_data(x)):
                        found[id(x)] = x
                        plain.append(x)
                elif id(x) not in found and not issubclass(kind, _ENDS):
                    found[id(x)] = x
                    if issubclass(kind, nn.Module):
                        starts += (kind, *vars(x).values())
                    elif kind is FunctionType:
                        starts += _of_function(x)
                    elif not issubclass(kind, type):
                        if libraries or is_entered(kind):
                            plain.append(x)
                    elif not is_installed(x.__module__):
                        starts += (*x.__bases__, *vars(x).values())
            if not (level := gc.get_referents(*plain)):
                break
    return list(found.values())


def is_entered(kind: type) -> bool:
    """Whether the walk looks into objects of this type even without `libraries`."""
    return kind.__module__ in _HOLDERS or not is_installed(kind.__module__)


def named_globals(f: FunctionType) -> list[tuple[dict[str, Any], str]]:
    """The namespace and name of each global, as `rng` or `utils.rng`, that the user's `f` names."""
    if is_installed(f.__globals__.get("__name__")):
        return []
    names, spaces, found = _names_in(f.__code__), [f.__globals__], []
    for space in spaces:
        for name in names & space.keys():
            found.append((space, name))
            x = space[name]
            is_own = type(x) is ModuleType and not is_installed(x.__name__)
            if is_own and all(vars(x) is not other for other in spaces):
                spaces.append(vars(x))
    return found


@cache
def is_installed(module: str | None) -> bool:
    """Whether a Python module is a library's, whose globals lead to all the rest of it."""
    package = str(module).partition(".")[0]
    if package in ("functx", "torch") or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return file.startswith((*site.getsitepackages(), site.getusersitepackages()))


def _of_function(f: FunctionType) -> list[Any]:
    named = [space[name] for space, name in named_globals(f)]
    return [*(f.__closure__ or ()), f.__defaults__, f.__kwdefaults__, vars(f), *named]


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, CodeType)]
    return frozenset(code.co_names).union(*inner)


def _is_data(container: Iterable[Any]) -> bool:
    first = next(iter(container.values() if isinstance(container, dict) else container), None)
    is_generator = str(type(first).__module__).startswith(("random", "numpy.random"))
    return not (is_generator or isinstance(first, nn.Module))
