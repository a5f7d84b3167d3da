"""One forward and one backward pass: over several samples under `vmap`, or over one without it."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from functx._core import pytree
from functx._core.log import is_logging, log_slow_path
from functx._core.pytree import Tree
from functx._per_sample.backward import NEVER, Plan, accumulated, as_real, backward, make_plan
from functx._per_sample.call import Call, Pass
from functx._per_sample.inputs import Batch
from functx._per_sample.job import Job, Outputs
from functx._per_sample.layers import Consumers, consumers_in
from functx._per_sample.watching import Interruption, Watching, WatchingAll, WatchingOne
from functx._torch.graph import leaf_of
from functx._torch.questions import is_eager
from functx._torch.recording import record_all
from functx._torch.running import in_forward_ad
from functx._torch.wrappers import is_recorded, storage_id

_LARGE = 2**21  # entries of one sample's blocks that leave `vmap` nothing to gain


class Passes(Call):
    """The passes of an eager call. Each may end in an `Interruption` of its mode."""

    def __init__(self, job: Job, params: Tree) -> None:
        super().__init__(job, params)
        self.is_plain = is_eager() and not in_forward_ad()
        self.logged: set[int] = set()

    def together(self, batch: Batch, mode: WatchingAll) -> Pass:
        """All samples under `vmap`."""
        return self.vmapped(lambda sample: self._under_vjp(batch, sample, mode), batch)

    def alone(self, batch: Batch, mode: Watching) -> Pass:
        """A batch of one sample, without `vmap`."""
        sample = [x[0] for x in batch.tensors]
        if isinstance(mode, WatchingOne):
            return self._under_autograd(batch, sample, mode).map(lambda x: x[None])
        return self._under_vjp(batch, sample, mode).map(lambda x: x[None])

    def _under_vjp(self, batch: Batch, sample: Sequence[Tensor], mode: Watching) -> Pass:
        seen = []

        def forward(tracked: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            y, aux, outputs = self.evaluate(tracked, batch, sample, mode)
            real = as_real(y)
            if mode.wrote_to_a_view:  # Its backward pass writes into a cotangent: batch that.
                real = real * sample[0].new_ones((), dtype=real.dtype, device=real.device)
            seen.append((real, outputs))  # As it is here, `real` holds the graph.
            return [y], aux

        (values,), aux, tracked, (y,) = record_all(forward, self.params.leaves)
        real, outputs = seen.pop()
        if is_recorded(values):
            mode.needs_higher_orders()
        plan = self._plan(batch, y, tracked, outputs, mode, may_factor=not mode.saw_hook)
        recording = torch.is_grad_enabled()  # for outer transforms only
        vectorize = isinstance(mode, WatchingAll)
        blocks = backward(y, real, tracked, plan, recording, False, vectorize)
        return Pass(blocks, values, aux, outputs)

    def _under_autograd(self, batch: Batch, sample: Sequence[Tensor], mode: WatchingOne) -> Pass:
        """As a user's loop would, so that checkpointing and every custom Function work."""
        recording = torch.is_grad_enabled()
        with torch.enable_grad():
            tracked = [_tracked(x, recording) for x in self.params.leaves]
            sample = [x if recording else x.detach() for x in sample]
            y, aux, outputs = self.evaluate(tracked, batch, sample, mode)
            real = as_real(y)

        consumers, own = consumers_in(y), {id(x) for x in tracked}
        leaves = [x for node in consumers if (x := leaf_of(node)) is not None]
        reentrant = _is_reentrant(consumers, own & set(mode.unrecorded) - {id(x) for x in leaves})
        leaves += [x for x in mode.unrecorded.values() if x.is_leaf] if reentrant else []
        others = [x for x in leaves if id(x) not in own and mode.state.is_outside(x)]
        recording = recording and bool(others or not all(x.is_leaf for x in tracked))
        if recording:
            mode.needs_higher_orders()

        reruns = reentrant or mode.checkpoints
        plan = self._plan(
            batch, y, tracked, outputs, mode, not (mode.saw_hook or reruns), consumers
        )
        swapped: Any = mode.state.as_in_the_forward_pass() if reruns else nullcontext([])
        with swapped as swaps, torch.set_grad_enabled(recording):
            if recording and (reentrant or not all(_is_alias(*pair) for pair in swaps)):
                raise ValueError(
                    "the results would require grad, but they cannot be differentiated through "
                    "torch.utils.checkpoint, which would run the model again without params; call "
                    "this under torch.no_grad(), or use functx.checkpoint"
                )
            if reentrant:
                blocks = accumulated(y, real, tracked, others)
            else:
                blocks = backward(y, real, tracked, plan, recording, recording, False)
            values, *aux = [x.clone() for x in (y, *aux)]  # A copy holds no graph and no state.
        return Pass(blocks, values, aux, outputs)

    def _plan(
        self,
        batch: Batch,
        y: Tensor,
        tracked: Sequence[Tensor],
        outputs: Outputs,
        mode: Watching,
        may_factor: bool,
        consumers: Consumers | None = None,
    ) -> Plan:
        """The plan of the backward pass, unless that is too large or the loop is cheaper."""
        plan = make_plan(y, tracked, self.smallest(batch) if may_factor else NEVER, consumers)
        if is_logging():
            matrices = [at for at, x in enumerate(tracked) if x.ndim > 1]
            self._log(make_plan(y, tracked, 0, consumers).opaque if may_factor else matrices)
        opaque = outputs.rows * sum([tracked[at].numel() for at in plan.opaque])
        may_loop = self.job.reduces and self.is_plain and batch.size > 1
        try:
            if self.check is not None:
                self.check(outputs)
            if may_loop and opaque > max(_LARGE, plan.size // 2):
                raise Interruption(mode, loop_because="most of their Jacobians have no factors")
            what = f"with {outputs.rows} outputs for each sample, the table of gradients"
            fix = "pass a smaller chunk_size, or a mask that keeps fewer outputs"
            self.check_fits([batch.size, plan.size], outputs, batch, what, fix)
        except ValueError as error:
            raise Interruption(mode, error=error.with_traceback(None)) from None
        return plan

    def _log(self, unfactored: list[int]) -> None:
        for at in sorted(set(unfactored) - self.logged):
            log_slow_path(
                "%s does not factor %s: f hooks a gradient, checkpoints, or uses it otherwise than "
                "as the weight of a product, a convolution or an embedding",
                self.job.name,
                pytree.leaf_name("params", self.params.skeleton, at),
            )
        self.logged.update(unfactored)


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
