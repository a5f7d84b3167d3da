"""Differentiating a batch piece by piece, on the route that `f` allows.

A chunk of samples runs together under `vmap`. Where they disagree on a condition, each side starts
again on its own. Where `vmap` refuses `f`, or would cost more, the samples run one at a time.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from functx._core.checks import named_after
from functx._core.eager import uncompiled
from functx._core.log import log_slow_path
from functx._core.modes import outside_inference_mode
from functx._core.pytree import Tree
from functx._effects.draws import watching_draws
from functx._per_sample import modules
from functx._per_sample.call import Pass, Rows, listed
from functx._per_sample.draws import Generators
from functx._per_sample.inputs import Batch
from functx._per_sample.job import Job
from functx._per_sample.passes import Passes
from functx._per_sample.state import State
from functx._per_sample.watching import Interruption, Watching, WatchingAll, WatchingOne
from functx._torch.modules import before_each_module
from functx._torch.settings import eager_stance, ignoring_warning

_MAX_REDRAWS = 1000
# Attention takes one cotangent at a time. Experts count tokens just before the loop is chosen.
_FALLBACKS = "There is a performance drop.*(_scaled_dot_product|histc)"


def per_sample(job: Job, body: Callable[..., Any]) -> Callable[..., Any]:
    """The function `(params, *batch, **named)` that returns `body(call, batch, named)`."""

    def transformed(params: Tree, /, *batch: Any, **named: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from functx._per_sample.compiled import CompiledCall

            # After a graph break inside a loop the compiler leaves this whole frame, which then
            # runs as below. It would still compile a helper that asked the question above.
            for call in [CompiledCall(job, params)]:
                result = body(call, batch, named)
            return result
        return warned(*uncompiled(eagerly)(job, params, body, batch, named))

    return named_after(job.f, transformed)


def eagerly(job: Job, params: Tree, body: Callable[..., Any], *args: Any) -> tuple[Any, list[str]]:
    """`body(call, *args)`, and what to warn of. Keep it out of the compiler's sight."""
    if torch.jit.is_tracing():  # It would crash the process.
        raise RuntimeError("torch.jit.trace cannot record per-sample passes; use torch.compile")
    with outside_inference_mode(), modules.borrowed(job.f):
        call = EagerCall(job, params)
        try:
            return body(call, *args), call.warnings()
        except BaseException:
            call.state.rewind()
            raise


def warned(result: Any, notes: list[str]) -> Any:
    """`result`, after warning the caller's caller of `notes`."""
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return result


class _Group(NamedTuple):
    """Samples that are still to run, and how the conditions that they have met came out."""

    rows: Rows
    taken: tuple[bool, ...] = ()
    redraws: int = 0

    def sides(self, flags: list[bool], taken: list[bool]) -> list["_Group"]:
        """The larger comes last, and so runs first, while the other's results take no memory."""
        pairs = list(zip(listed(self.rows), flags, strict=True))
        rows = {side: [row for row, flag in pairs if flag == side] for side in (False, True)}
        return [_Group(rows[side], (*taken, side)) for side in sorted(rows, key=flags.count)]

    def redrawn(self) -> list["_Group"]:
        """Each sample draws until it takes the side that it drew first, which keeps the odds."""
        if self.redraws == _MAX_REDRAWS:
            raise ValueError(
                "f does not take the same branch twice for one sample; use torch.where, pass "
                "chunk_size=1, or draw outside f and pass the numbers with the batch"
            )
        return [_Group([row], self.taken, self.redraws + 1) for row in listed(self.rows)]


class EagerCall(Passes):
    """A call that may read values, and so follow branches, restore state and change its route."""

    def __init__(self, job: Job, params: Tree) -> None:
        super().__init__(job, params)
        self.state = State(self.params.leaves)
        self.generators = Generators(job.randomness, self.device, self.has_values)
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in self.params.leaves)
        self.portable = tracked or not self.is_plain
        self.looping = self.has_watched = self.depends = False
        self.failure: str | None = None
        if self.is_plain and job.reasons_to_loop:
            self._loop_because(job.reasons_to_loop[0])

    def run(self, batch: Batch, chunk: slice, deliver: Callable[[Rows, Pass], None]) -> None:
        pending, restarts = [_Group(chunk)], 0
        while pending and not self.looping:
            group = pending.pop()
            outcome = self._together(batch, group)
            if isinstance(outcome, Pass):
                deliver(group.rows, outcome)
            else:
                pending += outcome
                restarts += 1
            del outcome  # before the next is computed
            # Under "different", the samples that are left may be those that a draw has picked.
            too_many = restarts > 8 + (chunk.stop - chunk.start) // 16
            if too_many and self.job.randomness != "different":
                self._loop_because("they take many different branches")
        is_whole = [group.rows for group in pending] == [chunk]
        for row in sorted(row for group in pending for row in listed(group.rows)):
            rows = slice(row, row + 1)
            deliver(rows if is_whole else [row], self._alone(batch.part(rows)))

    def _together(self, batch: Batch, group: _Group) -> Pass | list[_Group]:
        """The pass over `group`, or else the groups to run in its place."""
        expected = group.taken if self.job.randomness == "different" else ()
        mode = WatchingAll(self.state, self.generators.notice, self.portable, expected=expected)
        part = batch if group.rows == slice(0, batch.size) else batch.part(group.rows)
        try:
            outcome = self._attempt(self.together, part, mode)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # Whatever it is, the loop either works or raises its own.
            self.failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            self._loop_because(f"f fails under vmap with {self.failure}")
            self.generators.rewind()
            return [group]
        if isinstance(outcome, Pass):
            return self._settled(outcome)
        if outcome.error:
            raise outcome.error
        if outcome.flags or outcome.redrawn:
            return group.sides(outcome.flags, mode.taken) if outcome.flags else group.redrawn()
        if outcome.loop_because:
            self.job.reasons_to_loop[:] = [outcome.loop_because]
            self._loop_because(outcome.loop_because)
        self.generators.rewind()
        return [group]

    def _alone(self, batch: Batch) -> Pass:
        """The pass over a batch of one.

        Watching every operator is slow, so after the first sample a draw is looked for only once a
        generator has moved.
        """
        kind = WatchingOne if self.is_plain else Watching
        mode = kind(self.state, self.generators.notice, self.portable)
        watches, self.has_watched = not self.has_watched, self.has_values
        with watching_draws(self.generators.notice) if watches else nullcontext():
            outcome = self._attempt(self.alone, batch, mode)
        if isinstance(outcome, Interruption):
            if outcome.error:
                raise outcome.error
        elif watches or self.job.randomness != "error" or not self.generators.have_advanced():
            return self._settled(outcome)
        del outcome
        self.generators.rewind()
        self.has_watched = False
        return self._alone(batch)

    def _attempt(
        self, run: Callable[[Batch, Any], Pass], batch: Batch, mode: Watching
    ) -> Pass | Interruption:
        """`run` from the state that the call found."""
        self.state.rewind()
        self.generators.start_run()
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # It would keep every run's casts of the weights.
        try:
            with (
                eager_stance(),  # A compiled submodule would hide its operations.
                before_each_module(self.state.note_module),
                ignoring_warning(_FALLBACKS),
            ):
                return run(batch, mode)
        except Interruption as interruption:
            if interruption.mode is not mode:  # It is meant for an enclosing call.
                raise
            self.portable = self.portable or interruption.portable
            return interruption.with_traceback(None)
        finally:
            torch.set_autocast_cache_enabled(caching)

    def _settled(self, done: Pass) -> Pass:
        self.state.settle()
        self.depends = self.depends or done.outputs.rows == 0 or any(done.blocks)
        return done

    def _loop_because(self, reason: str) -> None:
        if not self.looping:
            log_slow_path("%s runs the samples one at a time, because %s", self.job.name, reason)
        self.looping = True

    def warnings(self) -> list[str]:
        """What the user should know, now that the call has succeeded."""
        notes = []
        if self.failure is not None:
            notes.append(
                f"{self.job.name} ran the samples one at a time, which is slower, because f fails "
                f"under vmap with {self.failure}"
            )
        if not self.depends:
            notes.append(
                f"no output of f depends on params, so {self.job.name} gives zeros; f must use "
                "them, as torch.func.functional_call(model, params, ...) does"
            )
        return notes
