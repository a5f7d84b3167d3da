"""Notes on tensors, which hold while a tensor lives and is not written to."""

from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from functx._torch.watched import operator_watcher, writes_to

_N = TypeVar("_N")


class Memory(Generic[_N]):
    """Keeps no tensor alive that has a note.

    A note does not cross into or out of a block whose operators are watched, since `checkpoint`
    runs such a block again on other tensors, and must see it do the same.

    Attributes:
        is_used: Whether a note was ever made. Until then no call needs a closer look.
    """

    def __init__(self) -> None:
        self.is_used = False
        self._notes: Any = None
        self._by_watcher: Any = None
        self._latest: Any = {}  # the notes to which one was last added

    def notes(self) -> dict[Tensor, tuple[_N, int]]:
        """Each note that may hold here, with the count of writes at which it was made."""
        if self._notes is None:
            self._notes = {} if is_dynamo_compiling() else WeakIdKeyDictionary()
        if is_dynamo_compiling() or (watcher := operator_watcher()) is None:
            return self._notes
        if self._by_watcher is None:
            self._by_watcher = WeakKeyDictionary()
        if watcher not in self._by_watcher:
            self._by_watcher[watcher] = WeakIdKeyDictionary()
        return self._by_watcher[watcher]

    def take_from_block(self, results: list[Tensor]) -> None:
        """Let the notes on the `results` of the block that has just ended hold outside it."""
        inside = self._latest
        for x in results:
            if x in inside and inside[x][1] == writes_to(x):
                self.note(x, inside[x][0])

    def recall(self, slots: dict[Any, Any]) -> dict[Any, _N]:
        """The notes on those of a call's arguments that have one, by their position or name."""
        found = {}
        if self.is_used:
            notes = self.notes()
            for key, x in slots.items():
                if isinstance(x, Tensor) and x in notes and notes[x][1] == writes_to(x):
                    found[key] = notes[x][0]
        return found

    def note(self, x: Tensor, note: _N) -> None:
        """Remember `note` of `x` as it is now."""
        self.is_used, self._latest = True, self.notes()
        self._latest[x] = (note, writes_to(x))

    def forget(self, x: Tensor) -> None:
        """Drop the note on `x`, if there is one."""
        if self.is_used and x in self.notes():
            del self.notes()[x]
