"""Reading a value that `vmap` batches into Python, where all samples must then share it.

torch's `vmap` can only go on if its samples agree. functx's picks one value, and runs the samples
that have another again.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from torch import Tensor

from functx._torch.calls import unseen
from functx._torch.running import outside_transforms
from functx._torch.wrappers import batch_levels, whole_batch


class Arbiter(Protocol):
    """What a run of functx's `vmap` does about samples that disagree."""

    def pick(self, values: Tensor) -> Tensor:
        """One of `values` `[samples, ...]`. The samples that have another leave the run."""

    def require_all_present(self) -> None:
        """Start the run again if any sample has left it."""


class _Running(threading.local):
    def __init__(self) -> None:
        self.arbiters: dict[int, Arbiter] = {}  # by the level of their `vmap`


_running = _Running()


@contextmanager
def arbitrating(level: int, arbiter: Arbiter) -> Iterator[None]:
    """Have `arbiter` speak for the `vmap` at `level`."""
    outer = _running.arbiters
    _running.arbiters = outer | {level: arbiter}
    try:
        yield
    finally:
        _running.arbiters = outer


def is_innermost(arbiter: Arbiter) -> bool:
    """Whether no other run of functx's `vmap` has begun inside that of `arbiter`."""
    return next(reversed(_running.arbiters.values()), None) is arbiter


def is_arbitrated(x: Tensor) -> bool:
    """Whether a run of functx's `vmap` batches `x`."""
    return not batch_levels(x).isdisjoint(_running.arbiters)


def agreed(x: Tensor) -> Tensor:
    """`x` as a plain constant, the same for every sample that goes on.

    The outermost `vmap` settles first, on all that the inner ones hold for each of its samples.
    """
    levels, values = sorted(batch_levels(x)), whole_batch(x)
    with unseen(), outside_transforms():
        for level in levels:
            if len(values) == 0:
                values = values.new_zeros(values.shape[1:])
            elif level in _running.arbiters:
                values = _running.arbiters[level].pick(values)
            elif same_as(values, values[0]).all():
                values = values[0]
            else:
                raise ValueError(
                    "f reads a value that differs between the samples of torch's vmap, for a "
                    "branch, a size or a Python number; use functx.vmap in its place"
                )
    return values


def same_as(values: Tensor, one: Tensor) -> Tensor:
    """Which of `values` `[samples, ...]` equal `one`."""
    same = values == one
    return same if same.ndim == 1 else same.flatten(1).all(1)


def require_all_present() -> None:
    """Before code that may not end on the garbage which samples compute once they have left."""
    for arbiter in _running.arbiters.values():
        arbiter.require_all_present()


@contextmanager
def already_agreed() -> Iterator[None]:
    """For code that runs again, and reads only what the samples agreed on the first time."""
    outer, _running.arbiters = _running.arbiters, {}
    try:
        yield
    finally:
        _running.arbiters = outer
