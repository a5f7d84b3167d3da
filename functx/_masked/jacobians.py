"""Chosen rows and columns of a Jacobian, in reverse and forward mode."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from functx._core.checks import check_callable, named_after
from functx._core.chunking import check_chunk_size
from functx._core.eager import uncompiled
from functx._core.modes import outside_inference_mode
from functx._core.pytree import Tree
from functx._masked.arguments import Inputs, Request, check_differentiable, split_aux
from functx._masked.heads import call_and_choose
from functx._masked.masks import Mask, check_mask
from functx._masked.products import Chunking, check_result_fits, stacked_products, stacked_rows
from functx._portable import batchable_prelu
from functx._torch.products import jvp_of_first, vjp_of_first


def masked_jacrev(
    f: Callable[..., Any],
    /,
    mask: Mask = None,
    *,
    argnums: int | tuple[int, ...] = 0,
    input_mask: Mask = None,
    has_aux: bool = False,
    chunk_size: int | None = None,
    progress: bool = False,
) -> Callable[..., Any]:
    """Chosen rows of the Jacobian of `f`, at the cost of those rows alone.

    The plain spelling is `jacrev(lambda *args: f(*args)[..., mask], argnums)`, with the result
    indexed by `[..., input_mask]`. The same call works alone and under any number of `vmap`s.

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
        argnums: The positional argument to differentiate, or a tuple of them.
        input_mask: The entries of that argument to keep, in any form of `mask`. When `argnums` is
            a tuple, so is this, and `...` keeps a whole argument.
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
    return _transform(_by_rows, f, mask, Request(argnums, input_mask), has_aux, chunking)


def masked_jacfwd(
    f: Callable[..., Any],
    /,
    mask: Mask = None,
    *,
    argnums: int | tuple[int, ...] = 0,
    input_mask: Mask = None,
    has_aux: bool = False,
    chunk_size: int | None = None,
    progress: bool = False,
) -> Callable[..., Any]:
    """Chosen columns of the Jacobian of `f`, at the cost of those columns alone.

    The plain spelling is `jacfwd(lambda *args: f(*args)[..., mask], argnums)`, with the result
    indexed by `[..., input_mask]`. Unlike in reverse mode, a NaN in the derivative of an output
    that is not selected stays out of the result.

    Examples:
        >>> f = lambda x: torch.stack([x.square().sum(), x.sqrt().sum()])
        >>> masked_jacfwd(f, [0], input_mask=[1, 2])(torch.tensor([5.0, 2.0, -1.0]))
        tensor([[ 4., -2.]])

    The arguments, result and errors are those of `masked_jacrev`, except that `chunk_size` counts
    columns and `f` runs once for each chunk.
    """
    chunking = Chunking(check_chunk_size(chunk_size), progress, "masked_jacfwd")
    return _transform(_by_columns, f, mask, Request(argnums, input_mask), has_aux, chunking)


Blocks = list[list[Tensor]]  # by output leaf, then by input leaf
# From the differentiated leaves and all arguments, to the selected outputs and the tensors of aux.
Restricted = Callable[..., tuple[list[Tensor], list[Tensor]]]


def _by_rows(
    f: Restricted, inputs: Inputs, args: tuple[Any, ...], chunking: Chunking
) -> tuple[Blocks, list[Tensor]]:
    tracked, safely = {}, batchable_prelu()

    def noting_ends(leaves: list[Tensor], *args: Any) -> tuple[list[Tensor], list[Tensor]]:
        with safely:
            tracked["inputs"], (tracked["outputs"], aux) = leaves, f(leaves, *args)
        return tracked["outputs"], aux

    outputs, pull, aux = vjp_of_first(noting_ends, [c.leaf for c in inputs.choices], *args)
    check_result_fits(sum([math.prod(choice.shape) for choice in inputs.choices]), outputs)
    columns = [choice.positions for choice in inputs.choices]
    if torch.compiler.is_dynamo_compiling():
        from functx._masked.compiled import rows_in_graph

        ends = tracked["outputs"], tracked["inputs"]
        stacked = rows_in_graph(outputs, *ends, columns, chunking.size)
    else:
        stacked = stacked_rows(pull, outputs, columns, chunking)
    by_input = [_split(rows, [y.shape for y in outputs]) for rows in stacked]
    return [list(blocks) for blocks in zip(*by_input, strict=True)], aux


def _by_columns(
    f: Restricted, inputs: Inputs, args: tuple[Any, ...], chunking: Chunking
) -> tuple[Blocks, list[Tensor]]:
    primals = [choice.leaf for choice in inputs.choices]

    def column(tangents: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        # A copy, since a dual tensor cannot be an expanded one, and `f` may write to it.
        _, pushed, aux = jvp_of_first(f, ([x.clone() for x in primals], *args), tangents)
        return pushed, aux

    positions = [choice.positions for choice in inputs.choices]
    stacked, aux = stacked_products(column, primals, positions, chunking)
    shapes = [choice.shape for choice in inputs.choices]
    blocks = [
        [
            block.permute((*range(len(shape), block.ndim), *range(len(shape))))
            for block, shape in zip(_split(columns, shapes), shapes, strict=True)
        ]
        for columns in stacked
    ]
    return blocks, aux


def _split(stacked: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """The first dim of `stacked`, cut and unflattened into `shapes`."""
    parts = stacked.split([math.prod(shape) for shape in shapes]) if len(shapes) > 1 else [stacked]
    return [x.reshape((*shape, *x.shape[1:])) for x, shape in zip(parts, shapes, strict=True)]


def _transform(
    mode: Callable[..., tuple[Blocks, list[Tensor]]],
    f: Callable[..., Any],
    mask: Mask,
    request: Request,
    has_aux: bool,
    chunking: Chunking,
) -> Callable[..., Any]:
    """Turn `mode`, which works on lists of tensors, into a transform of `f`."""
    check_callable(f, chunking.label)
    check_mask(mask)

    def jacobian(*args: Any, **kwargs: Any) -> Tree:
        inputs = Inputs(request, args)
        parsed = check_mask(mask)  # The compiler cannot convert an array inside a transform.
        builders = {}

        def restricted(leaves: list[Tensor], *args: Any) -> tuple[list[Tensor], list[Tensor]]:
            chosen, outputs, aux = call_and_choose(
                lambda: f(*inputs.put(leaves, args), **kwargs), parsed, has_aux, mode is _by_rows
            )
            check_differentiable(chosen.choices, "the outputs that mask selects")
            builders["outputs"] = chosen.tree
            tensors, builders["aux"] = split_aux(aux)
            return outputs, tensors

        with outside_inference_mode():
            blocks, aux = mode(restricted, inputs, args, chunking)
        result = builders["outputs"]([inputs.tree(row) for row in blocks])
        return (result, builders["aux"](aux)) if has_aux else result

    def with_bar(*args: Any, **kwargs: Any) -> Tree:
        # A graph has no chunks left to count, and must not break halfway through the products.
        return uncompiled(jacobian)(*args, **kwargs)

    return named_after(f, with_bar if chunking.progress else jacobian)
