"""Running a kernel on the plain tensors under a `vmap` and a `vjp`, as an ordinary batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.function import _SingleLevelFunction
from torch.autograd.graph import get_gradient_edge

from functx._torch.products import over_first_dim
from functx._torch.substituting import without_transforms
from functx._torch.wrappers import batch_levels, whole_batch


def transform_count() -> int:
    """`len(running_transforms())`, for where that would take longer than the call it guards."""
    return _functorch.get_dynamic_layer_stack_depth()


def on_whole_batch(kernel: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`kernel` of all the examples of `tensors` at once, with those along a new first dim.

    The only transforms must be a `vmap` that batches `tensors[0]`, and a `vjp` inside it. The
    result has first derivatives only. A public Function would make a class for each call.
    """
    with enable_single_level_autograd_function():
        return _OnWholeBatch.apply(kernel, *tensors)  # type: ignore[attr-defined]


class _OnWholeBatch(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        with without_transforms(), torch.enable_grad():
            ctx.size = len(whole_batch(tensors[0]))
            pairs = zip(tensors, ctx.needs_input_grad[1:], strict=True)
            inputs = [_examples(x, ctx.size).requires_grad_(needed) for x, needed in pairs]
            output = kernel(*inputs)
            # Edges, unlike saved tensors, leave the result free to be changed or released.
            ctx.edges = [get_gradient_edge(x) for x in (output, *inputs) if x.requires_grad]
            values = output.detach()
        return _functorch._wrap_for_grad(_functorch._add_batch_dim(values, 0, 1), 2)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        output, *inputs = ctx.edges
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.edges
        several = 2 in batch_levels(cotangent)  # A second `vmap` has taken the place of the `vjp`.

        def vjp(seeds: list[Tensor]) -> Any:
            return torch.autograd.grad([output], inputs, seeds, retain_graph=True)

        with without_transforms():
            seed = _examples(cotangent, ctx.size)
            plain = over_first_dim(vjp, [seed.movedim(1, 0)]) if several else vjp([seed])
        found = [_functorch._add_batch_dim(x, int(several), 1) for x in plain]
        gradients = iter([_functorch._add_batch_dim(x, 0, 2) for x in found] if several else found)
        return tuple([next(gradients) if needed else None for needed in ctx.needs_input_grad])


def _examples(x: Tensor, size: int) -> Tensor:
    plain = whole_batch(x)
    return plain if 1 in batch_levels(x) else plain.expand(size, *plain.shape)
