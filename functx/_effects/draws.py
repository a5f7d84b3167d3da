"""Watching and repeating the random draws of this thread, on any device.

A draw is seen as an operator. A generator's state cannot tell: other threads advance it too, and
would get the same numbers twice if it were rewound.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functx._torch.calls import unseen
from functx._torch.intercepting import Handler, handlers, intercepting, unwatched
from functx._torch.operators import Operator, name_of, named_arguments, overload_with_generator
from functx._torch.running import outside_transforms

# These carry the tag of a random operator, and draw nothing.
_MISTAGGED = {"aten::_fused_sdp_choice", "aten::_nested_tensor_softmax_with_shape"}
# Attention, recurrent layers and the like draw nothing if one of these arguments is 0 or False.
_SWITCHES = ("dropout_p", "dropout", "train", "training")
_BORROWING = threading.RLock()

Source = torch.device | torch.Generator  # A device stands for its default generator.


class Draw(NamedTuple):
    """A random operator that is about to run."""

    name: str
    device: torch.device
    generator: torch.Generator | None  # None for the default one of the device

    @property
    def source(self) -> Source:
        return self.generator or self.device


def _run(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def watching_draws(
    notice: Callable[[Draw], None], run: Handler = _run
) -> AbstractContextManager[None]:
    """Call `notice` before each draw in the block. If it raises, nothing is drawn.

    Under `vmap(randomness="error")`, torch raises first. Repeated draws are not noticed.
    `run` is handed every operator, as by `intercepting`, at less cost than a second mode.
    """
    return intercepting(_Listener(notice, None, run))


class Draws:
    """Gives several blocks the same random numbers, and advances each generator only once.

    The nth draw of every block starts from the state in which the first block to get that far found
    the generator. So the first block draws just what it would without this.
    """

    def __init__(self) -> None:
        self._states: list[Tensor] = []

    @contextmanager
    def repeating(self, run: Handler = _run) -> Iterator[list[Draw]]:
        """One such block. The list gains each of its draws. `run` is as in `watching_draws`."""
        made: list[Draw] = []
        with intercepting(_Listener(made.append, self._states, run)):
            yield made

    @contextmanager
    def undoing_seeds(self, sources: Iterable[Source]) -> Iterator[None]:
        """Put these generators back if a block that only repeats has seeded or set them.

        If they have merely moved on, that was another thread.
        """
        cpu = torch.device("cpu")
        before = {s: state_of(s) for s in {cpu, *sources} if getattr(s, "type", "") != "meta"}
        try:
            yield
        finally:
            with unseen(), unwatched(), outside_transforms():
                after = {s: x for s in before if not (x := state_of(s)).equal(before[s])}
                if after:
                    seeded = torch.Generator().manual_seed(torch.initial_seed()).get_state()
                    if any(x.equal(y) for x in after.values() for y in [seeded, *self._states]):
                        for source in after:
                            set_state(source, before[source])


def draw_of(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Draw | None:
    """The draw that a call makes, or None if it makes none."""
    if not _may_draw(op):
        return None
    named = named_arguments(op, args, kwargs)
    switches = (*_SWITCHES, "p") if "dropout" in name_of(op) else _SWITCHES
    if any(named.get(switch) == 0 for switch in switches):
        return None
    devices = [x.device for x in named.values() if isinstance(x, Tensor)]
    device = torch.device(named.get("device") or (devices[0] if devices else "cpu"))
    return Draw(name_of(op), device, named.get("generator"))


@cache
def _may_draw(op: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and name_of(op) not in _MISTAGGED


@dataclass
class _Listener:
    """One block. The innermost acts for all that are open, since any may dictate the state."""

    notice: Callable[[Draw], None]
    states: list[Tensor] | None = None
    run: Handler = _run
    count: int = 0
    passing: bool = False  # An inner block has dealt with the operator that is coming.

    def __call__(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.passing or (draw := draw_of(op, args, kwargs)) is None:
            return self.run(op, args, kwargs)
        blocks = [self, *(handler for handler in handlers() if isinstance(handler, _Listener))]
        state = _state_to_repeat(draw, blocks)
        for block in blocks:
            block.passing = True
        try:
            if state is None:
                return self.run(op, args, kwargs)
            with _starting_from(state, draw, op, args, kwargs) as call:
                return self.run(*call)
        finally:
            for block in blocks:
                block.passing = False


def _state_to_repeat(draw: Draw, blocks: list[_Listener]) -> Tensor | None:
    """The state that the innermost repeating block holds. Those inside it record the same."""
    state, recording = None, []
    for block in blocks:
        block.notice(draw)
        if block.states is not None and draw.device.type != "meta":
            block.count += 1
            if block.count <= len(block.states):
                state = block.states[block.count - 1]
                break
            recording.append(block.states)
    for states in recording:
        states.append(state_of(draw.source) if state is None else state)
    return state


@contextmanager
def _starting_from(
    state: Tensor, draw: Draw, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[Operator, tuple[Any, ...], dict[str, Any]]]:
    """The call that repeats a draw, with a generator of its own wherever it can take one."""
    overload = overload_with_generator(op) if draw.device.type == "cpu" else None
    if draw.generator is None and overload is None:  # as in the fused kernels of accelerators
        with _BORROWING:
            current = state_of(draw.source)
            set_state(draw.device, state)
            try:
                yield op, args, kwargs
            finally:
                set_state(draw.device, current)
        return
    with unwatched():
        own = torch.Generator(draw.device).set_state(state)
    if any(isinstance(a, torch.Generator) for a in args):
        yield op, tuple([own if isinstance(a, torch.Generator) else a for a in args]), kwargs
    else:
        yield overload or op, args, kwargs | {"generator": own}


def state_of(source: Source) -> Tensor:
    """The state of a generator, as a plain tensor."""
    with unwatched(), outside_transforms():
        if isinstance(source, torch.device) and source.type != "cpu":
            return torch.get_device_module(source).get_rng_state(source)
        return source.get_state() if isinstance(source, torch.Generator) else torch.get_rng_state()


def set_state(source: Source, state: Tensor) -> None:
    """The inverse of `state_of`."""
    with unwatched():
        if isinstance(source, torch.Generator):
            source.set_state(state)
        elif source.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(source).set_rng_state(state, source)
