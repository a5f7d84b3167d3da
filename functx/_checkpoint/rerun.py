"""Repeating a first run, as a pure function of the tensors that it read.

The function gets its substitutes in the order in which the first run met the tensors, since
`functional_call` may have put a module's own parameters back in between.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode

from functx._checkpoint.first_run import FirstRun
from functx._core.checks import describe
from functx._effects.draws import Draw
from functx._effects.journal import Journal
from functx._effects.reads import QUERIES, SHAPE_QUERIES, Read, Reads
from functx._portable import PortableKernels
from functx._torch.calls import Calls, function_modes, map_tensors, tensors_in, under_only, unseen
from functx._torch.modules import before_each_module
from functx._torch.operators import Operator
from functx._torch.running import in_transform
from functx._torch.settings import as_written
from functx._torch.substituting import address_of, are_of_vmap, batched_like
from functx._torch.trees import torch_pytree
from functx._torch.wrappers import is_batched, is_recorded, version_of


class Rerun:
    """From tensors like the `inputs` of a first run to its `outputs`. It holds neither.

    Attributes:
        guarded: Tensors that must not have changed in place by then, each with its version.
    """

    def __init__(self, first: FirstRun) -> None:
        self.f, self.arguments, self.structure = first.f, first.arguments, first.structure
        self.reads, self.written = list(first.inputs), set(first.written)
        self.draws, self.drawn, self.verdicts = first.draws, _kinds(first.drawn), first.verdicts
        self.modes, self.autocast = _lasting_modes(), _autocast()
        with unseen():
            self.shapes = {at: y.shape for at, y in first.outputs.items()}
            plain = [debug_unwrap(x) for r, x in first.inputs.items() if r not in self.written]
            self.guarded: list[tuple[Callable[[], Tensor | None], int]]
            self.guarded = [(weakref.ref(x), version_of(x)) for x in plain]

    def __call__(self, inputs: Sequence[Tensor], chosen: list[int]) -> list[Tensor]:
        """The outputs at `chosen`. `inputs` must be new tensors, if only by `detach`."""
        self._check_unchanged()
        pairs = zip(self.reads, inputs, strict=True)
        given = {read: x.clone() if read in self.written else x for read, x in pairs}
        run = _SecondRun(given, self.verdicts)
        leaves = [given[x] if isinstance(x, Read) else x for x in self.arguments]
        args, kwargs = torch_pytree.tree_unflatten(leaves, self.structure)
        with (
            as_written(),
            torch.enable_grad(),
            _autocasting(self.autocast),
            _discarding_assignments(self.f, run),
            under_only([*self.modes, Calls(run.call, substitutes=True)]),
            self.draws.repeating(run.operator) as drawn,
        ):
            result = self.f(*args, **kwargs)
        outputs = dict(enumerate(torch_pytree.tree_leaves(result)))
        if run.unread:
            raise not_repeatable("read fewer tensors")
        if _kinds(drawn) != self.drawn:
            raise not_repeatable("drew other random numbers")
        if any(getattr(outputs.get(at), "shape", None) != self.shapes[at] for at in chosen):
            raise not_repeatable("returned other results")
        return [outputs[at] for at in chosen]

    def _check_unchanged(self) -> None:
        for reference, version in self.guarded:
            if (x := reference()) is not None and version_of(x) != version:
                raise ValueError(
                    f"checkpoint must run f again for the backward pass, but {describe(x)} has "
                    "since been changed in place, and f read it or returned it beside a view of "
                    "it; change a clone of it, or wait until the backward pass is over"
                )


class _SecondRun(Reads):
    """Hands each call the `given` tensors in place of those that the first run read."""

    def __init__(self, given: dict[Read, Tensor], verdicts: list[bool]) -> None:
        super().__init__()
        self.given, self._verdicts = given, iter(verdicts)
        self.unread = [read for read in given if not read.is_argument]
        self._met: dict[int, Tensor] = {}  # by address, and held so that it stays theirs
        self._used: set[Read] = set()
        with unseen():
            self.made = {address_of(debug_unwrap(x)) for x in given.values()}
            self._originals = {read: x for read in given if (x := read.original()) is not None}
            self.outside = {address_of(x): read for read, x in self._originals.items()}

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in SHAPE_QUERIES:
            return func(*args, **kwargs)
        with unseen():
            substitute = partial(self._substitute, func)
            own, named = map_tensors(substitute, args), kwargs and map_tensors(substitute, kwargs)
        if func is Tensor.__bool__ and is_batched(own[0]):
            return next(self._verdicts)
        if func is Tensor.register_hook and any(own[0] is x for x in self.given.values()):
            return func(own[0], lambda _: None)  # The first run has hooked the tensor itself.
        result = func(*own, **named)
        if args and result is own[0] and getattr(func, "__name__", "").endswith("_"):
            return args[0]  # `state += 1` must not bind the name to a substitute.
        with unseen():
            self.made.update([address_of(debug_unwrap(y)) for y in tensors_in(result)])
        return result

    def operator(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        self.made.update([address_of(y) for y in tensors_in(result)])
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


def not_repeatable(what: str) -> ValueError:
    """The error for a second run that differs from the first."""
    return ValueError(
        f"checkpoint ran f again for the backward pass, and it {what} than the first time; f must "
        "do the same each time, so let it fill no cache (pass use_cache=False to a transformers "
        "model), bind loop variables, and leave its modules and settings as they are until the "
        "backward pass is over"
    )


def _kinds(drawn: list[Draw]) -> list[tuple[str, torch.device]]:
    return [(draw.name, draw.device) for draw in drawn]


def _lasting_modes() -> list[TorchFunctionMode]:
    """The function modes that decide what `f` computes. functx's others only watch it.

    A subclass of `PortableKernels` may keep a kernel that will do for the running transforms only.
    Under plain autograd the second run must keep it too, to build the same graph.
    """
    return [
        PortableKernels() if isinstance(mode, PortableKernels) and in_transform() else mode
        for mode in function_modes()
        if isinstance(mode, PortableKernels) or not type(mode).__module__.startswith("functx.")
    ]


def _autocast() -> list[tuple[str, torch.dtype, bool]]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = filter(torch.amp.is_autocast_available, ["cpu", getattr(accelerator, "type", "meta")])
    return [(k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds]


@contextmanager
def _autocasting(settings: list[tuple[str, torch.dtype, bool]]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype, enabled in settings:
            if enabled or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled))
        yield


@contextmanager
def _discarding_assignments(f: Callable[..., Any], run: _SecondRun) -> Iterator[None]:
    """Undo each `module.name = tensor` of the second run, and none of another thread."""
    journal = Journal(run.has_made)
    if isinstance(owner := getattr(f, "__self__", None), nn.Module):
        journal.before_module(owner)
    try:
        with before_each_module(journal.before_module):
            yield
    finally:
        with unseen():
            journal.undo()
