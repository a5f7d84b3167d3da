"""The neural tangent kernel `J Jᴴ`, with the Jacobians of only two runs of samples in memory.

A *panel* is the Jacobian of some consecutive samples, and a tile is `panel.gram(other_panel)`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from functx._core.checks import describe, named_after
from functx._core.devices import device_of
from functx._core.eager import uncompiled, warned
from functx._core.pytree import Tree
from functx._masked import Mask
from functx._per_sample.arguments.batch import Batch, as_batch, is_option
from functx._per_sample.arguments.outputs import Outputs
from functx._per_sample.arguments.problem import Problem
from functx._per_sample.arguments.request import Request
from functx._per_sample.jacobian.blocks import cat
from functx._per_sample.jacobian.gram import mirrored
from functx._per_sample.jacobian.sample_jacobian import SampleJacobian, concatenated
from functx._per_sample.ntk import distributed
from functx._per_sample.sweep import Linearized, Sweep, eagerly, per_sample
from functx._vmap import order_of

# Each panel of rows differentiates the columns again, so small chunks are gathered up to this.
_PANEL_BYTES = 2**27


def _kernel(
    sweep: Sweep, rows: Batch, columns: list[Batch], trace: bool, marks: list[Tensor] | None = None
) -> Tensor:
    """The kernel of `rows` against the batches in `columns`, of which `rows` may be one.

    `marks` gains the `distributed.mark_of` the columns' Jacobians.
    """
    columns = [part for part in columns if part.size] or columns[:1]
    _expect_kernel(sweep.problem, rows, sum([part.size for part in columns]), trace)
    strips: list[Tensor] = []

    def add_strip(panel: SampleJacobian, start: int) -> None:
        stop, offset = start + panel.shape[0], 0
        tiles: list[Tensor] = []

        def add_tile(other: SampleJacobian, _: int) -> None:
            tiles.append(panel.gram(other, trace=trace))
            if marks is not None and start == 0:
                marks.append(distributed.mark_of(other))

        for part in columns:
            if part is not rows:
                _for_each_panel(sweep, part, add_tile)
            else:  # Left of the diagonal, the tiles mirror ones that are done.
                tiles += mirrored(strips, slice(offset + start, offset + stop))
                add_tile(panel, start)
                if stop < rows.size:
                    _for_each_panel(sweep, rows.part(slice(stop, None)), add_tile)
            offset += part.size
        strips.append(_side_by_side(tiles, 1 if trace else len(panel.shape) - 1))

    _for_each_panel(sweep, rows, add_strip, progress=True)
    return cat(strips)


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
    request = Request("ntk", f, mask, chunk_size=chunk_size, progress=progress, repeats=True)

    def kernel(sweep: Sweep, batch: Any, named: Any) -> Tensor:
        rows, columns = _batches(sweep.problem, batch, named)
        return _kernel(sweep, rows, [columns], trace)

    if group is None:
        return per_sample(request.checked(), kernel)
    distributed.check_group(group)  # A rank that raised for the rest would leave others waiting.

    def shared(params: Tree, batch: Any, named: Any) -> tuple[Tensor, list[str]]:
        with distributed.on_device(device_of(params)):
            with distributed.failing_together(group):
                problem = Problem(request.checked(), params)
                rows, columns = _batches(problem, batch, named)
                options = {"trace": trace, "against": columns is not rows}
                message = distributed.Message.of(problem.params, columns, **options)
            parts = distributed.exchange(message, columns, group)
            marks: list[Tensor] = []
            with distributed.failing_together(group):
                found = eagerly(problem.request, params, _kernel, rows, parts, trace, marks)
            distributed.check_same_marks(marks, group)
            return found

    def shared_kernel(params: Tree, /, *batch: Any, **named: Any) -> Tensor:
        return warned(*uncompiled(shared)(params, batch, named))

    return named_after(f, shared_kernel)


def _for_each_panel(
    sweep: Sweep, batch: Batch, visit: Callable[[SampleJacobian, int], None], progress: bool = False
) -> None:
    """Call `visit` with each panel of `batch`, and the position of its first sample."""
    waiting: list[Linearized] = []
    start = stop = held = 0

    def gather(piece: Linearized) -> None:
        nonlocal start, stop, held
        waiting.append(piece)
        stop, held = stop + piece.jacobian.shape[0], held + piece.jacobian._nbytes
        ends_a_chunk = sweep.problem.chunk_size is not None and stop % sweep.problem.chunk_size == 0
        if stop == batch.size or (ends_a_chunk and held >= _PANEL_BYTES):
            order = order_of([x.rows for x in waiting])
            panel = concatenated([x.jacobian for x in waiting], order)
            waiting.clear()
            visit(panel, start)
            start, held = stop, 0

    sweep.map(gather, batch, progress)


def _side_by_side(tiles: list[Tensor], dim: int) -> Tensor:
    """`tiles` joined along `dim`, which is that of the columns' samples."""
    shapes = [tuple(tile.shape[dim + 1 :]) for tile in tiles]
    for shape in shapes:
        if shape != shapes[0]:
            raise ValueError(
                f"f has outputs of shape {shapes[0]} for some samples and {shape} for others; pad "
                "the samples, or pass a mask that selects equally many for each"
            )
    return cat(tiles, dim)


def _expect_kernel(problem: Problem, rows: Batch, width: int, trace: bool) -> None:
    """Tell `problem` how many Jacobians will be held, and how large the result will be."""
    counts = []  # of outputs, of which the first is that of the rows

    def check(outputs: Outputs) -> None:
        counts.append(outputs.rows)
        shape = [rows.size, width] if trace else [rows.size, counts[0], width, counts[-1]]
        fix = "pass trace=True, a mask, fewer samples in against, or a group to share the rows"
        problem.check_fits(shape, outputs, rows, "the kernel", fix)

    problem.held, problem.check = max(rows.size, width, 1), check


def _batches(
    problem: Problem, batch: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Batch, Batch]:
    """The samples of the rows, and those of the columns."""
    against, named = named.get("against"), {k: x for k, x in named.items() if k != "against"}
    rows = as_batch(batch, named, problem.params)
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
            f"got {got}; for one tensor write against=(x,), and for a DataLoader's list "
            "against=tuple(batch)"
        )
    shared = {k: x for k, x in named.items() if is_option(x)}
    if {*shared, *others} != set(named):
        raise ValueError(
            f"against has the keys {list(others)}, but the batch has {list(named)}; give it the "
            "same ones, in a dict that comes after any positional arguments"
        )
    named = {k: others.get(k, x) for k, x in named.items()}
    return rows, as_batch(args, named, problem.params, "against")
