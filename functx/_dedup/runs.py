"""The runs of `f` in one call: watched, and each from the state in which the call found it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from functx._dedup.mixing import Slices
from functx._dedup.watching import NeedsAll, refuse_draw, refusing_batch_norm
from functx._effects.bindings import Bindings
from functx._effects.draws import Draw, Source, set_state, state_of, watching_draws
from functx._effects.generators import Generators
from functx._effects.journal import Journal
from functx._effects.reach import reachable
from functx._effects.writes import written_by_operator
from functx._torch.calls import tensors_in, unseen
from functx._torch.graph import leaf_of, running_node
from functx._torch.intercepting import unwatched
from functx._torch.operators import Operator
from functx._torch.questions import is_plain
from functx._torch.running import outside_transforms
from functx._torch.wrappers import version_of, whole_batch


class Runs:
    """Notes what runs of `f` on `arguments` change outside themselves, so as to undo it.

    Attributes:
        drew: Whether a run has drawn random numbers, as `allow_random` lets it.
    """

    def __init__(self, f: Callable[..., Any], arguments: Any, allow_random: bool) -> None:
        self.f, self.allow_random, self.drew = f, allow_random, False
        objects = reachable(f, arguments)
        self._generators, self._bindings = Generators(objects), Bindings(objects)
        self._journal = Journal(has_made=lambda _: False)
        self._sources: dict[Source, Tensor] = {}
        with unseen(), unwatched(), outside_transforms():  # No operator shows `x.data = y`.
            held = [x for x in self._bindings.tensors() if is_plain(x) and not x.requires_grad]
            self._data = [(x, x.data) for x in held if torch.func.debug_unwrap(x) is x]

    @contextmanager
    def watching(self, slices: Slices, compiled: bool = False) -> Iterator[None]:
        """One run, of whose operators `slices` is told.

        `compiled` code, if it may run, allocates unseen and writes to that memory with `out=`.
        """

        def run(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            for x in () if compiled and "out" in kwargs else written_by_operator(op, args, kwargs):
                if slices.is_outside(x):
                    if any(map(slices.holds_any, tensors_in(args, kwargs))):
                        raise NeedsAll("f writes what it computes into a tensor from outside")
                    self._journal.before_write(x)
            leaf = (node := running_node()) and leaf_of(node)  # No operator shows a first `.grad`.
            if (
                leaf is not None
                and leaf.grad is None
                and any(map(slices.holds_any, tensors_in(args)))
                and slices.is_outside(leaf)
            ):
                raise NeedsAll("f takes a backward pass into the .grad of a tensor from outside")
            result = op(*args, **kwargs)
            slices.note(op, args, kwargs, result)
            return result

        with refusing_batch_norm(self.f, _stop_at_lazy), watching_draws(self._notice, run):
            yield
        if library := self._generators.drawn():
            if not self.allow_random:
                raise NeedsAll(f"f draws from {library}; allow_random=True would share the draws")
            self.drew = True

    def stamp(self) -> int:
        """A number that changes with the tensors that `f` holds, and with the grad mode."""
        with unseen():
            versions = [(id(x), version_of(x), x.requires_grad) for x in self._bindings.tensors()]
        return hash((torch.is_grad_enabled(), *versions))

    def state(self) -> list[Tensor]:
        """A copy of the tensors that the last run has changed or assigned."""
        written = [change.read() for change in self._journal.changes.values()]
        assigned = [whole_batch(x) for x in tensors_in(self._bindings.assigned())]
        moved = [x.detach() for x, _ in self._with_new_data()]
        with outside_transforms():
            return [x.clone() for x in [*written, *assigned, *moved] if x is not None]

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For work that no run of `f` repeats. What it changes is undone and forgotten."""
        journal, self._journal = self._journal, Journal(self._journal.has_made)
        try:
            yield
        finally:
            self.undo()
            self._journal = journal

    def undo(self) -> None:
        """Go back to the state that the call found."""
        self._journal.undo()
        self._bindings.undo()
        for x, data in self._with_new_data():
            with outside_transforms():
                x.data = data
        if self._generators.drawn():
            self._generators.rewind()
        while self._sources:
            set_state(*self._sources.popitem())

    def _with_new_data(self) -> list[tuple[Tensor, Tensor]]:
        with unseen():
            return [
                (x, old)
                for x, old in self._data
                if x.untyped_storage() is not old.untyped_storage()
            ]

    def _notice(self, draw: Draw) -> None:
        if not self.allow_random:
            refuse_draw(draw)
            raise NeedsAll(
                "f draws from its own generator; allow_random=True would share the draws"
            )
        self.drew = True
        if draw.source not in self._sources:
            self._sources[draw.source] = state_of(draw.source)


def _stop_at_lazy(module: nn.Module) -> None:
    raise NeedsAll(f"{type(module).__name__} is about to draw its first weights")
