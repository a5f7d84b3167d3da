"""One forward and one backward pass of one sample: under `vjp`, or under plain autograd."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from functx._core import pytree
from functx._core.agreement import require_all_present
from functx._core.dtypes import is_inexact
from functx._core.guards import RefusalError
from functx._core.log import is_logging, log_slow_path
from functx._core.zeros import is_spoiled, keep_zeros_structural
from functx._effects.hooks import watch_for_hooks
from functx._per_sample.arguments.batch import Batch
from functx._per_sample.arguments.outputs import Outputs
from functx._per_sample.arguments.problem import Problem
from functx._per_sample.factoring.backward import (
    NEVER,
    Plan,
    accumulated,
    as_real,
    backward,
    make_plan,
    packed,
)
from functx._per_sample.factoring.kernels import KernelWatcher
from functx._per_sample.factoring.layers import Consumers, consumers_in
from functx._torch.graph import leaf_of, nodes_so_far
from functx._torch.questions import can_read_values
from functx._torch.recording import record_all
from functx._torch.wrappers import is_recorded, storage_id
from functx._vmap import Interruption, count_of

_LARGE = 2**21  # entries of one sample's blocks that leave `vmap` nothing to gain


class Passes:
    """The passes of an eager call. Each may end in an `Interruption` of `watcher`."""

    def __init__(self, problem: Problem, watcher: KernelWatcher) -> None:
        self.problem, self.watcher = problem, watcher
        self._logged: set[int] = set()
        self._keeps_zeros = self._has_factored = False

    def of_sample(self, batch: Batch, sample: list[Tensor]) -> Any:
        """The `Task` that differentiates a sample of `batch`."""
        watcher, start = self.watcher, nodes_so_far()
        if self._keeps_zeros:
            watcher.needs_higher_orders()  # Fused kernels mix more than their mathematics does.
        is_plain = watcher.branches is None and watcher.is_plain
        tensors, form = (self._under_autograd if is_plain else self._under_vjp)(batch, sample)
        blocks = [x for x in tensors[1 : 1 + sum(form[0])] if is_inexact(x.dtype)]
        if self._keeps_zeros:
            self._keeps_zeros = False
            keep_zeros_structural(blocks, start)
        elif self.problem.request.mask is not None and blocks and can_read_values(*blocks):
            self._look_for_nan(blocks)
        return tensors, form

    def _look_for_nan(self, blocks: list[Tensor]) -> None:
        """Start again with structural zeros if a NaN may come from an output that is dropped."""
        if is_spoiled(blocks):
            require_all_present()
            if self._has_factored and self.watcher.branches is not None and self.watcher.is_plain:
                raise Interruption(self.watcher, loop_because="a Jacobian holds a NaN")
            log_slow_path("a Jacobian is taken again without factors, as it holds a NaN")
            self._keeps_zeros = True
            raise Interruption(self.watcher)

    def _under_vjp(self, batch: Batch, sample: Sequence[Tensor]) -> Any:
        problem, watcher, has_hooked, seen = self.problem, self.watcher, watch_for_hooks(), []

        def forward(tracked: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            y, aux, outputs = problem.evaluate(tracked, batch, sample, watcher)
            real = as_real(y)
            if watcher.wrote_to_a_view:  # Its backward pass writes into a cotangent: batch that.
                real = real * sample[0].new_ones((), dtype=real.dtype, device=real.device)
            seen.append((real, outputs))  # As it is here, `real` holds the graph.
            return [y], aux

        (values,), aux, tracked, (y,) = record_all(forward, problem.params.leaves)
        real, outputs = seen.pop()
        if is_recorded(values):
            watcher.needs_higher_orders()
        plan = self._plan(batch, y, tracked, outputs, may_factor=not has_hooked())
        recording = torch.is_grad_enabled()  # for outer transforms only
        vectorize = watcher.branches is not None
        blocks = backward(y, real, tracked, plan, recording, False, vectorize, self._keeps_zeros)
        return packed(blocks, values, aux, outputs)

    def _under_autograd(self, batch: Batch, sample: Sequence[Tensor]) -> Any:
        """As a user's loop would, so that checkpointing and every custom Function work."""
        watcher, has_hooked, recording = self.watcher, watch_for_hooks(), torch.is_grad_enabled()
        with torch.enable_grad():
            tracked = [_tracked(x, recording) for x in self.problem.params.leaves]
            sample = [x if recording else x.detach() for x in sample]
            y, aux, outputs = self.problem.evaluate(tracked, batch, sample, watcher)
            real = as_real(y)

        consumers, own = consumers_in(y), {id(x) for x in tracked}
        leaves = [x for node in consumers if (x := leaf_of(node)) is not None]
        hidden = own & set(watcher.unrecorded) - {id(x) for x in leaves}
        reentrant = _is_reentrant(consumers, hidden)
        leaves += [x for x in watcher.unrecorded.values() if x.is_leaf] if reentrant else []
        others = [x for x in leaves if id(x) not in own and not watcher.state.has_made(x)]
        recording = recording and bool(others or not all(x.is_leaf for x in tracked))
        if recording:
            watcher.needs_higher_orders()

        reruns = reentrant or watcher.checkpoints
        plan = self._plan(batch, y, tracked, outputs, not (has_hooked() or reruns), consumers)
        swapped: Any = watcher.state.journal.as_the_run_found() if reruns else nullcontext([])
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
                blocks = backward(
                    y, real, tracked, plan, recording, recording, False, self._keeps_zeros
                )
            values, *aux = [x.clone() for x in (y, *aux)]  # A copy holds no graph and no state.
        return packed(blocks, values, aux, outputs)

    def _plan(
        self,
        batch: Batch,
        y: Tensor,
        tracked: Sequence[Tensor],
        outputs: Outputs,
        may_factor: bool,
        consumers: Consumers | None = None,
    ) -> Plan:
        """The plan of the backward pass, unless that is too large or the loop is cheaper."""
        problem, watcher = self.problem, self.watcher
        count = 1 if watcher.branches is None else count_of(watcher.branches.rows)
        smallest = problem.smallest(count) if may_factor and not self._keeps_zeros else NEVER
        plan = make_plan(y, tracked, smallest, consumers)
        self._has_factored = bool(plan.factored)
        if is_logging():
            matrices = [at for at, x in enumerate(tracked) if x.ndim > 1]
            self._log(make_plan(y, tracked, 0, consumers).opaque if may_factor else matrices)
        opaque = outputs.rows * sum([tracked[at].numel() for at in plan.opaque])
        may_loop = problem.request.reduces and watcher.is_plain and count > 1
        try:
            if name := watcher.parameters.bypassed(problem.params):
                raise RefusalError(
                    f"f runs a module with its own parameter in place of {name}, so the "
                    "derivatives would miss that use; call torch.func.functional_call(model, "
                    "params, ...), or run a module that is meant as a constant under no_grad"
                )
            if problem.check is not None:
                problem.check(outputs)
            if may_loop and opaque > max(_LARGE, plan.size // 2):
                raise watcher.loop("most of their Jacobians have no factors")
            what = f"with {outputs.rows} outputs for each sample, the table of gradients"
            fix = "pass a smaller chunk_size, or a mask that keeps fewer outputs"
            problem.check_fits([count, plan.size], outputs, batch, what, fix)
        except ValueError as error:
            raise Interruption(watcher, error=error.with_traceback(None)) from None
        return plan

    def _log(self, unfactored: list[int]) -> None:
        for at in sorted(set(unfactored) - self._logged):
            log_slow_path(
                "%s does not factor %s: f hooks a gradient, checkpoints, or uses it otherwise than "
                "as the weight of a product, a convolution or an embedding",
                self.problem.request.name,
                pytree.leaf_name("params", self.problem.params.skeleton, at),
            )
        self._logged.update(unfactored)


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
