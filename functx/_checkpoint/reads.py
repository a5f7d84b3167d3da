"""Noting the outside tensors that a function reads, and handing it others when it runs again.

A tensor is from outside if no operator of this run made it. The second run gets its substitutes in
the order in which the first run met them, since `functional_call` may have put a module's own
parameters back in between.
"""

import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.nn.parameter import is_lazy

from functx._core.checks import describe
from functx._torch.calls import function_modes, map_tensors, tensors_in, unseen
from functx._torch.intercepting import handlers
from functx._torch.operators import Operator, name_of, named_arguments, written_arguments
from functx._torch.running import is_traced, running_transforms
from functx._torch.substituting import (
    ENDED,
    address_of,
    are_of_vmap,
    batched_like,
    level_of,
    unwrappings,
)
from functx._torch.wrappers import is_batched, storage_id

# A tensor and its substitute have one shape, so asking for that is no read.
_SHAPE = {getattr(Tensor, name).__get__ for name in ("shape", "ndim")}
_SHAPE |= {Tensor.size, Tensor.dim, Tensor.numel}
# These are reads, but no use: whether a module makes them can depend on its caches.
_LOOKS = {getattr(Tensor, n).__get__ for n in ("dtype", "device", "is_cuda", "requires_grad")}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Read(NamedTuple):
    """An outside tensor, as the first run met it."""

    func: Any  # the first call that used it, or else that looked at it; None for an argument
    shape: torch.Size
    requires_grad: bool


class Notes(NamedTuple):
    """What the first run leaves for the second. It keeps no tensor alive."""

    reads: list[Read]
    objects: dict[int, tuple[weakref.ref[Tensor], int]]  # by `id`, each one read, and its position
    verdicts: list[bool]  # of `bool` on batched tensors, which only an enclosing mode can give


class Run:
    """Passes each outside tensor of each call through `substitute`."""

    def __init__(self) -> None:
        self.level = len(running_transforms())
        self.given: dict[int, Tensor] = {}  # by address, the tensors that need no substitute
        self.made: set[int] = set()  # An older tensor cannot have the address of one of these.
        self.lifted: dict[int, Tensor] = {}  # given ones that a call inside a transform wrapped
        self.in_call = False

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _SHAPE:
            return func(*args, **(kwargs or {}))
        own_args = self.resolved(args, func)
        own_kwargs = self.resolved(kwargs, func) if kwargs else {}
        was_in_call, self.in_call = self.in_call, True
        try:
            result = self.call(func, own_args, own_kwargs)
        finally:
            self.in_call = was_in_call
        if args and result is own_args[0] and getattr(func, "__name__", "").endswith("_"):
            return args[0]  # `state += 1` must not bind the name to a substitute.
        with unseen():
            for y in tensors_in(result):
                wrappers, under = self.peel(y)
                self.made.add(address_of(under))
                if wrappers and address_of(under) in self.given:
                    self.lifted[address_of(y)] = y
        return result

    def resolved(self, tree: Any, func: Any) -> Any:
        """`tree` with the substitutes of every enclosing run, and then of this one."""
        runs = [
            *(
                cast(Any, m).handler.__self__
                for m in function_modes()
                if getattr(m, "substitutes", False)
            ),
            self,
        ]

        def resolve(original: Tensor) -> Tensor:
            x = original
            for run in runs:
                x = run.substitute(x, func if run is self else func or Run, original)
            return x

        with unseen():
            return map_tensors(resolve, tree)

    def has_made(self, x: Tensor) -> bool:
        address = address_of(x)
        if address in self.given:
            return False
        if self._may_be_inner(x):  # It may be new, at a used address, and wrap an old tensor.
            return address in self.lifted or address_of(debug_unwrap(x)) in self.made
        return address in self.made or address_of(debug_unwrap(x)) in self.made

    def peel(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """The wrappers that transforms inside `f` have put on `x`, and what is under them."""
        if not self._may_be_inner(x):
            return [], x
        layers = unwrappings(x)
        inner = [ENDED, *range(self.level + 1, len(running_transforms()) + 1)]
        count = next(n for n, y in enumerate(layers) if level_of(y) not in inner or self.knows(y))
        return layers[:count], layers[count]

    def _may_be_inner(self, x: Tensor) -> bool:
        return (level := level_of(x)) > self.level or level == ENDED

    def knows(self, x: Tensor) -> bool:
        """Whether `x` is from an earlier run, so that its level is not of a running transform."""
        return False

    def substitute(self, x: Tensor, func: Any, original: Tensor) -> Tensor:
        raise NotImplementedError

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def run_operator(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if not _written_by(op):
            self.made.update([address_of(y) for y in tensors_in(result)])
        return result


class FirstRun(Run):
    """Changes nothing, and notes what is read and written.

    Attributes:
        tensors: The outside tensors, in the order in which they were met.
        before: By position, the plain value that a tensor had before the run wrote to it.
        pinned: The positions of those that a `grad` or `jvp` inside has wrapped. They cannot be
            replaced, as no mode sees the wrapping.
        obstacle: Why the run cannot be repeated, as far as its calls show.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.notes = Notes([], {}, [])
        self.before: dict[int, Tensor] = {}
        self.pinned: set[int] = set()
        self.obstacle: str | None = None
        self.positions: dict[int, int] = {}  # by address
        self.sharing: dict[int | None, list[int]] = {}  # by storage, the positions that view it
        self.storages: set[int | None] = set()  # of all results of operators
        self._arguments: set[int] = set()

    def substitute(self, x: Tensor, func: Any, original: Tensor) -> Tensor:
        if func is not None and self.has_made(x):
            return x
        if is_lazy(x):
            self.obstacle = "it initialises a lazy module"
            return x
        wrappers, outside = ([], x) if func is None else self.peel(x)
        if wrappers and self.has_made(outside):
            return x
        if (at := self.positions.get(address_of(outside))) is None:
            at = self.positions[address_of(outside)] = len(self.tensors)
            self.given[address_of(outside)] = outside
            self.tensors.append(outside)
            self.notes.reads.append(Read(func, outside.shape, outside.requires_grad))
            self.sharing.setdefault(storage_id(outside), []).append(at)
        if self.notes.reads[at].func in _LOOKS:
            self.notes.reads[at] = self.notes.reads[at]._replace(func=func)
        original = unwrappings(original)[len(wrappers)]
        self.notes.objects[id(original)] = weakref.ref(original), at
        if func is None:
            self._arguments.add(address_of(debug_unwrap(outside)))
        elif not are_of_vmap(wrappers) and self.notes.reads[at].func is not None:
            self.pinned.add(at)
        return x

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_traced():  # A trace follows tensors by their identity.
            self.obstacle = "it runs a trace, such as the detection of a sparsity pattern"
        elif not handlers():
            self.obstacle = "it hides operators, as functx does when it fills a cache of its own"
        if func == _SET_DATA:
            with unseen():
                self._save_before_write(args[0])
        result = func(*args, **kwargs)
        if func is Tensor.__bool__ and is_batched(args[0]):
            self.notes.verdicts.append(result)
        return result

    def run_operator(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.in_call and name_of(op) != "aten::lift_fresh":
            addresses = {address_of(x) for x in tensors_in((args, *kwargs.values()))}
            if addresses - self.made - self._arguments:
                self.obstacle = f"it runs {name_of(op)} outside Python, not on an argument"
        if names := _written_by(op) or _statistics_of(op):
            named = named_arguments(op, args, kwargs)
            if _written_by(op) or named.get("training", True):
                for x in tensors_in([named[name] for name in names]):
                    self._save_before_write(x)
        result = super().run_operator(op, args, kwargs)
        self.storages.update([storage_id(y) for y in tensors_in(result)])
        return result

    def _save_before_write(self, x: Tensor) -> None:
        for at in self.sharing.get(storage_id(x), ()):
            if at not in self.before:
                self.before[at] = debug_unwrap(self.tensors[at]).clone()


class SecondRun(Run):
    """Hands out `tensors` in place of those that the first run read."""

    def __init__(self, tensors: Sequence[Tensor], notes: Notes) -> None:
        super().__init__()
        self.tensors, self.reads, self.objects = tensors, notes.reads, notes.objects
        self.verdicts = iter(notes.verdicts)
        self.given = {address_of(x): x for x in tensors}
        self.unread = [at for at, read in enumerate(self.reads) if read.func is not None]
        self._unused: set[int] = set()  # the positions of stand-ins that were only looked at
        self._met: dict[int, tuple[Tensor, int]] = {}

    def substitute(self, x: Tensor, func: Any, original: Tensor) -> Tensor:
        if self.has_made(x):
            return x
        wrappers, outside = self.peel(x)
        if address_of(outside) in self.given or self.has_made(outside):
            return x
        if id(outside) not in self._met:
            self._met[id(outside)] = outside, self._position(outside, func)
        at = self._met[id(outside)][1]
        if at in self._unused and func not in _LOOKS:
            self._unused.remove(at)
            if func != self.reads[at].func:
                raise not_repeatable(f"read another tensor, {describe(outside)},")
        if are_of_vmap(wrappers):
            return batched_like(wrappers, self.tensors[at])
        if self._was_at(outside) != at:
            raise not_repeatable(f"gave another tensor to a transform, {describe(outside)},")
        return x

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is Tensor.__bool__ and is_batched(args[0]):
            return next(self.verdicts)
        if func is Tensor.register_hook and address_of(args[0]) in self.given:
            return func(args[0], lambda _: None)  # The first run has hooked the tensor itself.
        return func(*args, **kwargs)

    def knows(self, x: Tensor) -> bool:
        return self._was_at(x) >= 0

    def _was_at(self, x: Tensor) -> int:
        """The position at which the first run read this very object, or -1."""
        reference, at = self.objects.get(id(x), (None, -1))
        return at if reference is not None and reference() is x else -1

    def _position(self, x: Tensor, func: Any) -> int:
        at, due = self._was_at(x), self.reads[self.unread[0]] if self.unread else None
        looks_due = due is not None and due.shape == x.shape and func in {due.func, *_LOOKS}
        if at >= 0 and self.reads[at].func is None:
            return at
        if looks_due and at in (-1, self.unread[0]):
            if at < 0:
                self._unused.add(self.unread[0])
            return self.unread.pop(0)
        if at in self.unread and not looks_due:  # Another path is taken under another transform.
            self.unread.remove(at)
            return at
        raise not_repeatable(f"read another tensor, {describe(x)},")


def not_repeatable(what: str) -> ValueError:
    """The error for a second run that differs from the first."""
    return ValueError(
        f"checkpoint ran f again for the backward pass, and it {what} than the first time; f must "
        "do the same each time, so let it fill no cache (pass use_cache=False to a transformers "
        "model), bind loop variables, and leave its modules and settings as they are until the "
        "backward pass is over"
    )


@cache
def _written_by(op: Operator) -> list[str]:
    return written_arguments(op)


@cache
def _statistics_of(op: Operator) -> list[str]:
    """The batch norm kernels write to their running statistics, and do not declare it."""
    updates = name_of(op).endswith(("_batch_norm", "batch_norm_update_stats"))
    return ["running_mean", "running_var"] if updates else []
