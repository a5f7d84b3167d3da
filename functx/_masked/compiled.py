"""The backward passes as one step of a compiled graph.

The compiler's front end cannot follow the `try` in `stacked_rows`, but its back end simply runs
it. Saying so loads the compiler, so this module is imported only while compiling.
"""

import warnings
from functools import partial

import torch
from torch import Tensor

from functx._masked.products import Chunking, stacked_rows
from functx._torch.products import pull_back


@torch.compiler.allow_in_graph
def rows_in_graph(
    outputs: list[Tensor],
    tracked_outputs: list[Tensor],
    tracked_inputs: list[Tensor],
    columns: list[Tensor | None],
    chunk_size: int | None,
) -> list[Tensor]:
    """`stacked_rows`, from the two ends of the graph that `vjp` recorded."""
    pull = partial(pull_back, tracked_outputs, tracked_inputs)
    with warnings.catch_warnings():
        # The compiler traces in anomaly mode, which also reports the error that is caught.
        warnings.filterwarnings("ignore", "Error detected in")
        return stacked_rows(pull, outputs, columns, Chunking(chunk_size, False, ""))
