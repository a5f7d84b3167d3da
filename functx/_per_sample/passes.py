"""One forward and one backward pass: over several samples under `vmap`, or over one without it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.func import vjp

from functx._core import pytree
from functx._core.pytree import Flat
from functx._per_sample.backward import Plan, as_block, as_real, backward, make_plan, rows_of
from functx._per_sample.inputs import Batch
from functx._per_sample.job import Job, Outputs, evaluate
from functx._per_sample.layers import Consumers, consumers_in
from functx._per_sample.watching import NeedsPortableKernels, Watching, WatchingHooks, WatchingOne
from functx._torch.graph import leaf_of
from functx._torch.products import over_first_dim
from functx._torch.recording import record_all
from functx._torch.wrappers import is_recorded, storage_id

NEVER = 2**62  # as the size from which to factor


class Pass(NamedTuple):
    """What a pass gave. Each tensor has the samples along dim 0."""

    blocks: list[list[Tensor]]
    values: Tensor
    aux: list[Tensor]
    outputs: Outputs

    def map(self, f: Callable[[Tensor], Tensor]) -> "Pass":
        blocks = [[f(x) for x in block] for block in self.blocks]
        return Pass(blocks, f(self.values), [f(x) for x in self.aux], self.outputs)


class Task(NamedTuple):
    """What a pass is to differentiate."""

    job: Job
    params: Flat
    batch: Batch
    smallest: int  # the most entries of one sample's block that are not worth factoring
    # Runs between the two passes, and may refuse what is about to be computed. It gets the outputs,
    # and a way to plan the backward pass from another `smallest`.
    approve: Callable[[Outputs, Plan, Callable[[], Plan]], None]

    def evaluate(
        self, tracked: Sequence[Tensor], sample: Sequence[Tensor], mode: Watching | WatchingHooks
    ) -> tuple[Tensor, list[Tensor], Outputs]:
        params = pytree.unflatten(self.params.skeleton, tracked)
        return evaluate(self.job, params, self.batch, sample, mode)


def together(task: Task, mode: Watching | None) -> Pass:
    """All samples under `vmap`. There is no `mode` for the compiler."""
    passes = []  # Only tensors can leave `vmap`. The rest is the same for all samples.

    def of_sample(sample: list[Tensor]) -> list[Tensor]:
        own = _compiled(task, sample) if mode is None else _under_vjp(task, sample, mode, True)
        passes.append(([len(block) for block in own.blocks], own.outputs))
        return [own.values, *[x for block in own.blocks for x in block], *own.aux]

    values, *rest = over_first_dim(of_sample, task.batch.tensors, task.job.randomness or "error")
    blocks = []
    for count in passes[0][0]:
        blocks.append(rest[:count])
        rest = rest[count:]
    return Pass(blocks, values, rest, passes[0][1])


def alone(task: Task, mode: Watching) -> Pass:
    """A batch of one sample, without `vmap`."""
    sample = [x[0] for x in task.batch.tensors]
    if isinstance(mode, WatchingOne):
        return _under_autograd(task, sample, mode).map(lambda x: x[None])
    return _under_vjp(task, sample, mode, vectorize=False).map(lambda x: x[None])


def _under_vjp(task: Task, sample: Sequence[Tensor], mode: Watching, vectorize: bool) -> Pass:
    seen = []

    def forward(tracked: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        y, aux, outputs = task.evaluate(tracked, sample, mode)
        real = as_real(y)
        if mode.wrote_to_a_view:  # Its backward pass writes into a cotangent: batch that.
            real = real * sample[0].new_ones((), dtype=real.dtype, device=real.device)
        seen.append((real, outputs))  # As it is here, `real` holds the graph.
        return [y], aux

    (values,), aux, tracked, (y,) = record_all(forward, task.params.leaves)
    real, outputs = seen.pop()
    if mode.presumed and (mode.differentiates or is_recorded(values)):
        raise NeedsPortableKernels(mode)
    plan = _approved_plan(task, y, tracked, outputs, may_factor=not mode.saw_hook)
    # Only outer transforms still record.
    blocks = backward(y, real, tracked, plan.factored, torch.is_grad_enabled(), False, vectorize)
    return Pass(blocks, values, aux, outputs)


def _compiled(task: Task, sample: Sequence[Tensor]) -> Pass:
    from functx._per_sample.compiled import factors_or_entries

    seen, mode = [], WatchingHooks()

    def forward(*tracked: Tensor) -> tuple[Tensor, Any]:
        y, aux, outputs = task.evaluate(tracked, sample, mode)
        seen.append(outputs)
        blocks = factors_or_entries(y, list(tracked), NEVER if mode.saw_hook else task.smallest)
        return y, (blocks, aux)

    values, _, (blocks, aux) = vjp(forward, *task.params.leaves, has_aux=True)  # type: ignore[misc]
    return Pass(blocks, values, aux, seen[0])


def _under_autograd(task: Task, sample: Sequence[Tensor], mode: WatchingOne) -> Pass:
    """As a user's loop would, so that checkpointing and every custom Function work."""
    recording = torch.is_grad_enabled()
    with torch.enable_grad():
        tracked = [_tracked(x, recording) for x in task.params.leaves]
        sample = [x if recording else x.detach() for x in sample]
        y, aux, outputs = task.evaluate(tracked, sample, mode)
        real = as_real(y)
    consumers = {} if y.grad_fn is None else consumers_in(y.grad_fn)
    own = {id(x) for x in tracked}
    leaves = [x for node in consumers if (x := leaf_of(node)) is not None]
    reentrant = _is_reentrant(consumers, own & set(mode.unrecorded) - {id(x) for x in leaves})
    leaves += [x for x in mode.unrecorded.values() if x.is_leaf] if reentrant else []
    others = [x for x in leaves if id(x) not in own and mode.state.is_outside(x)]
    differentiable = recording and bool(others or not all(x.is_leaf for x in tracked))
    if mode.presumed and (differentiable or mode.differentiates):
        raise NeedsPortableKernels(mode)

    may_factor = not (mode.saw_hook or mode.checkpoints or reentrant)
    plan = _approved_plan(task, y, tracked, outputs, may_factor, consumers)
    restored: Any = mode.state.as_in_the_forward_pass() if reentrant or mode.checkpoints else None
    with (
        restored or nullcontext([]) as swaps,
        torch.set_grad_enabled(differentiable),
    ):
        if differentiable and (reentrant or not all(_is_alias(*pair) for pair in swaps)):
            raise ValueError(
                "the results would require grad, but they cannot be differentiated through "
                "torch.utils.checkpoint, which would run the model again without params; call "
                "this under torch.no_grad(), or use functx.checkpoint"
            )
        if reentrant:
            blocks = _accumulated(y, real, tracked, others)
        else:
            blocks = backward(
                y, real, tracked, plan.factored, differentiable, differentiable, False
            )
        values, *aux = [x.clone() for x in (y, *aux)]  # A copy holds on to no graph and no state.
    return Pass(blocks, values, aux, outputs)


def _approved_plan(
    task: Task,
    y: Tensor,
    tracked: Sequence[Tensor],
    outputs: Outputs,
    may_factor: bool,
    consumers: Consumers | None = None,
) -> Plan:
    def of_every_size() -> Plan:
        if may_factor:
            return make_plan(y, tracked, 0, consumers)
        return Plan({}, [at for at, x in enumerate(tracked) if x.ndim > 1], 0)

    plan = make_plan(y, tracked, task.smallest if may_factor else NEVER, consumers)
    task.approve(outputs, plan, of_every_size)
    return plan


def _tracked(x: Tensor, recording: bool) -> Tensor:
    """`x` with a node of its own, so that what `f` closes over stays apart from it."""
    if recording and x.requires_grad:
        return x.view_as(x)
    return (x.clone() if x.is_inference() else x.detach()).requires_grad_()


def _is_alias(x: Tensor | None, y: Tensor | None) -> bool:
    return x is not None and y is not None and storage_id(x) == storage_id(y)


def _is_reentrant(consumers: Consumers, hidden_params: set[int]) -> bool:
    """Whether a custom Function takes a backward pass of its own, which only `.grad` shows."""
    custom = [node.name() for node in consumers if isinstance(node, BackwardCFunction)]
    return "CheckpointFunctionBackward" in custom or bool(custom and hidden_params)


def _accumulated(
    y: Tensor, real: Tensor, tracked: Sequence[Tensor], others: Sequence[Tensor]
) -> list[list[Tensor]]:
    """The entries by `.backward()`, which leaves the `.grad` of `others` as it was."""

    def pull(cotangent: Tensor, is_last: bool) -> list[Tensor | None]:
        for x in [*tracked, *others]:
            x.grad = None
        real.backward(cotangent, retain_graph=not is_last)
        return [x.grad for x in tracked]

    before = [x.grad for x in others]
    try:
        rows = rows_of(y, real, pull, len(tracked), vectorize=False)
        return [as_block(own, y.numel(), x.numel()) for own, x in zip(rows, tracked, strict=True)]
    finally:
        for x, gradient in zip(others, before, strict=True):
            x.grad = gradient
