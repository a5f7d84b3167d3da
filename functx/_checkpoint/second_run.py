"""Running a function on substitutes for the tensors that its first run read.

They are matched by the order in which the first run met them, since `functional_call` may have put
a module's own parameters back in between.
"""

from functools import partial
from typing import Any

from torch import Tensor
from torch.func import debug_unwrap

from functx._checkpoint.steps import Steps
from functx._core.checks import describe
from functx._effects.draws import Draw
from functx._effects.reads import QUERIES, SHAPE_QUERIES, Read, Reads
from functx._torch.calls import map_tensors, tensors_in, unseen
from functx._torch.operators import Operator
from functx._torch.substituting import address_of, are_of_vmap, batched_like
from functx._torch.wrappers import is_recorded, storage_id


class NotRepeatableError(ValueError):
    """A second run differs from the first."""


def not_repeatable(what: str) -> NotRepeatableError:
    """The error for a second run that did `what`."""
    return NotRepeatableError(
        f"checkpoint ran f again for the backward pass, and it {what} than the first time; f must "
        "do the same each time, so pass it what changes as tensors or numbers, draw with torch, "
        "and let it fill no cache (pass use_cache=False to a transformers model)"
    )


class SecondRun(Reads):
    """Hands each call the `given` tensors in place of those that the first run read.

    Attributes:
        unread: Those that it has yet to meet.
        drawn: Its draws, of which there may be `draws`.
    """

    def __init__(self, given: dict[Read, Tensor], draws: int) -> None:
        super().__init__()
        self.given, self._draws = given, draws
        self.unread = [read for read in given if not read.is_argument]
        self.drawn: list[Draw] = []
        self._met: dict[int, Tensor] = {}  # by address, and held so that it stays theirs
        self._used: set[Read] = set()
        with unseen():
            for read, own in given.items():
                self.sharing.setdefault(storage_id(own), []).append(read)
                self.note_result(debug_unwrap(own), is_view=True)
            self._originals = {read: x for read in given if (x := read.original()) is not None}
            self.outside = {address_of(x): read for read, x in self._originals.items()}
            self.steps = Steps(self.outside | {address_of(x): read for read, x in given.items()})

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in SHAPE_QUERIES:
            return func(*args, **kwargs)
        with unseen():
            substitute = partial(self._substitute, func)
            own, named = map_tensors(substitute, args), kwargs and map_tensors(substitute, kwargs)
        result = self.steps.call(func, own, named)
        if func is Tensor.register_hook and any(own[0] is x for x in self.given.values()):
            result.remove()  # The first run has hooked the tensor itself.
        if args and result is own[0] and getattr(func, "__name__", "").endswith("_"):
            return args[0]  # `state += 1` must not bind the name to a substitute.
        with unseen():
            for y in tensors_in(result):
                self.note_result(debug_unwrap(y), is_view=True)
        return result

    def operator(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(self.drawn) > self._draws:  # before this one advances a generator
            raise not_repeatable("drew other random numbers")
        results = tensors_in(result := op(*args, **kwargs))
        for y in results:
            self.note_result(y, op.is_view)
        self.steps.operator(op, args, results)
        return result

    def _substitute(self, func: Any, x: Tensor) -> Tensor:
        if self.has_made(x):
            return x
        wrappers, outside = self.peel(x, func)
        address = address_of(outside)
        if address not in self._met:
            self._met[address], self.outside[address] = outside, self._match(outside, func)
        read = self.outside[address]
        is_original = self._originals.get(read) is outside
        if not (is_original or func in QUERIES or read in self._used):
            self._used.add(read)
            if func != read.first_use:
                raise not_repeatable(f"read another tensor, {describe(outside)},")
        if are_of_vmap(wrappers):
            return batched_like(wrappers, self.given[read])
        # The first run could not tell that an argument came here through a closure.
        if not is_original or (read.is_argument and self.level and is_recorded(self.given[read])):
            raise ValueError(
                f"checkpoint cannot run f again, as f gives grad, vjp or jvp {describe(outside)} "
                "that it closes over; pass that tensor as an argument, and use the argument"
            )
        return x

    def _match(self, x: Tensor, func: Any) -> Read:
        """The read that `x` repeats: its own if it has one, or else the next that is due."""
        own, due = self.outside.get(address_of(x)), next(iter(self.unread), None)
        if own is not None and own.is_argument:
            return own
        fits = due is not None and due.shape == x.shape and func in {due.first_use, *QUERIES}
        read = due if fits else own  # Under another transform, `f` may take another path.
        if read is None or read not in self.unread or own not in (None, read):
            raise not_repeatable(f"read another tensor, {describe(x)},")
        self.unread.remove(read)
        return read
