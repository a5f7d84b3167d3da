"""The norms of per-sample Jacobians."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functx._core.checks import named_after
from functx._core.chunking import chunked
from functx._core.modes import full_precision
from functx._core.pytree import Tree
from functx._masked.masks import Mask
from functx._per_sample.inputs import as_batch, as_params
from functx._per_sample.job import Job, widest
from functx._per_sample.passes import Passes
from functx._per_sample.squares import squared_norms


def per_sample_norms(
    f: Callable[..., Any],
    /,
    mask: Mask = None,
    *,
    chunk_size: int | None = None,
    randomness: str = "error",
    progress: bool = False,
) -> Callable[..., Tensor]:
    """The norm of each sample's gradient, for each output, without building the gradients.

    Plain spelling: `per_sample_jacrev(f, mask, flat=True)(params, *batch).norm(dim=-1)`.

    Examples:
        >>> def f(params, x):
        ...     return (params["w"] @ x).sum()
        >>> per_sample_norms(f)({"w": torch.ones(4, 2)}, torch.tensor([[3.0, 4.0], [0.0, 1.0]]))
        tensor([10.,  2.])

    Args:
        f: `f(params, *sample)` with one output tensor, or a module that takes a batch along dim 0.
        mask: The outputs to keep, as in `masked_jacrev`, or a function `mask(*sample)` that
            returns them.
        chunk_size: How many samples to differentiate at once. By default all.
        randomness: What random operations in `f` do, as in `vmap`.
        progress: Show a bar that counts the chunks.

    Returns:
        A function of `(params, *batch)` that gives `[B, *out]`.

    Raises:
        ValueError: If the batch's lengths differ, `params` do not fit the module, BatchNorm or
            dropout is in training mode, or there are several outputs.
        TypeError: If a parameter is not a real floating-point tensor.
    """
    job = Job("per_sample_norms", f, mask, chunk_size, randomness).checked()

    def norms(params: Tree, /, *batch: Any) -> Tensor:
        tree = as_params(params, f)
        samples = as_batch(batch, widest(tree.leaves))
        device, passes = tree.leaves[0].device, Passes(job, tree, samples)

        def run(rows: slice) -> Tensor:
            blocks, outputs, _ = passes(rows)
            with full_precision(device):
                squares = squared_norms(blocks)
            shape = rows.stop - rows.start, *outputs.shapes[0]
            dtype = widest(tree.leaves)
            if squares is None:
                return torch.zeros(shape, dtype=dtype, device=device)
            zero = squares == 0  # There a norm has the derivative 0, and a square root has inf.
            return (
                torch.where(zero, 0, torch.where(zero, 1, squares).sqrt()).reshape(shape).to(dtype)
            )

        with chunked(samples.size, job.chunk_size, progress, job.name) as pieces:
            return torch.cat([run(rows) for rows in pieces])

    return named_after(f, norms)
