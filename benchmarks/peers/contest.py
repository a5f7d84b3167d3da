"""Describing a comparison with the peers, checking their answers, and timing them."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.harness import Side, check_agreement, peak_bytes, time_in_turn

FUNCTX = "functx"
COMPILED = "functx, compiled"
JAX = "JAX, jitted"

TOLERANCE = 1e-4  # of the largest entry
TURNS = 5
SECONDS_PER_TURN = 0.1


@dataclass
class Entry:
    """One library's way to do a job.

    Attributes:
        run: Does the job, and leaves the result in the library's own form. This is what is timed.
        answer: Turns that result into tensors that can be compared.
        compiles: Whether the first call compiles, so that its time is worth reporting.
    """

    run: Side
    answer: Callable[[Any], Any] = lambda result: result
    compiles: bool = False


# Each entry is made on demand and imports its own peer, so that a broken peer loses only its rows.
Entries = dict[str, Callable[[], Entry]]


@dataclass
class Contest:
    """A job, with the function that makes its data and its entries, `FUNCTX` among them.

    Attributes:
        memory: Whether to take each entry's peak, which sees only torch's and Python's allocations.
    """

    title: str
    topic: str
    build: Callable[[], Entries]
    memory: bool = False


@dataclass
class Outcome:
    """Seconds and peak bytes by label, or why there are none."""

    seconds: dict[str, float] = field(default_factory=dict)
    first_call: dict[str, float] = field(default_factory=dict)
    peaks: dict[str, int] = field(default_factory=dict)
    cannot_run: dict[str, str] = field(default_factory=dict)
    disagrees: dict[str, str] = field(default_factory=dict)


CONTESTS: dict[str, Contest] = {}


def contest(
    title: str, memory: bool = False
) -> Callable[[Callable[[], Entries]], Callable[[], Entries]]:
    """Register a function as a contest, under its name. Its module's name is the topic."""

    def register(build: Callable[[], Entries]) -> Callable[[], Entries]:
        topic = build.__module__.rpartition(".")[2]
        CONTESTS[build.__name__] = Contest(title, topic, build, memory)
        return build

    return register


def compiled(f: Callable, enter: Callable[[Callable], Entry]) -> Entry:
    """The entry `enter(f)`, with `f` under `torch.compile`."""
    _load_torch_compiler()
    entry = enter(torch.compile(f, dynamic=False))
    return Entry(entry.run, entry.answer, compiles=True)


def jitted(f: Callable, *args: Any, answer: Callable[[Any], Any] | None = None) -> Entry:
    """`jax.jit(f)` of trees of tensors, which are handed to JAX beforehand."""
    import jax

    f, args = jax.jit(f), to_jax(args)
    return Entry(lambda: jax.block_until_ready(f(*args)), answer or to_torch, compiles=True)


def to_jax(tree: Any) -> Any:
    """Tensors as JAX's arrays. Indices become int32, as they are by default there."""
    import jax

    return jax.tree.map(lambda x: jax.numpy.array(x.detach().numpy()), tree)


def to_torch(tree: Any) -> Any:
    """JAX's arrays as tensors."""
    import jax
    import numpy as np

    return jax.tree.map(lambda x: torch.from_numpy(np.array(x)), tree)


def hold(entries: Entries, memory: bool = False) -> Outcome:
    """Check each entry against functx, then time those that agree."""
    outcome = Outcome()
    ours = entries[FUNCTX]()
    wanted = ours.answer(ours.run())
    sides = {FUNCTX: ours.run}
    for label, make in entries.items():
        if label == FUNCTX:
            continue
        try:
            entry = make()
            start = time.perf_counter()
            result = entry.run()
            first_call = time.perf_counter() - start
        except Exception as error:
            outcome.cannot_run[label] = _summary(error)
            continue
        try:
            check_agreement(wanted, entry.answer(result), TOLERANCE, label)
            # Some peers keep state between calls, and it is the later calls that are timed.
            check_agreement(wanted, entry.answer(entry.run()), TOLERANCE, label)
        except AssertionError as error:
            outcome.disagrees[label] = _summary(error)
            continue
        finally:
            del result
        sides[label] = entry.run
        if entry.compiles:
            outcome.first_call[label] = first_call
    del wanted
    outcome.seconds = _time_in_long_turns(sides)
    outcome.peaks = {label: peak_bytes(side) for label, side in sides.items() if memory}
    return outcome


def _time_in_long_turns(sides: dict[str, Side]) -> dict[str, float]:
    """Median seconds of each side, over turns of several calls.

    torch's and XLA's worker threads spin for a while after a call. With turns of one call, each
    library would run on cores that the other still holds.
    """
    medians: dict[str, list[float]] = {label: [] for label in sides}
    for _ in range(TURNS):
        for label, side in sides.items():
            if sum(medians[label]) < 5 * SECONDS_PER_TURN:  # A slow side gets fewer turns.
                medians[label].append(time_in_turn({label: side}, SECONDS_PER_TURN, turn=0)[label])
    return {label: statistics.median(values) for label, values in medians.items()}


@functools.cache
def _load_torch_compiler() -> None:
    """Pay for the compiler's imports and its probing of the toolchain, which belong to no job."""
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64))


def _summary(error: Exception) -> str:
    words = " ".join(str(error).split()).replace("|", "/")
    return f"{type(error).__name__}: {words[:160]}{'…' * (len(words) > 160)}"
