"""Reading the graph under `torch.compile`. Importing this loads the compiler.

The compiler's front end cannot follow `grad_fn`. But it runs a function that is allowed in its
graph on fake tensors, and later traces it, and both times those have a real autograd graph.
"""

import torch
from torch import Tensor

from functx._per_sample.backward import as_real, backward, make_plan


@torch.compiler.allow_in_graph
def factors_or_entries(y: Tensor, params: list[Tensor], smallest: int) -> list[list[Tensor]]:
    """`backward`, as `make_plan` plans it. Call it inside the `vjp` that tracks `params`."""
    plan = make_plan(y, params, smallest)
    return backward(y, as_real(y), params, plan.factored, create_graph=True, keep_graph=True)
