"""What `f` changes outside itself, such as the vectors of spectral norm.

`f` runs once for each chunk, group or sample. Every run starts from the state that the call found,
and must end in the same state as the first, in which the call then leaves it.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from functx._torch.modules import buffer_table, mixes_the_batch, named_layers, parameter_table
from functx._torch.questions import is_plain
from functx._torch.running import outside_transforms
from functx._torch.wrappers import storage_id, whole_batch

UPDATES_STATISTICS = (
    "f updates running statistics, as BatchNorm does in training mode, which mixes the samples; "
    "call .eval() on the model, or use GroupNorm"
)
WRITES_A_SAMPLE = (
    "f writes values that depend on the sample into a parameter, a buffer or another tensor that "
    "it did not make, so each sample would see another model; return them as aux, or switch the "
    "update off, as .eval() often does"
)


@dataclass
class _Change:
    """One piece of state. `read` gives None once nothing else holds it: it was a temporary."""

    read: Callable[[], Tensor | None]
    undo: Callable[[], None]
    wanted: Tensor  # what every run must leave


class State:
    """The changes of one call."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.params = params
        self.made: set[int | None] = {None}  # the storages of the constants that `f` has made
        self.changes: dict[Any, _Change] = {}
        self.advanced = False
        # The parameters, buffers and attributes of each module, as this run first found them.
        self.modules: dict[nn.Module, tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = {}

    def rewind(self) -> None:
        """Go back to the state that the call found."""
        self._note_new_buffers()
        self.modules = {}
        if self.changes:
            with outside_transforms(), torch.no_grad():
                for change in reversed(self.changes.values()):
                    change.undo()

    def settle(self) -> None:
        """After a run, refuse a state other than the one that the first run left."""
        if self._note_new_buffers():
            raise ValueError(WRITES_A_SAMPLE)
        for key, change in list(self.changes.items()):
            with outside_transforms():
                if (value := change.read()) is None:
                    del self.changes[key]
                elif not self.advanced:
                    change.wanted = value.clone()
                elif not (value.is_meta or torch.equal(_bits(value), _bits(change.wanted))):
                    raise ValueError(WRITES_A_SAMPLE)
        self.advanced = True

    def note_made(self, x: Tensor, source: object) -> None:
        """`x` has no graph, and came from an operation whose first argument was `source`."""
        own = storage_id(x)
        if own not in self.made and not (isinstance(source, Tensor) and storage_id(source) == own):
            self.made.add(own)

    def is_outside(self, x: object) -> bool:
        """Whether `x` may be a tensor that was there before the call."""
        return isinstance(x, Tensor) and x.is_leaf and storage_id(x) not in self.made

    def belongs_to_the_model(self, x: Tensor) -> bool:
        """Whether `x` shares its memory with a parameter or a buffer."""
        own = [
            t for tables in self.modules.values() for table in tables[:2] for t in table.values()
        ]
        return storage_id(x) in {storage_id(t) for t in [*self.params, *own] if t is not None}

    def note_write(self, x: Tensor) -> None:
        """`x`, which `is_outside`, is about to be written in place."""
        x, key = torch.func.debug_unwrap(x), storage_id(x)
        if not is_plain(x) or (key in self.changes and self.changes[key].read() is not None):
            return
        storage, device = weakref.ref(x.untyped_storage()), x.device

        def read() -> Tensor | None:  # as bytes, which leaves the version counter of `x` alone
            if (alive := storage()) is None:
                return None
            with outside_transforms():
                return torch.empty(0, dtype=torch.uint8, device=device).set_(alive)

        def undo() -> None:
            if (memory := read()) is not None:
                memory[: len(before)] = before

        with outside_transforms():
            before = torch.clone(read())  # type: ignore[arg-type]
        self.changes[key] = _Change(read, undo, before)

    def note_new_data(self, x: Tensor) -> None:
        """`x`, which `is_outside`, is about to get other `.data`."""
        with outside_transforms():
            before = x.data
        change = _Change(x.detach, lambda: setattr(x, "data", before), before)
        self.changes.setdefault(("data", id(x)), change)

    def note_module(self, module: nn.Module) -> None:
        """`module` is about to run."""
        if module not in self.modules:
            for _, layer in named_layers(module):  # It may use its children without calling them.
                if layer not in self.modules:
                    buffers = dict(buffer_table(layer))
                    attributes = dict(vars(layer)) if buffers else {}
                    self.modules[layer] = dict(parameter_table(layer)), buffers, attributes
        elif torch.is_grad_enabled():  # `functional_call` may have given it other parameters.
            self.modules[module][0].update(parameter_table(module))
        if module.training and mixes_the_batch(module) and module.track_running_stats:
            raise ValueError(UPDATES_STATISTICS)

    @contextmanager
    def as_in_the_forward_pass(self) -> Iterator[list[tuple[Any, Any]]]:
        """Give the modules the tensors that they ran with, which checkpointing will run them on.

        Yields the tensors that are put in, each with the one that it replaces.
        """
        swaps = [
            (table, name, then, table[name])
            for module, (parameters, buffers, _) in self.modules.items()
            for table, old in [
                (parameter_table(module), parameters),
                (buffer_table(module), buffers),
            ]
            for name, then in old.items()
            if table.get(name, then) is not then
        ]
        try:
            for table, name, then, _ in swaps:
                table[name] = then
            yield [swap[2:] for swap in swaps]
        finally:
            for table, name, _, now in swaps:
                table[name] = now

    def _note_new_buffers(self) -> bool:
        """Find the buffers that `f` has replaced. True if one holds a batch of samples."""
        batched = False
        for module, (_, buffers, attributes) in self.modules.items():
            for name, before in buffers.items():
                now = buffer_table(module).get(name)
                # One from outside is the module's own, which `functional_call` has put back.
                if now is not before and now is not None and not self.is_outside(now):
                    buffer_table(module)[name] = plain = whole_batch(now)
                    batched = batched or plain.ndim > now.ndim
                    change = _replaced_buffer(module, name, before, attributes)
                    self.changes.setdefault((module, name), change)
        return batched


def _replaced_buffer(
    module: nn.Module, name: str, before: Tensor | None, attributes: dict[str, Any]
) -> _Change:
    def undo() -> None:
        buffer_table(module)[name] = before
        vars(module).update(attributes)  # One of them may say what the buffer holds.

    def read() -> Tensor:
        now = buffer_table(module)[name]
        return torch.empty(0) if now is None else now

    return _Change(read, undo, torch.empty(0) if before is None else before)


def _bits(x: Tensor) -> Tensor:
    return x.detach().flatten().contiguous().view(torch.uint8)
