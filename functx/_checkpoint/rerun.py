"""Repeating a first run, as a pure function of the tensors that it read.

`f` runs as Python now stands, and is compared with the first run. Only if it differs are Python's
values rewound for another try, since other threads may be using them.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from functx._checkpoint.fingerprints import Fingerprints
from functx._checkpoint.first_run import FirstRun
from functx._checkpoint.guises import dressed
from functx._checkpoint.second_run import NotRepeatableError, SecondRun, not_repeatable
from functx._checkpoint.settings import Settings
from functx._core.log import log_slow_path
from functx._effects.draws import Draw
from functx._effects.journal import Journal
from functx._effects.reads import Read
from functx._torch.calls import Calls, unseen
from functx._torch.modules import before_each_module
from functx._torch.trees import torch_pytree


class Rerun:
    """From tensors like the `inputs` of a first run to its `outputs`. It holds neither.

    Attributes:
        ends: Where each output came from, among the first run's steps.
    """

    def __init__(self, first: FirstRun) -> None:
        self.f, self.arguments, self.structure = first.f, first.arguments, first.structure
        self.reads, self.written, self.guises = list(first.inputs), set(first.written), first.guises
        self.draws, self.drawn = first.draws, first.drawn
        self.settings, self.steps, self.snapshot = Settings(), first.steps, first.snapshot
        kept = [x for read, x in first.inputs.items() if read not in self.written]
        self.fingerprints = Fingerprints(kept, first.outputs, first.dtypes)
        with unseen():
            self.shapes = {at: y.shape for at, y in first.outputs.items()}
            self.ends = {at: self.steps.source_of(y) for at, y in first.outputs.items()}
            self._sources = {x.device for x in kept} | {draw.source for draw in self.drawn}
        if self.snapshot.generators and not self.snapshot.generators.drawn():
            self.snapshot.generators = None
        self._rewinds = bool(self.snapshot.generators) and threading.active_count() == 1

    def __call__(self, inputs: Sequence[Tensor], chosen: list[int]) -> list[Tensor]:
        """The outputs at `chosen`. `inputs` must be new tensors, if only by `detach`."""
        self.fingerprints.check_versions()
        present, difference = self.snapshot.present(), None
        if not self._rewinds:
            try:
                return self._run(inputs, chosen, lambda: self.snapshot.differs_from(present))
            except NotRepeatableError as error:
                if not self.snapshot.differs_from(present):
                    raise
                difference = str(error)
            log_slow_path("checkpoint runs f a third time, as a Python value that it reads changed")
        self._rewinds = True
        try:
            with self.snapshot.rewound(present):
                return self._run(inputs, chosen, lambda: False)
        except Exception as error:
            if difference is None or isinstance(error, ValueError | torch.OutOfMemoryError):
                raise
            raise NotRepeatableError(difference) from error

    def _run(
        self, inputs: Sequence[Tensor], chosen: list[int], can_rewind: Callable[[], bool]
    ) -> list[Tensor]:
        given = {
            read: dressed(x.clone() if read in self.written else x, self.guises.get(read))
            for read, x in zip(self.reads, inputs, strict=True)
        }
        run = SecondRun(given, len(self.drawn))
        leaves = [self._argument(x, given) if isinstance(x, Read) else x for x in self.arguments]
        args, kwargs = torch_pytree.tree_unflatten(leaves, self.structure)
        with (
            self.draws.undoing_seeds(self._sources),
            _discarding_assignments(self.f, run),
            self.settings.applied(Calls(run.call, substitutes=True)),
            self.draws.repeating(run.operator) as run.drawn,
        ):
            try:
                result = self.f(*args, **kwargs)
            except Exception as error:
                error.add_note("checkpoint was running f again, for the backward pass.")
                raise
        found = dict(enumerate(torch_pytree.tree_leaves(result)))
        if difference := self._difference(run, {at: found.get(at) for at in chosen}, can_rewind):
            raise not_repeatable(difference)
        return [found[at] for at in chosen]

    def _argument(self, read: Read, given: dict[Read, Tensor]) -> Tensor:
        """The argument itself, if `f` may know it by its identity and a mode sees all its uses."""
        x = read.original()
        is_known = read in self.guises or id(x) in self.snapshot.tensors
        return x if x is not None and is_known and not read.is_exposed else given[read]

    def _difference(
        self, run: SecondRun, outputs: dict[int, Any], can_rewind: Callable[[], bool]
    ) -> str | None:
        if run.unread:
            return "read fewer tensors"
        if _kinds(run.drawn) != _kinds(self.drawn):
            return "drew other random numbers"
        with unseen():
            if any(getattr(y, "shape", None) != self.shapes[at] for at, y in outputs.items()):
                return "returned other results"
            ends = [run.steps.source_of(y) for y in outputs.values()]
        comparison = ends, self.steps, [self.ends[at] for at in outputs]
        difference = run.steps.difference(*comparison, strictly=True)
        if difference and not can_rewind():
            difference = run.steps.difference(*comparison, strictly=False)
        return difference or (
            None if self.fingerprints.match(outputs) else "returned other results"
        )


def _kinds(drawn: list[Draw]) -> list[tuple[str, torch.device]]:
    return [(draw.name, draw.device) for draw in drawn]


@contextmanager
def _discarding_assignments(f: Callable[..., Any], run: SecondRun) -> Iterator[None]:
    """Undo each assignment of a tensor or a number to a module's attribute."""
    journal = Journal(run.has_made)
    if isinstance(owner := getattr(f, "__self__", None), nn.Module):
        journal.before_module(owner)
    try:
        with before_each_module(journal.before_module):
            yield
    finally:
        with unseen():
            journal.undo()
