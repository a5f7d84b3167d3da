"""The backward passes as one step of a compiled graph.

The compiler's front end cannot read the autograd graph, but its back end simply runs code that
does. Saying so loads the compiler, so this module is imported only while compiling.
"""

import torch
from torch import Tensor

from functx._core.products import Chunking
from functx._masked.rows import stacked_rows


@torch.compiler.allow_in_graph
def rows_in_graph(
    outputs: list[Tensor],
    rows: list[Tensor | None],
    inputs: list[Tensor],
    columns: list[Tensor | None],
    hooked: bool,
    chunk_size: int | None,
) -> list[Tensor]:
    """`stacked_rows`, for the compiler."""
    if torch.func.debug_unwrap(inputs[0]) is inputs[0]:
        raise RuntimeError(  # The two ends would be unrelated tensors, and the rows zero.
            "torch.compile has broken its graph between the forward and backward passes of "
            "masked_jacrev; wrap that call in torch.compiler.disable"
        )
    return stacked_rows(outputs, rows, inputs, columns, hooked, Chunking(chunk_size))
