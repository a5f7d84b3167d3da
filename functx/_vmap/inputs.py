"""What `vmap`'s function does with its own arguments: writes to them, and derivatives for them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functx._torch.calls import map_tensors, tensors_in
from functx._torch.leaves import at_own_level
from functx._torch.questions import anywhere
from functx._torch.running import transform_count
from functx._torch.saved import is_packing
from functx._torch.substituting import ENDED, level_of
from functx._torch.wrappers import batch_levels, storage_id
from functx._vmap.arguments import Arguments
from functx._vmap.interruption import Interruption
from functx._vmap.pieces import Rows
from functx._vmap.randomness import Randomness
from functx._vmap.watcher import Watcher


class InputWatcher(Watcher):
    """Starts `f` again on copies once it writes to a sample, and inside a `grad` once it needs one.

    Attributes:
        written: The positions in the batch of the tensors that this run wrote to.
    """

    def __init__(self, randomness: Randomness, arguments: Arguments, named: dict[str, Any]) -> None:
        super().__init__(randomness)
        self.arguments, self.named = arguments, named
        self.copies_inputs = self._has_level = False

    def call(
        self, f: Callable[[list[Tensor]], list[Tensor]], sample: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The results of `f` on a sample and the shared tensors, and the `written` tensors."""
        self.written: list[int] = []
        self._exposed: list[int] = []  # to NumPy
        self._read: set[int | None] = set()
        self._sample = [x.clone() for x in sample] if self.copies_inputs else sample
        tensors = [*self._sample, *self.arguments.shared]
        results = at_own_level(f, tensors) if self._has_level and self.branches else f(tensors)
        changed = [at for at in self._exposed if not _is_same(self._sample[at], sample[at])]
        self.written = sorted({*self.written, *changed})
        for at in self.written:
            others = [x for n, x in enumerate(self.arguments.batch) if n != at]
            if storage_id(self.arguments.batch[at]) in self._read | {*map(storage_id, others)}:
                raise ValueError(
                    "f writes to an argument whose memory it also reads through another tensor, so "
                    "each sample would depend on those before it; pass a clone of one of them"
                )
        return results, [self._sample[at] for at in self.written]

    def sees_all(self) -> bool:
        return self.copies_inputs or is_packing()

    def run(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.copies_inputs:
            self._read.update(map(storage_id, tensors_in(args, kwargs)))
        return super().run(func, types, args, kwargs)

    def before_write(self, x: Tensor) -> None:
        if mapped := self._copies_under(x):
            self.written += mapped
            self.wrote_to_a_view |= x.requires_grad
        elif self.state.has_made(x) or not self._is_shared(x):
            super().before_write(x)
        else:
            message = (
                "f writes to an argument that all samples share, so each would see what those "
                "before it left; write to a clone, or give each sample a copy to map over"
            )
            raise Interruption(self, error=ValueError(message))

    def on_numpy(self, func: Any, args: Any, kwargs: Any) -> None:
        if self.branches is None and (mapped := self._copies_under(args[0])):
            self._exposed += mapped
        else:
            super().on_numpy(func, args, kwargs)

    def _copies_under(self, x: Tensor) -> list[int]:
        """The positions of the inputs that share memory with `x`, once they are copies."""
        own = storage_id(x)
        mapped = [at for at, y in enumerate(self._sample) if storage_id(y) == own]
        if mapped and not self.copies_inputs:
            self.copies_inputs = True
            raise Interruption(self)
        if mapped:
            self.state.made[own] = None
        return mapped

    def _is_shared(self, x: Tensor) -> bool:
        return storage_id(x) in map(storage_id, tensors_in(self.arguments.shared, self.named))

    def on_requires_grad(self, func: Any, args: Any, kwargs: Any) -> None:
        if self.branches is not None and transform_count() == self.state.level:
            self._has_level = True
            raise Interruption(self)

    def on_autograd(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.branches is None or func is not torch.autograd.grad:
            return None
        level, inputs = self.state.level, [x for x in tensors_in(args[1]) if level_of(x) != ENDED]
        if inputs and any(level in batch_levels(x) for x in tensors_in(args)):
            self.on_requires_grad(func, args, kwargs)
            if transform_count() == level + 1 and any(level_of(x) <= level for x in inputs):
                failure = RuntimeError(
                    "f calls torch.autograd.grad for a tensor that it closes over; pass that as "
                    "an argument, with None in in_dims"
                )
                raise Interruption(self, failure=failure)
        if not self.wrote_to_a_view:
            return None
        given = map_tensors(self.batched, kwargs.get("grad_outputs"))
        return self.run(func, (), args, kwargs | {"grad_outputs": given})


def _is_same(x: Tensor, y: Tensor) -> bool:
    return not anywhere((x != y) & ((x == x) | (y == y)))


def write_back(x: Tensor, rows: Rows, values: Tensor) -> None:
    """`x[rows] = values`, where `x` may be a leaf that `f` wrote to without a graph."""
    plain = torch.func.debug_unwrap(x)
    is_parameter = plain.requires_grad and (plain if plain._base is None else plain._base).is_leaf
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_parameter):
        x[rows] = values
