"""Mapping a function over the Jacobians of the pieces of a batch, which are not kept."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functx._core.checks import named_after
from functx._core.chunking import chunked
from functx._core.eager import uncompiled, warned
from functx._core.modes import outside_inference_mode
from functx._core.pytree import Tree
from functx._effects.reach import reachable
from functx._per_sample.arguments import modules
from functx._per_sample.arguments.batch import Batch
from functx._per_sample.arguments.mixing import refuse_mixing
from functx._per_sample.arguments.outputs import Outputs
from functx._per_sample.arguments.problem import Problem
from functx._per_sample.arguments.request import Request
from functx._per_sample.factoring.kernels import KernelWatcher, casting_afresh
from functx._per_sample.factoring.passes import Passes
from functx._per_sample.jacobian.blocks import from_tensors
from functx._per_sample.jacobian.sample_jacobian import SampleJacobian
from functx._vmap import Carried, Piece, Randomness, Rows, Schedule, Setbacks, joined, order_of


class Linearized(NamedTuple):
    """The Jacobian and the outputs of the samples at `rows` of a batch."""

    rows: Rows
    jacobian: SampleJacobian
    values: Tensor


class PieceResults(NamedTuple):
    """What `Sweep.map` gave for each piece."""

    results: list[Any]
    order: Tensor | None  # of the batch's samples among those of the pieces; None if the same
    outputs: Outputs
    aux: list[list[Tensor]]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """One tensor for each piece, as one for the batch."""
        return joined(parts, self.order)

    def joined_aux(self) -> Tree:
        return self.outputs.aux([self.joined(parts) for parts in zip(*self.aux, strict=True)])


class Sweep:
    """`pieces(batch, chunk)` differentiates a chunk, in pieces as `packed` makes them.

    Attributes:
        depends: Whether any output so far may depend on the parameters.
    """

    def __init__(self, problem: Problem, pieces: Callable[[Batch, slice], Iterable[Piece]]) -> None:
        self.problem, self._pieces, self.depends = problem, pieces, False

    def map(
        self, consume: Callable[[Linearized], Any], batch: Batch, progress: bool = True
    ) -> PieceResults:
        """`consume` of each piece of `batch`, a chunk after another."""
        request, source = self.problem.request, batch
        results, auxes, rows_of_pieces = [], [], []
        seen: list[Outputs] = []
        if batch.size == 0:  # Many operations fail under an empty vmap, and the shapes are needed.
            source = batch.holding([x.new_zeros(1, *x.shape[1:]) for x in batch.tensors])
        bar = progress and request.progress
        with chunked(source.size, self.problem.chunk_size, bar, request.name) as chunks:
            for chunk in chunks:
                for rows, tensors, (counts, outputs) in self._pieces(source, chunk):
                    if batch.size == 0:
                        tensors = [x[:0] for x in tensors]
                    if seen:
                        outputs.check_like(seen[0])
                    else:
                        seen.append(outputs)
                    auxes.append(tensors[1 + sum(counts) :])
                    rows_of_pieces.append(rows)
                    results.append(consume(self._linearized(rows, tensors, counts, outputs)))
        return PieceResults(results, order_of(rows_of_pieces), seen[0], auxes)

    def _linearized(
        self, rows: Rows, tensors: list[Tensor], counts: list[int], outputs: Outputs
    ) -> Linearized:
        problem, values, blocks, start = self.problem, tensors[0], [], 1
        for count, x in zip(counts, problem.params.leaves, strict=True):
            blocks.append(from_tensors(tensors[start : start + count], x.numel()))
            start += count
        tensors.clear()  # The Jacobian alone holds them, and may free them as it is used.
        self.depends = self.depends or outputs.rows == 0 or start > 1
        shape, dtype = (values.shape[0], *outputs.shape, 0), outputs.dtype(problem.params.leaves)
        empty = torch.empty(shape, dtype=dtype, device=problem.device)
        return Linearized(rows, SampleJacobian(blocks, empty, problem.layout, len(shape)), values)


def per_sample(request: Request, body: Callable[..., Any]) -> Callable[..., Any]:
    """The function `(params, *batch, **named)` that returns `body(sweep, batch, named)`."""

    def transformed(params: Tree, /, *batch: Any, **named: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from functx._per_sample.factoring.compiled import CompiledPasses

            # After a graph break inside a loop the compiler leaves this whole frame, which then
            # runs as below. It would still compile a helper that asked the question above.
            for problem in [Problem(request, params)]:
                result = body(
                    Sweep(problem, CompiledPasses(problem, _rehearsal).pieces), batch, named
                )
            return result
        return warned(*uncompiled(eagerly)(request, params, body, batch, named))

    return named_after(request.f, transformed)


def eagerly(
    request: Request, params: Tree, body: Callable[..., Any], *args: Any
) -> tuple[Any, list[str]]:
    """`body(sweep, *args)`, and what to warn of. Keep it out of the compiler's sight."""
    if torch.jit.is_tracing():  # It would crash the process.
        raise RuntimeError("torch.jit.trace cannot record per-sample passes; use torch.compile")
    with outside_inference_mode(), modules.borrowed(request.f):
        problem = Problem(request, params)
        device, reached = problem.device if problem.has_values else None, reachable(request[1:3])
        watcher = KernelWatcher(Randomness(request.randomness, device, reached), problem)
        schedule = Schedule(request.name, watcher, Carried(reached), request.setbacks)
        passes = Passes(problem, watcher)
        if watcher.is_plain and request.setbacks.lasting:
            schedule.loop(request.setbacks.lasting)

        def pieces(batch: Batch, chunk: slice) -> Iterable[Piece]:
            batches[:] = batches or [batch]
            return schedule.pieces(partial(passes.of_sample, batch), batch.tensors, chunk)

        sweep, batches = Sweep(problem, pieces), list[Batch]()
        with schedule.running(), casting_afresh():
            result = body(sweep, *args)
            foreign = watcher.randomness.foreign
            if request.repeats and schedule.loops_because:
                _refuse_moving_jacobians(foreign.drawn(), schedule.carried.name())
            if problem.has_values and modules.adds_batch_dim(request.f):
                refuse_mixing(problem, batches[0], foreign, reached)
            if request.is_rehearsal:
                watcher.state.journal.undo()
    if not sweep.depends:
        schedule.notes.append(
            f"no output of f depends on params, so {request.name} gives zeros; f must use them, "
            "as torch.func.functional_call(model, params, ...) does"
        )
    return result, schedule.notes


def _rehearsal(fields: tuple[Any, ...], params: Tree, batch: Batch) -> None:
    """An eager call on a few samples, for its checks. `fields` are those of a `Request`."""
    request = Request(*fields)._replace(is_rehearsal=True, progress=False, setbacks=Setbacks())
    with torch.no_grad():
        eagerly(request, params, lambda sweep: sweep.map(id, batch.part(slice(4))))


def _refuse_moving_jacobians(source: str | None, variable: str | None) -> None:
    if source or variable:
        cause, fix = (
            (f"draws from {source}", "draw") if source else (f"changes {variable}", "do so")
        )
        raise ValueError(
            f"f {cause}, so its samples would have no fixed Jacobians for a kernel; {fix} outside "
            "f, and pass the numbers with the batch"
        )
