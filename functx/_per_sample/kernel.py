"""The neural tangent kernel: inner products between the Jacobians of samples."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functx._core.checks import describe, named_after
from functx._core.eager import uncompiled
from functx._core.pytree import Flat, Tree
from functx._masked.masks import Mask
from functx._per_sample import distributed
from functx._per_sample.inputs import Batch, as_batch, as_params
from functx._per_sample.job import Job, widest
from functx._per_sample.panels import Assembly


def ntk(
    f: Callable[..., Any],
    /,
    mask: Mask = None,
    *,
    trace: bool = False,
    chunk_size: int | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
    progress: bool = False,
) -> Callable[..., Tensor]:
    """The kernel `J Jᴴ` of the per-sample Jacobians `J`, without building them.

    Plain spelling: `tensordot(J, J2.conj(), ([-1], [-1]))`, where `J` and `J2` are
    `per_sample_jacrev(f, mask, flat=True)` of `batch` and of `against`.

    Examples:
        >>> from functx import params_of
        >>> model = torch.nn.Linear(4, 3)
        >>> train, test = torch.randn(100, 4), torch.randn(20, 4)
        >>> ntk(model)(params_of(model), train).shape
        torch.Size([100, 3, 100, 3])
        >>> ntk(model, trace=True)(params_of(model), test, against=(train,)).shape
        torch.Size([20, 100])

    Args:
        f: `f(params, *sample)` with one output tensor, or a module that takes a batch along dim 0.
        mask: The outputs to keep, as in `masked_jacrev`, or a function `mask(*sample)` that
            returns them.
        trace: Sum over matching outputs, which gives `[B, B']`.
        chunk_size: How many samples to differentiate at once. By default all.
        group: A process group whose ranks have the same `f` and `params`. Each passes its own
            samples, and gets its own rows against the samples of all ranks, in rank order.
        progress: Show a bar that counts the chunks.

    Returns:
        A function of `(params, *batch, against=None)` that gives `[B, *out, B', *out]`. `against`
        is a tuple that holds the batch of the columns, by default `batch` itself.

    Raises:
        ValueError: If the batch's lengths differ, `params` do not fit the module, BatchNorm or
            dropout is in training mode, there are several outputs, or the result is larger than
            the machine's memory. With `group`, an error on one rank is raised on all.
        TypeError: If a parameter is not a real floating-point tensor, or `against` is no tuple.
    """
    job = Job("ntk", f, mask, chunk_size)
    if group is None:
        job = job.checked()
    else:  # A rank that raised now would leave the others waiting in the call.
        distributed.check_group(group)

    def tangent_kernel(params: Tree, /, *batch: Any, against: Any = None) -> Tensor:
        if group is not None:
            return uncompiled(shared)(params, batch, against)
        tree, rows, columns = _arguments(job, params, batch, against)
        return Assembly(job, tree, rows, [columns], trace).run(progress)

    def shared(params: Tree, batch: tuple[Any, ...], against: Any) -> Tensor:
        with distributed.failing_together(group):
            sound = job.checked()
            tree, rows, columns = _arguments(sound, params, batch, against)
            message = distributed.Message.of(
                tree, columns, trace=trace, against=against is not None
            )
        parts = distributed.exchange(message, columns, group)
        with distributed.failing_together(group):
            return Assembly(sound, tree, rows, parts, trace).run(progress)

    return named_after(f, tangent_kernel)


def _arguments(job: Job, params: Tree, batch: Any, against: Any) -> tuple[Flat, Batch, Batch]:
    tree = as_params(params, job.f)
    rows = as_batch(batch, widest(tree.leaves))
    if against is None:
        return tree, rows, rows
    if not isinstance(against, tuple) or len(against) != len(batch):
        kind = ValueError if isinstance(against, tuple) else TypeError
        got = f"a tuple of {len(against)}" if isinstance(against, tuple) else describe(against)
        raise kind(
            f"against must be a tuple of {len(batch)}, one entry for each argument of the batch, "
            f"got {got}; for one tensor write against=(x,)"
        )
    return tree, rows, as_batch(against, widest(tree.leaves), "against")
