"""Samples that part ways, because `f` reads a value on which they disagree.

The run goes on with the commonest value, and the others are queued, by value, for runs of their
own. They stay in the batch and compute garbage, which is dropped.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from functx._core.agreement import same_as
from functx._vmap.interruption import Interruption
from functx._vmap.pieces import Rows, as_index, listed
from functx._vmap.randomness import Randomness


class Group(NamedTuple):
    """Samples that are still to run, and the `Randomness.path` to which they are bound."""

    rows: Rows
    path: tuple[bool, ...] = ()


class Branches:
    """The `Arbiter` of one run on the samples at `rows`.

    Attributes:
        goes_on: Whether to go on after a split. If not, each side starts again without the other.
        present: The positions of the samples that are still in the run, or None for all.
        queued: The others.
    """

    def __init__(self, watcher: object, randomness: Randomness, rows: Rows, goes_on: bool) -> None:
        self.watcher, self.randomness, self.rows, self.goes_on = watcher, randomness, rows, goes_on
        self.present: list[int] | None = None
        self.queued: list[Group] = []

    def pick(self, values: Tensor) -> Tensor:
        is_bound = self.randomness.binds_samples()
        if is_bound and not self.randomness.is_deciding:  # Drawing it again could take for ever.
            failure = RuntimeError("f reads an integer or a size after it has drawn random numbers")
            raise Interruption(self.watcher, failure=failure)
        if self.present is None and same_as(values, values[0]).all():
            return values[0]
        sides = self._sides(values)
        if len(sides) > 1:
            if self.randomness.is_repeating():
                raise Interruption(self.watcher, redrawn=True)
            for key, positions in sides[:-1]:
                path = (*self.randomness.path, key) if is_bound else ()
                self.queued.append(Group(self._rows_at(positions), path))
            key, self.present = sides[-1]
            if is_bound:
                self.randomness.path.append(key)
            if is_bound or not self.goes_on:
                raise Interruption(self.watcher)
        return values[sides[-1][1][0]]

    def require_all_present(self) -> None:
        if self.present is not None:
            raise Interruption(self.watcher)

    def present_rows(self) -> Rows:
        """The rows of the samples that are still in the run."""
        return self.rows if self.present is None else self._rows_at(self.present)

    def _sides(self, values: Tensor) -> list[tuple[Any, list[int]]]:
        """Each value with the positions that have it, the commonest last."""
        values = values.cpu()
        at = (
            torch.arange(len(values), device="cpu")
            if self.present is None
            else as_index(self.present)
        )
        own = values[at]
        if own.dtype == torch.bool and own.ndim == 1:  # Sorting takes four times as long.
            parts = [x for x in (at[~own], at[own]) if len(x)]
        else:
            kinds = own.long().unique(return_inverse=True, dim=0 if own.ndim > 1 else None)[1]
            parts = at[kinds.argsort(stable=True)].split(kinds.bincount().tolist())
        return [(values[x[0]].tolist(), x.tolist()) for x in sorted(parts, key=len)]

    def _rows_at(self, positions: list[int]) -> list[int]:
        self.rows = rows = listed(self.rows)
        return [*map(rows.__getitem__, positions)]
