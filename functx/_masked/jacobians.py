"""Chosen rows and columns of a Jacobian, in reverse and forward mode."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from functx._core.arguments import Argnums
from functx._core.checks import check_callable, named_after
from functx._core.chunking import check_chunk_size
from functx._core.eager import uncompiled
from functx._core.modes import outside_inference_mode
from functx._core.products import Chunking, check_jacobian_fits, stacked_products, unit_vectors
from functx._core.pytree import Tree
from functx._core.zeros import with_structural_zeros
from functx._effects.hooks import watch_for_hooks
from functx._masked.dropped import kept_and_totals, mended, refusing_nan
from functx._masked.masks import Mask
from functx._masked.restricted import Request, Restricted
from functx._masked.rows import stacked_rows
from functx._portable import transformable
from functx._torch.graph import nodes_so_far
from functx._torch.products import jvp_of_first
from functx._torch.questions import can_read_graph, can_read_values
from functx._torch.recording import record_all


def masked_jacrev(
    f: Callable[..., Any],
    /,
    mask: Mask = None,
    *,
    argnums: Argnums = 0,
    input_mask: Mask = None,
    has_aux: bool = False,
    chunk_size: int | None = None,
    progress: bool = False,
) -> Callable[..., Any]:
    """Chosen rows of the Jacobian of `f`, at the cost of those rows alone.

    The plain spelling is `jacrev(lambda *args: f(*args)[..., mask], argnums)`, with the result
    indexed by `[..., input_mask]`. The same call works alone and under any number of `vmap`s. A NaN
    or an infinite slope in an output or input that is dropped stays out of the result.

    Examples:
        >>> x = torch.tensor([1.0, 2.0, 3.0])
        >>> masked_jacrev(torch.square, [True, False, True])(x)
        tensor([[2., 0., 0.],
                [0., 0., 6.]])
        >>> own_row = lambda x, row: masked_jacrev(torch.square, row)(x)
        >>> torch.func.vmap(own_row)(torch.stack([x, 10 * x]), torch.tensor([0, -1]))
        tensor([[ 2.,  0.,  0.],
                [ 0.,  0., 60.]])

    Args:
        f: A function that returns a tensor or a tree of them.
        mask: The outputs to keep, along the last dim of each leaf: booleans, indices, a slice or
            a range. A tuple means `[..., *mask]`, and None keeps all. A dict applies by key and
            drops the outputs that it leaves out. `vmap` may batch indices, and booleans that
            select equally many entries in every example.
        argnums: The positional argument to differentiate, or a tuple or list of them.
        input_mask: The entries of that argument to keep, in any form of `mask`. With several
            `argnums` it is a tuple, in which `...` keeps a whole argument.
        has_aux: Whether `f` returns `(output, aux)`. The result is then `(jacobian, aux)`.
        chunk_size: How many rows to compute at once. By default, all. As in `jacrev`, 1 loops
            without `vmap`.
        progress: Whether to show a bar that counts the chunks.

    Returns:
        A function of `f`'s arguments. Its result is the tree of outputs, holding at each leaf the
        tree of inputs, holding blocks of shape `[*selected outputs, *selected inputs]`.

    Raises:
        TypeError: A mask is a bare int, uint8 or floating, or a leaf is not real floating point.
        IndexError: A mask or `argnums` is out of range, or booleans have the wrong shape.
        ValueError: An integer mask could be meant as booleans, batched booleans select unequal
            numbers, a dict has an unknown key, or the result is larger than memory.
    """
    chunking = Chunking(check_chunk_size(chunk_size), progress, "masked_jacrev")
    return _transform(_by_rows, f, mask, argnums, input_mask, has_aux, chunking)


def masked_jacfwd(
    f: Callable[..., Any],
    /,
    mask: Mask = None,
    *,
    argnums: Argnums = 0,
    input_mask: Mask = None,
    has_aux: bool = False,
    chunk_size: int | None = None,
    progress: bool = False,
) -> Callable[..., Any]:
    """Chosen columns of the Jacobian of `f`, at the cost of those columns alone.

    The plain spelling is `jacfwd(lambda *args: f(*args)[..., mask], argnums)`, with the result
    indexed by `[..., input_mask]`.

    Examples:
        >>> f = lambda x: torch.stack([x.square().sum(), x.sqrt().sum()])
        >>> masked_jacfwd(f, [0], input_mask=[1, 2])(torch.tensor([5.0, 2.0, -1.0]))
        tensor([[ 4., -2.]])

    The arguments, result and errors are those of `masked_jacrev`, except that `chunk_size` counts
    columns and `f` runs once for each chunk, or twice if a NaN shows.
    """
    chunking = Chunking(check_chunk_size(chunk_size), progress, "masked_jacfwd")
    return _transform(_by_columns, f, mask, argnums, input_mask, has_aux, chunking)


def _by_rows(f: Restricted, args: tuple[Any, ...], chunking: Chunking) -> Tree:
    seen: list[Any] = []

    def forward(leaves: list[Tensor], *args: Any) -> tuple[list[Tensor], list[Tensor]]:
        # Asked in here, since a graph break in `f` makes all of this function run eagerly.
        start = nodes_so_far() if can_read_graph() else None
        hooked, result = watch_for_hooks(), f(leaves, *args)
        seen.extend([start, hooked()])
        return result

    call = record_all(forward, [choice.leaf for choice in f.inputs], *args)
    shapes = [choice.shape for choice in f.outputs]
    selected = [y.new_empty(shape) for y, shape in zip(call.outputs, shapes, strict=True)]
    check_jacobian_fits(sum([math.prod(choice.shape) for choice in f.inputs]), selected)
    rows, columns = [[choice.positions for choice in side] for side in (f.outputs, f.inputs)]
    start, hooked = seen
    job = call.ends, rows, call.starts, columns, hooked
    if start is None:
        from functx._masked.compiled import rows_in_graph

        found = rows_in_graph(*job, chunking.size)
    else:
        found = uncompiled(stacked_rows)(*job, chunking)
    if start is not None and can_read_values():
        again = partial(stacked_rows, *job, chunking, structural=True)
        found = uncompiled(mended)(found, again, start)
    elif f.drops_entries:
        found = refusing_nan(found, call.outputs, rows)
    by_input = [_split(stacked, shapes) for stacked in found[: len(columns)]]
    return f.result(list(zip(*by_input, strict=True)), call.aux)


def _by_columns(f: Restricted, args: tuple[Any, ...], chunking: Chunking) -> Tree:
    primals, shapes = [choice.leaf for choice in f.inputs], [choice.shape for choice in f.inputs]
    last = {}

    def column(tangents: list[Tensor]) -> list[Tensor]:
        # A copy, since a dual tensor cannot be an expanded one, and `f` may write to it.
        copies = [x.clone() for x in primals]
        last["outputs"], pushed, last["aux"] = jvp_of_first(f, (copies, *args), tangents)
        return kept_and_totals(pushed, [choice.positions for choice in f.outputs])

    seeds, count = unit_vectors(primals, [choice.positions for choice in f.inputs], shared=False)
    found = stacked_products(column, seeds, count, chunking)
    if can_read_values():
        structural = with_structural_zeros(column, primals)
        again = partial(stacked_products, structural, seeds, count, chunking)
        found = uncompiled(mended)(found, again, nodes_so_far())
    elif f.drops_entries:
        found = refusing_nan(found, last["outputs"], [choice.positions for choice in f.outputs])
    blocks = [
        [
            block.permute((*range(len(shape), block.ndim), *range(len(shape))))
            for block, shape in zip(_split(columns, shapes), shapes, strict=True)
        ]
        for columns in found[: len(f.outputs)]
    ]
    return f.result(blocks, last["aux"])


def _split(stacked: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """The first dim of `stacked`, cut and unflattened into `shapes`."""
    parts = stacked.split([math.prod(shape) for shape in shapes]) if len(shapes) > 1 else [stacked]
    return [
        x if len(shape) == 1 else x.reshape((*shape, *x.shape[1:]))
        for x, shape in zip(parts, shapes, strict=True)
    ]


def _transform(
    mode: Callable[..., Tree],
    f: Callable[..., Any],
    mask: Mask,
    argnums: Argnums,
    input_mask: Mask,
    has_aux: bool,
    chunking: Chunking,
) -> Callable[..., Any]:
    check_callable(f, chunking.label)
    request = Request(transformable(f), mask, argnums, input_mask, has_aux)

    def jacobian(*args: Any, **kwargs: Any) -> Tree:
        with outside_inference_mode():
            return mode(Restricted(request, args, kwargs), args, chunking)

    def with_bar(*args: Any, **kwargs: Any) -> Tree:
        # A graph has no chunks left to count, and must not break halfway through the products.
        return uncompiled(jacobian)(*args, **kwargs)

    return named_after(f, with_bar if chunking.progress else jacobian)
