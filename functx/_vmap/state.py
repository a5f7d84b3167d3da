"""What `f` changes outside itself, such as the vectors of spectral norm.

`f` runs once for each chunk, group or sample. Every run starts from the state that the call found,
and must end in the same state as the first, in which the call then leaves it.
"""

from typing import Any

import torch
from torch import Tensor

from functx._effects.journal import Change, Journal
from functx._torch.calls import unseen
from functx._torch.graph import nodes_so_far
from functx._torch.modules import buffer_table
from functx._torch.questions import is_plain
from functx._torch.running import outside_transforms, transform_count
from functx._torch.wrappers import batch_levels, history_since, storage_id, whole_batch

WRITES_A_SAMPLE = (
    "f writes values that depend on the sample into a parameter, a buffer or another tensor that "
    "it did not make, so each sample would see another model; return them as aux, or switch the "
    "update off, as .eval() often does"
)


class State:
    """The changes of one call.

    Attributes:
        level: That of the call's `vmap`.
        made: By storage, the function that made each tensor, unless that `vmap` batches it.
        tainted: The changes that would have been by a sample's values, had `vmap` allowed them.
    """

    def __init__(self) -> None:
        self.level, self.first_node = transform_count() + 1, nodes_so_far()
        self.made: dict[int | None, Any] = {None: None}
        self.journal = Journal(self.has_made)
        self.tainted: list[Change] = []
        self._wanted: dict[Any, Tensor] | None = None  # what the first run left
        # No mode sees `from_numpy`, so such memory is state only once a second run writes to it.
        self._borrowed: set[int | None] = set()
        self._doubtful: dict[Any, Tensor] = {}

    def batches(self, x: Tensor) -> bool:
        """Whether the call's own `vmap` batches `x`."""
        return self.level in batch_levels(x)

    def has_made(self, x: Tensor) -> bool:
        """Whether `x` cannot have been there before the run."""
        if storage_id(x) in self.made or self.batches(x):
            return True
        return (since := history_since(x)) is not None and since >= self.first_node

    def start_run(self) -> None:
        """Go back to the state that the call found."""
        self.journal.undo()
        self.first_node, self._borrowed = nodes_so_far(), set()

    def before_write(self, x: Tensor) -> None:
        """`x`, which the run has not made, is about to be written in place."""
        if history_since(x) is not None and torch.is_grad_enabled():
            raise ValueError(
                "f writes into a tensor that it did not make and that has a graph, which cannot "
                "be put back for the next sample; write into a clone of it"
            )
        self.before_exposing(x)

    def before_exposing(self, x: Tensor) -> None:
        """The same, for where it may be written without a graph, as through NumPy."""
        plain, key = torch.func.debug_unwrap(x), storage_id(x)
        is_new = key not in self.journal.changes and is_plain(plain)
        if key in self._doubtful or (is_new and not plain.untyped_storage().resizable()):
            self._borrowed.add(key)
        self.journal.before_write(x)

    @property
    def has_changed(self) -> bool:
        """Whether the runs leave another state than they found."""
        return bool(self._wanted or self._doubtful or self.journal.assignments())

    def end_run(self) -> None:
        """Refuse a state other than the one that the first run left."""
        left, wanted = self._assigned_buffers() | self._written_tensors(), self._wanted
        if wanted is None:
            self._wanted = left
        elif left or wanted:
            with unseen(), outside_transforms():
                if left.keys() != wanted.keys() or not all(
                    map(same_bits, left.values(), map(wanted.get, left))
                ):
                    raise ValueError(WRITES_A_SAMPLE)

    def _assigned_buffers(self) -> dict[Any, Tensor]:
        found = {}
        assignments = self.journal.assignments()
        if not assignments:  # Then there is no need to look again before the next run.
            self.journal.modules = {}
        for module, table, name in assignments:
            if table is buffer_table(module):
                if self.batches(table[name]):
                    raise ValueError(WRITES_A_SAMPLE)
                table[name] = found[module, name] = whole_batch(table[name])
        return found

    def _written_tensors(self) -> dict[Any, Tensor]:
        found, changes = {}, self.journal.changes
        for key, change in list(changes.items()):
            with unseen(), outside_transforms():
                if (value := change.read()) is None:  # It was a temporary.
                    del changes[key]
                    self._doubtful.pop(key, None)
                    (self._wanted or {}).pop(key, None)
                elif key in self._doubtful and key not in self._borrowed:  # one that a graph holds
                    value.copy_(self._doubtful.pop(key))
                    del changes[key]
                elif key in self._borrowed:
                    if not same_bits(value, self._doubtful.setdefault(key, value.clone())):
                        raise ValueError(WRITES_A_SAMPLE)
                elif any(change is other for other in self.tainted):
                    raise ValueError(WRITES_A_SAMPLE)
                elif not same_bits(value, change.before):
                    found[key] = value.clone()
        return found


def same_bits(x: Tensor, y: Any) -> bool:
    """Whether two plain tensors hold the same bytes."""
    return x.is_meta or torch.equal(_bits(x), _bits(y))


def _bits(x: Tensor) -> Tensor:
    return x.detach().flatten().contiguous().view(torch.uint8)
