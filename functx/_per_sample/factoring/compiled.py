"""The route that `torch.compile` traces: each chunk together. Importing this loads the compiler.

The compiler's front end cannot follow `grad_fn`. But it runs a function that is allowed in its
graph on fake tensors, and later traces it, and both times those have a real autograd graph.

An error that is raised here ends the trace. The call then runs eagerly, unless `fullgraph=True`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp

from functx._core import pytree
from functx._effects.hooks import watch_for_hooks
from functx._effects.rehearsal import rehearse
from functx._masked import refusing_nan
from functx._per_sample.arguments.batch import Batch
from functx._per_sample.arguments.problem import Problem
from functx._per_sample.factoring.backward import NEVER, as_real, backward, make_plan, packed
from functx._portable import PortableKernels
from functx._torch.constants import only_inlined
from functx._torch.modules import buffer_table
from functx._torch.tracing import reads_earlier_tensors, steps_traced
from functx._vmap import Piece, together

_CHANGES_STATE = (
    "f changes its state, as spectral norm does in training mode, and a compiled call cannot give "
    "each sample the same one; call .eval() on the model, or leave out fullgraph=True"
)


class CompiledPasses:
    """The passes of a call that can neither read values nor restore state."""

    def __init__(self, problem: Problem, rehearsal: Callable[..., None]) -> None:
        self.problem, self.rehearsal, self.has_written = problem, rehearsal, False
        self._last = 0, 0  # the steps of the graph that the last chunk took

    def pieces(self, batch: Batch, chunk: slice) -> list[Piece]:
        """The whole chunk as one piece."""
        if self.has_written:
            raise ValueError(_CHANGES_STATE)
        if self._last == (0, 0):
            call, fields = self.rehearsal, tuple(self.problem.request._replace(setbacks=None))
            params = pytree.unflatten(self.problem.params.skeleton, self.problem.params.leaves)
            rehearse(lambda: call(fields, params, batch), free=None)
        before, count = self._buffers(), chunk.stop - chunk.start
        start = steps_traced()

        def task(sample: list[Tensor]) -> Any:
            return self._of_sample(batch, sample, count)

        piece = together(task, batch.tensors, chunk, self.problem.request.randomness)
        assigns = any(x is not y for x, y in zip(before, self._buffers(), strict=False))
        if assigns or reads_earlier_tensors(*self._last, start):
            raise ValueError(_CHANGES_STATE)
        self._last = start, steps_traced()
        if self.problem.request.mask is not None:
            values, *rest = piece.tensors
            size = sum(piece.form[0])
            piece.tensors[1 : 1 + size] = refusing_nan(rest[:size], [values], [None])
        return [piece]

    def _of_sample(self, batch: Batch, sample: list[Tensor], count: int) -> Any:
        problem, seen, mode = self.problem, [], _Watching()

        def forward(*tracked: Tensor) -> tuple[Tensor, Any]:
            has_hooked = watch_for_hooks()
            y, aux, outputs = problem.evaluate(tracked, batch, sample, mode)
            seen.append(outputs)
            smallest = NEVER if has_hooked() else problem.smallest(count)
            return y, (_blocks(y, list(tracked), smallest), aux)

        values, _, (blocks, aux) = vjp(forward, *problem.params.leaves, has_aux=True)  # type: ignore[misc]
        self.has_written = mode.saw_out
        return packed(blocks, values, aux, seen[0])

    def _buffers(self) -> list[Tensor | None]:
        return [x for _, layer in self.problem.layers for x in buffer_table(layer).values()]


@torch.compiler.allow_in_graph
def _blocks(y: Tensor, params: list[Tensor], smallest: int) -> list[list[Tensor]]:
    plan = make_plan(y, params, smallest)
    return backward(y, as_real(y), params, plan, create_graph=True, keep_graph=True)


class _Watching(PortableKernels):
    """Notes `out=`: torch itself refuses any other write to an outside tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.saw_out = False

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if kwargs and kwargs.get("out") is not None:
            self.saw_out = True
        return super().__torch_function__(func, types, args, kwargs)
