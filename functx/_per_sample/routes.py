"""Differentiating a batch piece by piece, on the route that `f` allows.

A chunk of samples runs together under `vmap`. Where they disagree on a condition, each side starts
again on its own. Where `vmap` refuses `f`, or would cost more, the samples run one at a time.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from functx._core import pytree
from functx._core.checks import named_after
from functx._core.chunking import chunked
from functx._core.draws import Draw, watching_draws
from functx._core.eager import uncompiled
from functx._core.log import is_logging, log_slow_path
from functx._core.memory import check_fits
from functx._core.modes import is_autocast, outside_inference_mode
from functx._core.pytree import Tree
from functx._per_sample import modules, passes
from functx._per_sample.backward import Plan
from functx._per_sample.blocks import cat, from_tensors
from functx._per_sample.fused import FALLBACK_WARNING
from functx._per_sample.inputs import Batch, as_params
from functx._per_sample.jacobian import Layout, SampleJacobian
from functx._per_sample.job import Job, Outputs
from functx._per_sample.passes import Pass, Task
from functx._per_sample.state import Generators, State
from functx._per_sample.watching import (
    Diverged,
    Interruption,
    LoopIsCheaper,
    NeedsPortableKernels,
    Redrawn,
    Refused,
    Watching,
    WatchingAll,
    WatchingOne,
)
from functx._torch.modules import before_each_module
from functx._torch.questions import can_read_graph, can_read_values, examples_of, is_eager
from functx._torch.running import in_forward_ad, in_transform
from functx._torch.settings import eager_stance, ignoring_warning

SMALL = 2**16  # entries of a block that take less time to build than to factor
_LARGE = 2**21  # entries of one sample's blocks that leave `vmap` nothing to gain
_MAX_REDRAWS = 1000


class Piece(NamedTuple):
    """The Jacobian and the outputs of the samples at `rows` of a batch."""

    rows: slice | list[int]
    jacobian: SampleJacobian
    values: Tensor
    outputs: Outputs


class Mapped(NamedTuple):
    """What `Call.map` gave for each piece."""

    results: list[Any]
    order: Tensor | None  # of the batch's samples among those of the pieces; None if the same
    outputs: Outputs
    aux: list[list[Tensor]]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """One tensor for each piece, as one for the batch."""
        whole = cat(parts)
        return whole if self.order is None else whole[self.order.to(whole.device)]

    def joined_aux(self) -> Tree:
        return self.outputs.aux([self.joined(parts) for parts in zip(*self.aux, strict=True)])


def per_sample(job: Job, body: Callable[..., Any]) -> Callable[..., Any]:
    """The function `(params, *batch, **named)` that returns `body(call, batch, named)`."""

    def transformed(params: Tree, /, *batch: Any, **named: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # After a graph break inside a loop the compiler leaves this whole frame, which then
            # runs as below. It would still compile a helper that asked the question above.
            for call in [Call(job, params)]:
                result = body(call, batch, named)
            return result
        result, notes = eagerly(job, params, body, batch, named)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return result

    return named_after(job.f, transformed)


def eagerly(job: Job, params: Tree, body: Callable[..., Any], *args: Any) -> tuple[Any, list[str]]:
    """`body(call, *args)` out of the compiler's sight, and what to warn of."""
    return uncompiled(_eagerly)(job, params, body, *args)


def _eagerly(job: Job, params: Tree, body: Callable[..., Any], *args: Any) -> tuple[Any, list[str]]:
    with ExitStack() as stack:
        if isinstance(job.f, nn.Module):
            stack.enter_context(modules.borrowed(job.f))
        stack.enter_context(outside_inference_mode())
        stack.enter_context(eager_stance())  # A compiled submodule would hide its operations.
        call = EagerCall(job, params)
        try:
            return body(call, *args), call.warnings()
        except BaseException:
            call.state.rewind()
            raise


class Call:
    """One call of a transform, as the compiler traces it: each chunk runs together.

    Attributes:
        held: How many samples' Jacobians the caller holds at once, if more than a piece's.
    """

    def __init__(self, job: Job, params: Tree) -> None:
        self.job, self.params, self.held = job, as_params(params), 1
        if isinstance(job.f, nn.Module):
            modules.check_module(job.f, params)
        leaves, skeleton = self.params
        self.device = leaves[0].device
        self.layout = Layout(skeleton, [tuple(x.shape) for x in leaves], [x.dtype for x in leaves])
        # Factors are summed in float32, so in half precision they pay at any size.
        self.is_narrow = is_autocast(self.device) or any(x.itemsize < 4 for x in leaves)
        # A trace cannot repeat a draw.
        splits = job.randomness != "same" or can_read_values(*leaves)
        self.chunk_size = job.chunk_size if splits else None

    def map(
        self,
        consume: Callable[[Piece], Any],
        batch: Batch,
        check: Callable[[Outputs], None] | None = None,
        progress: bool = True,
    ) -> Mapped:
        """`consume` of each piece of `batch`. `check` may refuse the outputs before any backward.

        The pieces of a chunk come before those of the next, and are not kept.
        """
        results, auxes, rows_of_pieces = [], [], []
        seen: list[Outputs] = []

        def deliver(rows: slice | list[int], done: Pass) -> None:
            if batch.size == 0:
                done = done.map(lambda x: x[:0])
            if seen:
                done.outputs.check_like(seen[0])
            else:
                seen.append(done.outputs)
            results.append(consume(self._piece(rows, done)))
            auxes.append(done.aux)
            rows_of_pieces.append(rows)

        source = batch
        if batch.size == 0:  # Many operations fail under an empty vmap, and the shapes are needed.
            source = batch.holding([x.new_zeros(1, *x.shape[1:]) for x in batch.tensors])
        bar = progress and self.job.progress
        with chunked(source.size, self.chunk_size, bar, self.job.name) as chunks:
            for chunk in chunks:
                self.run(source, chunk, deliver, check)
        return Mapped(results, order_of(rows_of_pieces), seen[0], auxes)

    def run(self, batch: Batch, chunk: slice, deliver: Callable[..., None], check: Any) -> None:
        """Call `deliver(rows, pass)` until each sample of `chunk` has been among the rows."""
        deliver(chunk, passes.together(self._task(batch.part(chunk), None), None))

    def check_fits(
        self, shape: list[int], outputs: Outputs, batch: Batch, what: str, fix: str
    ) -> None:
        """Refuse a tensor of the Jacobian's type that the machine could never hold."""
        if can_read_graph():
            if in_transform() and can_read_values():  # There is one for each example of a `vmap`.
                shape = [examples_of(*self.params.leaves, *batch.tensors), *shape]
            needed = math.prod(shape) * outputs.dtype(self.params.leaves).itemsize
            check_fits(needed, self.device, f"{what} of shape {shape}", fix)

    def _task(self, batch: Batch, approve: Any) -> Task:
        smallest = 0 if self.is_narrow else SMALL // max(self.held, batch.size)
        return Task(self.job, self.params, batch, smallest, approve)

    def _piece(self, rows: slice | list[int], done: Pass) -> Piece:
        leaves, outputs = self.params.leaves, done.outputs
        blocks = [from_tensors(own, x.numel()) for own, x in zip(done.blocks, leaves, strict=True)]
        done.blocks.clear()  # The Jacobian alone holds them, and may free them as it is used.
        shape = done.values.shape[0], *outputs.shape, 0
        empty = torch.empty(shape, dtype=outputs.dtype(leaves), device=self.device)
        return Piece(
            rows, SampleJacobian(blocks, empty, self.layout, len(shape)), done.values, outputs
        )


class _Group(NamedTuple):
    """Samples that are still to run, and how the conditions that they have met came out."""

    rows: slice | list[int]
    taken: tuple[bool, ...] = ()
    redraws: int = 0


class EagerCall(Call):
    """A call that may read values, and so follow branches, restore state and change its route."""

    def __init__(self, job: Job, params: Tree) -> None:
        super().__init__(job, params)
        self.state = State(self.params.leaves)
        self.has_values = can_read_values(*self.params.leaves)
        self.is_plain = is_eager() and not in_forward_ad()
        self.same = (
            Generators(self.device) if job.randomness == "same" and self.has_values else None
        )
        self.looping = self.has_watched = self.depends = False
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in self.params.leaves)
        self.portable = tracked or not self.is_plain
        self.failure: str | None = None
        self.logged: set[int] = set()
        if self.is_plain and job.reasons_to_loop:
            self._loop_because(job.reasons_to_loop[0])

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

    def run(self, batch: Batch, chunk: slice, deliver: Callable[..., None], check: Any) -> None:
        pending, restarts = [_Group(chunk)], 0
        while pending and not self.looping:
            group = pending.pop()
            outcome = self._together(batch, group, check)
            if isinstance(outcome, Pass):
                deliver(group.rows, outcome)
            else:
                pending += outcome
                restarts += 1
            del outcome  # before the next is computed
            # Under "different", the samples that are left may be those that a draw has picked.
            if (
                restarts > 8 + (chunk.stop - chunk.start) // 16
                and self.job.randomness != "different"
            ):
                self._loop_because("they take many different branches")
        is_whole = [group.rows for group in pending] == [chunk]
        for row in sorted(row for group in pending for row in _listed(group.rows)):
            rows = slice(row, row + 1)
            deliver(rows if is_whole else [row], self._alone(batch.part(rows), check))

    def _together(self, batch: Batch, group: _Group, check: Any) -> Pass | list[_Group]:
        """The pass over `group`, or else the groups to run in its place."""
        draws = self.job.randomness == "different"
        generators = Generators(self.device) if draws and self.has_values else None
        mode = WatchingAll(self.state, self.portable, group.taken if draws else ())
        part = batch if group.rows == slice(0, batch.size) else batch.part(group.rows)
        try:
            with self._running():
                done = passes.together(self._approved_task(part, mode, check), mode)
        except Interruption as interruption:
            if interruption.mode is not mode:  # It is meant for an enclosing call.
                raise
            if isinstance(interruption, Refused):
                raise interruption.error from None
            if isinstance(interruption, Diverged):
                return _sides(group, interruption.flags, tuple(mode.taken))
            if isinstance(interruption, Redrawn):
                return _redrawn(group)
            if isinstance(interruption, LoopIsCheaper):
                self.job.reasons_to_loop[:] = [interruption.reason]
                self._loop_because(interruption.reason)
            else:
                self.portable = True
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # Whatever it is, the loop either works or raises its own.
            self.failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            self._loop_because(f"f fails under vmap with {self.failure}")
        else:
            return self._settled(done)
        if generators is not None:
            generators.rewind()
        return [group]

    def _alone(self, batch: Batch, check: Any) -> Pass:
        """The pass over a batch of one.

        Watching every operator is slow, so after the first sample a draw is looked for only once a
        generator has moved.
        """
        while True:
            mode = WatchingOne(self.state, self.portable) if self.is_plain else Watching(self.state)
            generators = Generators(self.device) if self.has_values else None
            watches, self.has_watched = not self.has_watched, self.has_values
            try:
                with self._running(), watching_draws(self._notice) if watches else ExitStack():
                    done = passes.alone(self._approved_task(batch, mode, check), mode)
            except Interruption as interruption:
                if interruption.mode is not mode:
                    raise
                if isinstance(interruption, Refused):
                    raise interruption.error from None
                assert isinstance(interruption, NeedsPortableKernels)
                self.portable, self.has_watched = True, False
                if generators is not None and self.job.randomness == "different":
                    generators.rewind()
                continue
            may_draw = self.job.randomness in ("different", "same")
            if watches or may_draw or generators is None or not generators.have_advanced():
                return self._settled(done)
            self.has_watched = False

    def _notice(self, draw: Draw) -> None:
        if self.same is not None:
            self.same.note(draw)
        elif self.job.randomness not in ("different", "same"):
            allow = ', or pass randomness="different" or "same"' if self.job.randomness else ""
            raise ValueError(
                "f draws random numbers, as dropout does in training mode; "
                f"call .eval() on the model{allow}"
            )

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Around each run of `f`."""
        self.state.rewind()
        if self.same is not None:
            self.same.rewind()
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # It would keep every run's casts of the weights.
        try:
            with before_each_module(self.state.note_module), ignoring_warning(FALLBACK_WARNING):
                yield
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

    def _approved_task(self, batch: Batch, mode: Watching, check: Any) -> Task:
        leaves = self.params.leaves

        def approve(outputs: Outputs, plan: Plan, of_every_size: Callable[[], Plan]) -> None:
            if is_logging():
                self._log_unfactored(of_every_size().opaque)
            try:
                if check is not None:
                    check(outputs)
                opaque = outputs.rows * sum([leaves[at].numel() for at in plan.opaque])
                may_loop = self.job.reduces and self.is_plain and not self.looping
                if may_loop and batch.size > 1 and opaque > max(_LARGE, plan.size // 2):
                    raise LoopIsCheaper(mode, "most of their Jacobians have no factors")
                what = f"with {outputs.rows} outputs for each sample, the table of gradients"
                fix = "pass a smaller chunk_size, or a mask that keeps fewer outputs"
                self.check_fits([batch.size, plan.size], outputs, batch, what, fix)
            except ValueError as error:
                raise Refused(mode, error) from None

        return self._task(batch, approve)

    def _log_unfactored(self, positions: list[int]) -> None:
        for at in sorted(set(positions) - self.logged):
            log_slow_path(
                "%s does not factor %s: f hooks a gradient, checkpoints, or uses it otherwise than "
                "as the weight of a product, a convolution or an embedding",
                self.job.name,
                pytree.leaf_name("params", self.params.skeleton, at),
            )
        self.logged.update(positions)


def order_of(rows_of_pieces: Sequence[slice | list[int]]) -> Tensor | None:
    """Where each sample in turn is among those of the pieces. None if they are in order."""
    if all(isinstance(rows, slice) for rows in rows_of_pieces):
        return None
    return torch.tensor([row for rows in rows_of_pieces for row in _listed(rows)]).argsort()


def _listed(rows: slice | list[int]) -> list[int]:
    return list(range(rows.start, rows.stop)) if isinstance(rows, slice) else rows


def _sides(group: _Group, flags: list[bool], taken: tuple[bool, ...]) -> list[_Group]:
    """The larger comes last, and so runs first, while the results of the other take no memory."""
    pairs = list(zip(_listed(group.rows), flags, strict=True))
    rows = {side: [row for row, flag in pairs if flag == side] for side in (False, True)}
    return [_Group(rows[side], (*taken, side)) for side in sorted(rows, key=flags.count)]


def _redrawn(group: _Group) -> list[_Group]:
    """Each sample draws until it takes the side that it drew first, which keeps the odds."""
    if group.redraws == _MAX_REDRAWS:
        raise ValueError(
            "f does not take the same branch twice for one sample; use torch.where, pass "
            "chunk_size=1, or draw outside f and pass the numbers with the batch"
        )
    return [_Group([row], group.taken, group.redraws + 1) for row in _listed(group.rows)]
