"""Running a task on a batch, piece by piece, on the route that `f` allows.

A chunk of samples runs together under `vmap`. Where they disagree on a value that `f` reads, they
part into groups. Where `vmap` refuses `f`, or would cost more, they run one at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from functx._core.agreement import arbitrating
from functx._core.log import log_slow_path
from functx._effects.draws import watching_draws
from functx._portable import seeing_hidden_calls
from functx._torch.frames import where_raised
from functx._torch.modules import before_each_module
from functx._torch.redirecting import SHOWING_SET
from functx._torch.running import in_forward_ad
from functx._torch.settings import eager_stance
from functx._torch.wrappers import is_recorded
from functx._vmap.branches import Branches, Group
from functx._vmap.carried import Carried
from functx._vmap.interruption import Interruption
from functx._vmap.pieces import Piece, Task, count_of, listed, taken, together
from functx._vmap.setbacks import Setbacks
from functx._vmap.watcher import Watcher

_NO_STATE = "pass each sample its value as an argument, or use scan"
_WORTH_A_RUN = 16  # samples. A run costs about five, and a later fall to the loop may discard it.


class Schedule:
    """The runs of one call of the transform `name`. A task must run `f` in `watcher`.

    Attributes:
        loops_because: Why the samples that are left run one at a time, if they do.
        notes: What to warn of, once the call has succeeded.
    """

    def __init__(self, name: str, watcher: Watcher, carried: Carried, setbacks: Setbacks) -> None:
        self.carried, self.setbacks, self._has_batched = carried, setbacks, False
        self._failure: str | None = None
        watcher.state.journal.numbers = carried.found.names
        self.name, self.watcher, self.randomness = name, watcher, watcher.randomness
        self.loops_because: str | None = None
        self.notes: list[str] = []
        self._first_split: str | None = None  # where it was

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context for all runs. After an error, the state is as the call found it."""
        if skipped := self.setbacks.reason_to_skip():
            self.loop(skipped, warns=True)
        try:
            # A compiled submodule would hide its operations.
            with eager_stance(), SHOWING_SET, before_each_module(self.watcher.before_module):
                yield
            if not skipped:
                self.setbacks.note(None if self._has_batched else self._failure)
        except BaseException:
            self.watcher.state.journal.undo()
            self.carried.found.undo()
            raise
        finally:
            self.watcher.is_on = False

    def pieces(self, task: Task, batch: list[Tensor], chunk: slice) -> Iterator[Piece]:
        """The results for the samples of `chunk`, each in one piece."""
        pending, singles, runs, done = [Group(chunk)], [], 0, 0
        while pending and self.loops_because is None:
            group = pending.pop()
            if isinstance(group.rows, list) and len(group.rows) == 1:
                singles.append(group)
                continue
            found, runs = self._together(task, batch, group, pending, singles), runs + 1
            if found:
                done += count_of(found[0].rows)
                yield found.pop()
            if pending and runs > max(8 + count_of(chunk) // 32, done // _WORTH_A_RUN):
                break
        if pending or len(singles) == count_of(chunk) > 2:
            self.loop(
                f"they take many different branches{self._first_split or ''}; functx.cond and "
                "functx.while_loop would keep them together"
            )
        if pending or singles:  # In order, so that an error is the one that the loop would raise.
            rest = sorted((row, path) for rows, path in pending + singles for row in listed(rows))
            is_whole = len(rest) == count_of(chunk)
            columns = taken(batch, chunk if is_whole else [row for row, _ in rest])
            for (row, path), *sample in zip(rest, *(x.unbind() for x in columns), strict=True):
                rows = slice(row, row + 1) if is_whole else [row]
                yield Piece(rows, *self._alone(task, sample, path, len(rest)))
            if self._has_batched and self.carried.name():
                self._refuse_carrying(self.carried.found.changed(fills=False))
            elif self.loops_because is None and (name := self.carried.name()):
                self._loop_to_carry(name)

    def loop(self, reason: str, warns: bool = False) -> None:
        """From now on, run the samples one at a time."""
        if self.loops_because is None:
            self.loops_because = reason
            log_slow_path("%s runs the samples one at a time, because %s", self.name, reason)
            if warns:
                self.notes.append(
                    f"{self.name} ran the samples one at a time, which is slower, because {reason}"
                )

    def _together(
        self,
        task: Task,
        batch: list[Tensor],
        group: Group,
        pending: list[Group],
        singles: list[Group],
    ) -> list[Piece]:
        """The piece of one run, if it gives one. Samples that are not in that are queued."""
        watcher, randomness = self.watcher, self.randomness
        # A first split is often the only one, and neither side should then carry the other.
        branches = Branches(watcher, randomness, group.rows, self._first_split is not None)

        def arbitrated(sample: list[Tensor]) -> Any:
            watcher.start_run(branches)
            with arbitrating(watcher.state.level, branches), seeing_hidden_calls():
                return task(sample)

        try:
            piece = self._attempt(
                lambda: together(arbitrated, batch, group.rows, randomness.option), group.path, True
            )
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # Whatever it is, the loop either works or raises its own.
            piece = Interruption(watcher, failure=error).with_traceback(error.__traceback__)
        pending += branches.queued
        rows, present = branches.present_rows(), branches.present
        was_tried = self.carried.is_tried()
        if isinstance(piece, Interruption):
            self._start_again(was_tried)
            if piece.redrawn:
                singles += [Group([row], group.path) for row in listed(rows)]
                return []
            if present is None:  # Otherwise, the samples that had left may be to blame.
                self._learn_from(piece)
            elif self._first_split is None:
                self._first_split = where_raised(piece)
            piece.__traceback__ = piece.failure = None  # They hold all that the run has computed.
        elif randomness.option != "same" and (source := randomness.foreign.drawn()):
            self.loop(
                f"f draws from {source}, which all samples would share; draw with torch", True
            )
            if randomness.option == "different":
                randomness.foreign.rewind()
            self._start_again(False)
        elif present is None or not _may_meet_backward(piece.tensors):
            piece = Piece(rows, taken(piece.tensors, present), piece.form) if present else piece
            if self.carried.accepts(piece.tensors):
                watcher.state.end_run()
                self._has_batched = True
                return [piece]
            if was_tried:
                self._start_again(True)
        else:
            self._start_again(was_tried)
        is_bound = randomness.binds_samples() and len(randomness.path) > len(group.path)
        pending.append(Group(rows, tuple(randomness.path) if is_bound else group.path))
        if present is None:
            randomness.rewind()
        return []

    def _start_again(self, carries: bool) -> None:
        """Undo what a run that is of no use did in Python, and loop if that `carries` anything."""
        if (name := self.carried.name()) is None:
            return
        if self.carried.found.has_moved_on() or (carries and self._has_batched):
            self._refuse_carrying(name)
        self.carried.found.undo()
        if carries:
            self._loop_to_carry(name)

    def _loop_to_carry(self, name: str) -> None:
        self.loop(f"f carries {name} from each sample to the next; {_NO_STATE}", warns=True)

    def _refuse_carrying(self, name: str | None) -> None:
        if name is not None:
            raise ValueError(
                f"f changes and reads {name}, so each sample would depend on those before it, and "
                f"{self.name} does not run them in order; {_NO_STATE}"
            )

    def _learn_from(self, stop: Interruption) -> None:
        if stop.loop_because is not None:
            self.loop(stop.loop_because)
        elif (error := stop.failure) is not None:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            self._failure = f"f fails under vmap{where_raised(stop)} with {cause}"
            self.loop(self._failure, warns=True)

    def _alone(
        self, task: Task, sample: list[Tensor], path: tuple[bool, ...], count: int
    ) -> tuple[list[Tensor], Any]:
        """The result of one of `count` samples, as a batch of one.

        Watching every operator is slow, so a draw is looked for only once a generator has moved.
        """
        watcher, randomness = self.watcher, self.randomness

        def alone() -> tuple[list[Tensor], Any]:
            watcher.start_run(None)
            tensors, form = task(sample)
            copies = bool(watcher.state.journal.changes)  # A result may be what was written to.
            return [x[None].clone() if copies else x[None] for x in tensors], form

        watches = not randomness.has_values
        for _ in range(1000 + 30 * count):
            with watching_draws(randomness.notice) if watches else nullcontext():
                found = self._attempt(alone, path, watches)
            if isinstance(found, Interruption):
                if not found.redrawn:
                    randomness.rewind()
            elif watches or randomness.option != "error" or not randomness.has_drawn():
                watcher.state.end_run()
                return found
            else:
                randomness.rewind()
                watches = True
            del found
        raise ValueError(
            "f does not take the same branch twice for one sample; use torch.where, pass "
            "chunk_size=1, or draw outside f and pass the numbers with the batch"
        )

    def _attempt(self, run: Callable[[], Any], path: tuple[bool, ...], is_watched: bool) -> Any:
        """`run()` from the state that the call found, or what interrupted it."""
        self.watcher.state.start_run()
        self.randomness.start_run(path, is_watched)
        watcher, self.watcher.interruption = self.watcher, None
        try:
            result = run()
        except (Interruption, Exception) as error:
            if watcher.interruption is None or getattr(error, "watcher", watcher) is not watcher:
                raise
        stop, watcher.interruption = watcher.interruption, None
        if stop is not None and stop.error is not None:
            raise stop.error
        return stop or result


def _may_meet_backward(results: list[Tensor]) -> bool:
    """A backward pass would multiply the garbage of samples that left by 0, which can be NaN.

    A tangent may be recorded though its primal is not.
    """
    return any(map(is_recorded, results)) or (in_forward_ad() and torch.is_grad_enabled())
