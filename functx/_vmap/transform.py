"""`vmap`: the pieces that a schedule gives, stacked in the order of the samples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functx._core.checks import check_callable, named_after
from functx._core.chunking import check_chunk_size, chunked
from functx._core.eager import uncompiled, warned
from functx._effects.reach import reachable
from functx._portable import transformable
from functx._torch.graph import nodes_so_far
from functx._torch.questions import can_read_values, is_eager
from functx._torch.running import in_forward_ad
from functx._torch.trees import torch_pytree
from functx._vmap.arguments import Arguments, as_leaves, stacked
from functx._vmap.carried import Carried
from functx._vmap.inputs import InputWatcher, write_back
from functx._vmap.pieces import Piece, count_of, order_of
from functx._vmap.randomness import Randomness, check_randomness
from functx._vmap.schedule import Schedule
from functx._vmap.setbacks import Setbacks


def vmap(
    f: Callable[..., Any],
    /,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
    progress: bool = False,
) -> Callable[..., Any]:
    """Map any function over a batch: `torch.func.vmap` that also takes `if`, `while` and `x[i]`.

    Plain spelling: `torch.stack([transformable(f)(x) for x in xs])`. Samples run together as far as
    they agree on what `f` reads into Python, and one at a time where `f` needs that.

    Examples:
        >>> def root(a):
        ...     x = a
        ...     while abs(x * x - a) > 1e-6 * a:
        ...         x = (x + a / x) / 2
        ...     return x
        >>> vmap(torch.func.grad_and_value(root))(torch.tensor([4.0, 25.0, 100.0]))
        (tensor([0.2500, 0.1000, 0.0500]), tensor([ 2.,  5., 10.]))

    Args:
        f: A function or a module. It returns a tree of tensors and numbers.
        in_dims: The dim that holds the samples, or None for what they share: one for all positional
            arguments, or a tuple with an entry or a tree for each. Named arguments are shared.
        out_dims: Where the samples go in each result.
        randomness: What a random operation does: raise, draw `"different"` numbers for each sample,
            or draw the `"same"` for all.
        chunk_size: How many samples to run at once. By default all.
        progress: Show a bar that counts the chunks.

    Raises:
        ValueError: If `in_dims` does not fit the arguments, their sizes differ, the results of two
            samples cannot be stacked, or `f` writes a sample's values to a tensor that all share.
        TypeError: If something other than a tensor or an array is to be mapped over.
        IndexError: If a dim is out of range.
    """
    check_callable(f, "vmap")
    check_randomness(randomness)
    options = _Options(in_dims, out_dims, randomness, check_chunk_size(chunk_size), progress)
    setbacks = Setbacks()

    def mapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not progress:
            # After a graph break inside a loop the compiler leaves this whole frame, which then
            # runs as below.
            for at_once in [_at_once(f, options)]:
                result = at_once(*args, **kwargs)
            return result
        return warned(*uncompiled(_mapped)(f, options, setbacks, args, kwargs))

    return named_after(f, mapped)


class _Options(NamedTuple):
    in_dims: Any
    out_dims: Any
    randomness: str
    chunk_size: int | None
    progress: bool


def _at_once(f: Callable[..., Any], options: _Options) -> Callable[..., Any]:
    """torch's `vmap`, for where there are no values to branch on."""

    def as_tensor(x: Any) -> Any:
        return torch.tensor(x) if isinstance(x, int | float | complex) else x

    def of_tensors(*args: Any, **kwargs: Any) -> Any:
        return torch_pytree.tree_map(as_tensor, transformable(f)(*args, **kwargs))

    in_dims, out_dims, randomness, chunk_size, _ = options
    return torch.func.vmap(of_tensors, in_dims, out_dims, randomness, chunk_size=chunk_size)


def _mapped(
    f: Callable[..., Any],
    options: _Options,
    setbacks: Setbacks,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, list[str]]:
    """The result of a call, and what to warn of."""
    arguments = Arguments(args, options.in_dims)
    batch, size, out_dims = arguments.batch, arguments.size, options.out_dims
    device = batch[0].device
    if size == 0 or torch.jit.is_tracing():
        return _at_once(f, options._replace(chunk_size=None))(*args, **kwargs), []
    has_values = can_read_values(*batch)
    reached = reachable(f, args, kwargs)
    randomness = Randomness(options.randomness, device if has_values else None, reached)
    watcher = InputWatcher(randomness, arguments, kwargs)
    carried = Carried(reached, [*args, *kwargs.values()])
    schedule, first_node = Schedule("vmap", watcher, carried, setbacks), nodes_so_far()

    def task(sample: list[Tensor]) -> tuple[list[Tensor], Any]:
        forms = []

        def tensors_of(inputs: list[Tensor]) -> list[Tensor]:
            own = arguments.holding(inputs)
            with watcher:
                result = f(*own, **kwargs)
            leaves, structure = as_leaves(result)
            forms.append(([Tensor if isinstance(x, Tensor) else x for x in leaves], structure))
            return [x for x in leaves if isinstance(x, Tensor)]

        tensors, written = watcher.call(tensors_of, sample)
        return tensors + written, (*forms[0], watcher.written)

    def needs_no_watching() -> bool:
        """Whether `f` has so far neither differentiated, nor changed or drawn anything."""
        if nodes_so_far() != first_node or not is_eager() or in_forward_ad():
            return False
        drew = randomness.has_drawn() or (
            randomness.option == "same" and randomness.foreign.drawn()
        )
        return not (drew or watcher.state.has_changed or any(piece.form[2] for piece in pieces))

    pieces: list[Piece] = []
    # A trace cannot repeat a draw.
    chunk_size = options.chunk_size if has_values or options.randomness != "same" else None
    with schedule.running(), chunked(size, chunk_size, options.progress, "vmap") as chunks:
        may_leave = not options.progress
        for piece in (x for chunk in chunks for x in schedule.pieces(task, batch, chunk)):
            pieces.append(piece)
            if may_leave and schedule.loops_because and watcher.branches is None:
                # Watching doubles the time of small operators, and the loop itself needs none.
                may_leave = False
                if (
                    2 * sum(count_of(x.rows) for x in pieces) <= size
                    and needs_no_watching()
                    and not carried.name()
                ):
                    randomness.start_run()
                    parts = _loop(f, arguments, kwargs)
                    if needs_no_watching():
                        return stacked(parts, [1] * size, None, out_dims, device), schedule.notes
                    carried.found.undo()
        order, counts = order_of([x.rows for x in pieces]), [count_of(x.rows) for x in pieces]
        result = stacked([*map(_leaves_of, pieces)], counts, order, out_dims, device)
    for rows, tensors, (_, _, written) in pieces:
        for at, values in zip(written, tensors[len(tensors) - len(written) :], strict=True):
            write_back(batch[at], rows, values)
    return result, schedule.notes


def _loop(f: Callable[..., Any], arguments: Arguments, kwargs: dict[str, Any]) -> list[Any]:
    parts = []
    for sample in zip(*(x.unbind() for x in arguments.batch), strict=True):
        leaves, structure = as_leaves(f(*arguments.holding(sample), **kwargs))
        parts.append(([x[None] if isinstance(x, Tensor) else x for x in leaves], structure))
    return parts


def _leaves_of(piece: Piece) -> tuple[list[Any], Any]:
    (leaves, structure, _), tensors = piece.form, iter(piece.tensors)
    return [next(tensors) if x is Tensor else x for x in leaves], structure
