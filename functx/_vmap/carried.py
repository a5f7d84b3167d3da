"""Python state that `f` changes and reads, such as a position or the previous sample.

A loop carries it from each sample to the next, and one run on all of them would not. But a cache,
or a variable that a hook has just filled, carries nothing. A second run tells the two apart.
"""

from collections.abc import Iterable
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from functx._effects.variables import Variables
from functx._torch.questions import can_read_values
from functx._torch.running import outside_transforms
from functx._torch.wrappers import whole_batch
from functx._vmap.state import same_bits

_HARMLESS = WeakKeyDictionary[CodeType, set[Any]]()  # variables whose tensors are only passed on


class Carried:
    """That of one call, whose `f` and `arguments` lead to the objects in `reached`.

    Attributes:
        found: The state as the call found it.
    """

    def __init__(self, reached: list[Any], arguments: Iterable[Any] = ()) -> None:
        self._roots = reached, list(arguments)
        self.found = Variables(*self._roots)
        self._is_harmless = not self.found.codes
        self._first: tuple[list[Tensor], Variables] | None = None  # results, and the state left

    def name(self) -> str | None:
        """Of what has changed, unless that is known to carry nothing."""
        if self._is_harmless:
            return None
        return self.found.changed() or ("an iterator" if self.found.has_moved_on() else None)

    def is_tried(self) -> bool:
        """Whether the next run is the second one."""
        return self._first is not None and not self._is_harmless

    def accepts(self, results: list[Tensor]) -> bool:
        """Whether a run's `results` hold for all its samples. If not, the next must repeat it."""
        if (name := self.name()) is None:
            return True
        known, key = _HARMLESS.setdefault(self.found.codes[0], set()), (name, *self.found.codes[1:])
        if key in known and not (self.found.changed(fills=False) or self.found.has_moved_on()):
            self._is_harmless = True
        elif self._first is None:
            self._first = results, Variables(*self._roots)
            return False
        else:
            first, left = self._first
            self._is_harmless = not left.changed(fills=False) and _agree(first, results)
            if self._is_harmless and left.changed():
                known.add(key)
        return self._is_harmless


def _agree(first: list[Tensor], second: list[Tensor]) -> bool:
    if [x.shape for x in first] != [x.shape for x in second]:
        return False
    if not can_read_values(*first):
        return True
    pairs = [(whole_batch(a), whole_batch(b)) for a, b in zip(first, second, strict=True)]
    with outside_transforms():
        return all(same_bits(*pair) for pair in pairs)
