"""The neural tangent kernel: inner products between the Jacobians of samples."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from functx._core.checks import describe, named_after
from functx._core.devices import device_of
from functx._core.eager import uncompiled
from functx._core.pytree import Flat, Tree
from functx._masked import Mask
from functx._per_sample import distributed
from functx._per_sample.inputs import Batch, as_batch, as_params
from functx._per_sample.job import Job
from functx._per_sample.panels import kernel_in_panels
from functx._per_sample.routes import Call, eagerly, per_sample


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
        A function of `(params, *batch, against=None, **named)` that gives `[B, *out, B', *out]`.
        `against` holds the batch of the columns, by default that of the rows: a tuple for `batch`,
        a dict for `named`, or for both a tuple that ends in a dict.

    Raises:
        ValueError: If the batch's lengths differ, `params` do not fit the module, BatchNorm or
            dropout is in training mode, there are several outputs, or the result is larger than
            the machine's memory. With `group`, an error on one rank is raised on all.
        TypeError: If a parameter is not a real floating-point tensor, or `against` is no tuple or
            dict.
    """
    job = Job("ntk", f, mask, chunk_size=chunk_size, progress=progress)

    def kernel(call: Call, batch: Any, named: Any) -> Tensor:
        rows, columns = _batches(call.params, batch, named)
        return kernel_in_panels(call, rows, [columns], trace)

    if group is None:
        return per_sample(job.checked(), kernel)
    distributed.check_group(
        group
    )  # A rank that raised for the rest would leave the others waiting.

    def shared(params: Tree, batch: Any, named: Any) -> tuple[Tensor, list[str]]:
        with distributed.on_device(device_of(params)):
            with distributed.failing_together(group):
                sound, tree = job.checked(), as_params(params)
                rows, columns = _batches(tree, batch, named)
                Call(sound, params)
                options = {"trace": trace, "against": columns is not rows}
                message = distributed.Message.of(tree, columns, **options)
            parts = distributed.exchange(message, columns, group)
            with distributed.failing_together(group):
                return eagerly(sound, params, kernel_in_panels, rows, parts, trace)

    def shared_kernel(params: Tree, /, *batch: Any, **named: Any) -> Tensor:
        result, notes = uncompiled(shared)(params, batch, named)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return result

    return named_after(f, shared_kernel)


def _batches(params: Flat, batch: tuple[Any, ...], named: dict[str, Any]) -> tuple[Batch, Batch]:
    """The samples of the rows, and those of the columns."""
    against, named = named.get("against"), {k: x for k, x in named.items() if k != "against"}
    rows = as_batch(batch, named, params)
    if against is None:
        return rows, rows
    args: Any = against
    others: Mapping[str, Any] = {}
    if isinstance(against, Mapping) and not batch:
        args, others = (), against
    elif isinstance(against, tuple) and against[len(batch) :] and isinstance(against[-1], Mapping):
        args, others = against[:-1], against[-1]
    if not isinstance(args, tuple) or len(args) != len(batch):
        got = f"a tuple of {len(args)}" if isinstance(args, tuple) else describe(against)
        wanted = f"a tuple of {len(batch)}, one entry for each argument of the batch"
        raise (ValueError if isinstance(args, tuple) else TypeError)(
            f"against must be {wanted if batch else 'a dict, as the batch is given by name'}, "
            f"got {got}; for one tensor write against=(x,)"
        )
    shared = {k: x for k, x in named.items() if x is None or isinstance(x, bool | str)}
    if {*shared, *others} != set(named):
        raise ValueError(
            f"against has the keys {list(others)}, but the batch has {list(named)}; give it the "
            "same ones, in a dict that comes after any positional arguments"
        )
    return rows, as_batch(args, {k: others.get(k, x) for k, x in named.items()}, params, "against")
