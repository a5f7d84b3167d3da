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

from functx._core.pytree import Tree
from functx._per_sample.backward import NEVER, as_real, backward, make_plan
from functx._per_sample.call import Call, Pass, Rows
from functx._per_sample.inputs import Batch
from functx._per_sample.job import Job
from functx._portable import PortableKernels
from functx._torch.constants import only_inlined
from functx._torch.modules import buffer_table

_CHANGES_STATE = (
    "f changes its state, as spectral norm does in training mode, and a compiled call cannot give "
    "each sample the same one; call .eval() on the model, or leave out fullgraph=True"
)


class CompiledCall(Call):
    """A call that can neither read values nor restore state."""

    def __init__(self, job: Job, params: Tree) -> None:
        super().__init__(job, params)
        self.has_written = False

    def run(self, batch: Batch, chunk: slice, deliver: Callable[[Rows, Pass], None]) -> None:
        if self.has_written:
            raise ValueError(_CHANGES_STATE)
        part, before = batch.part(chunk), self._buffers()
        done = self.vmapped(lambda sample: self._of_sample(part, sample), part)
        if any(x is not y for x, y in zip(before, self._buffers(), strict=False)):
            raise ValueError(_CHANGES_STATE)
        deliver(chunk, done)

    def _of_sample(self, batch: Batch, sample: list[Tensor]) -> Pass:
        seen, mode = [], _Watching()

        def forward(*tracked: Tensor) -> tuple[Tensor, Any]:
            y, aux, outputs = self.evaluate(tracked, batch, sample, mode)
            seen.append(outputs)
            smallest = NEVER if mode.saw_hook else self.smallest(batch)
            return y, (_blocks(y, list(tracked), smallest), aux)

        values, _, (blocks, aux) = vjp(forward, *self.params.leaves, has_aux=True)  # type: ignore[misc]
        self.has_written = mode.saw_out
        return Pass(blocks, values, aux, seen[0])

    def _buffers(self) -> list[Tensor | None]:
        return [x for _, layer in self.layers for x in buffer_table(layer).values()]


@torch.compiler.allow_in_graph
def _blocks(y: Tensor, params: list[Tensor], smallest: int) -> list[list[Tensor]]:
    plan = make_plan(y, params, smallest)
    return backward(y, as_real(y), params, plan, create_graph=True, keep_graph=True)


class _Watching(PortableKernels):
    """Notes hooks, and `out=`: torch itself refuses any other write to an outside tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.saw_hook = self.saw_out = False

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.register_hook:
            self.saw_hook = True
        if kwargs and kwargs.get("out") is not None:
            self.saw_out = True
        return super().__torch_function__(func, types, args, kwargs)
