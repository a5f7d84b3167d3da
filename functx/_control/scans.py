"""`scan`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from functx._checkpoint import checkpoint
from functx._control.forms import check_same_form
from functx._core import pytree
from functx._core.checks import as_int, as_tensor, describe, is_list_of_numbers
from functx._core.devices import device_of
from functx._core.pytree import Skeleton, Tree
from functx._torch.running import in_transform
from functx._torch.wrappers import is_batched

_CARRIES = "the carry", "the one that f returns"
_OUTPUTS = "the first y", "a later y"


def scan(
    f: Callable[[Tree, Tree], tuple[Tree, Tree]],
    init: Tree,
    xs: Tree = None,
    /,
    *,
    length: int | None = None,
    reverse: bool = False,
    checkpoint_every: int | None = None,
) -> tuple[Tree, Tree]:
    """Carry a state along the first dim of `xs`, and stack what each step gives.

    Plain spelling: `for x in xs: carry, y = f(carry, x)`, and then `(carry, torch.stack(ys))`.

    Examples:
        >>> def smooth(mean, x):
        ...     return (mean + x) / 2, {"error": x - mean}
        >>> scan(smooth, 0.0, torch.tensor([4.0, 4.0, 1.0]))
        (tensor(2.), {'error': tensor([ 4.,  2., -2.])})

    Args:
        f: `f(carry, x)` returns the next carry and a tree `y`, which may be None.
        init: The first carry, a tree.
        xs: A tree of tensors of one length, of which `x` holds one row each. Or None.
        length: The number of steps, if `xs` holds no tensor.
        reverse: Go from the last row to the first. The `ys` stay in the order of `xs`.
        checkpoint_every: Keep only the carry of every so many steps for the backward pass, which
            runs the steps between again. The square root of the length takes the least memory.

    Returns:
        The last carry and the stacked `ys`. With no steps these are `init` and empty tensors, for
        whose shapes `f` runs once on zeros.

    Raises:
        TypeError: If `f` is not callable, or does not return a pair.
        ValueError: If the lengths differ or none is given, if the `ys` cannot be stacked, or if a
            carry that `vmap` batches changes its structure, shape or dtype.
    """
    if not callable(f):
        raise TypeError(f"f must be a function of (carry, x), got {describe(f)}")
    columns, skeleton, length = _columns_of(xs, length, init)
    if checkpoint_every is not None:
        checkpoint_every = as_int(checkpoint_every, "checkpoint_every", 1)
    steps = partial(_steps, f, skeleton, bool(reverse))
    if length == 0:
        zeros = [x.new_zeros((1, *x.shape[1:])) for x in columns]
        copy = pytree.tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, init)
        return init, pytree.tree_map(lambda y: y.detach()[:0], steps(copy, zeros, 1)[1])
    if checkpoint_every is None:
        return steps(init, columns, length)
    carry, ys, starts = init, [], list(range(0, length, checkpoint_every))
    parts = [x.split(checkpoint_every) for x in columns]
    for start in starts[::-1] if reverse else starts:
        own = [part[start // checkpoint_every] for part in parts]
        carry, y = checkpoint(steps)(carry, own, min(checkpoint_every, length - start))
        ys.append(y)
    return carry, _joined(torch.cat, ys[::-1] if reverse else ys, carry)


def _steps(
    f: Any, skeleton: Skeleton, reverse: bool, carry: Tree, columns: list[Tensor], length: int
) -> tuple[Tree, Tree]:
    # The backward pass of `x[t]` would fill all of `x` with zeros at every step.
    rows: Sequence[Tree] = (
        columns[0].unbind() if skeleton == 0 else _rows(columns, skeleton, length)
    )
    ys, may_be_batched = [], in_transform() and not torch.compiler.is_dynamo_compiling()
    for x in rows[::-1] if reverse else rows:
        pair = f(carry, x)
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
            raise TypeError(
                f"f must return a pair (carry, y), got {describe(pair)}; if there is nothing to "
                "stack, return (carry, None)"
            )
        if may_be_batched and any(map(is_batched, _tensors_of(pair[0]))):
            check_same_form(carry, pair[0], _CARRIES)
        carry = pair[0]
        ys.append(pair[1])
    return carry, _joined(torch.stack, ys[::-1] if reverse else ys, (carry, columns))


def _rows(columns: list[Tensor], skeleton: Skeleton, length: int) -> list[Tree]:
    if not columns:
        return [pytree.unflatten(skeleton, [])] * length
    rows = zip(*[x.unbind() for x in columns], strict=True)
    return [pytree.unflatten(skeleton, row) for row in rows]


def _tensors_of(tree: Tree) -> list[Tensor]:
    return [x for x in pytree.flatten(tree).leaves if isinstance(x, Tensor)]


def _joined(join: Callable[[list[Tensor]], Tensor], trees: list[Tree], beside: Tree) -> Tree:
    """`join` of the leaves at each place. Numbers go to the device of the tensors `beside`."""
    leaves, skeleton = pytree.flatten(trees[0])
    columns: Any = (
        [trees]
        if skeleton == 0
        else zip(*[_leaves_like(trees[0], skeleton, y) for y in trees], strict=True)
    )
    for at, column in enumerate(columns):
        shapes = [y.shape for y in column if isinstance(y, Tensor)]
        if len(shapes) == len(column) and (join is torch.cat or shapes[1:] == shapes[:-1]):
            leaves[at] = join(column)
        else:  # It refuses unequal shapes.
            leaves[at] = as_tensor(column, pytree.leaf_name("ys", skeleton, at), device_of(beside))
    return pytree.unflatten(skeleton, leaves)


def _leaves_like(first: Tree, skeleton: Skeleton, tree: Tree) -> list[Any]:
    flat = pytree.flatten(tree)
    return flat.leaves if flat.skeleton == skeleton else check_same_form(first, tree, _OUTPUTS)[1]


def _columns_of(xs: Tree, length: int | None, init: Tree) -> tuple[list[Tensor], Skeleton, int]:
    """The leaves of `xs` as tensors, its skeleton, and the number of steps."""
    leaves, skeleton = pytree.Flat([xs], 0) if is_list_of_numbers(xs) else pytree.flatten(xs)
    source = "length is"
    if length is not None:
        length = as_int(length, "length", 0)
    for at, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            name = pytree.leaf_name("xs", skeleton, at)
            leaves[at] = leaf = as_tensor(leaf, name, device_of(init, leaves))
        if leaf.ndim == 0:
            raise ValueError(
                f"{pytree.leaf_name('xs', skeleton, at)} has no dim to scan over; close over what "
                "all steps share, and pass length= for a number of steps"
            )
        if length is None:
            length, source = leaf.shape[0], ""
        elif leaf.shape[0] != length:
            source = source or f"{pytree.leaf_name('xs', skeleton, 0)} has length"
            raise ValueError(
                f"{pytree.leaf_name('xs', skeleton, at)} has length {leaf.shape[0]}, but {source} "
                f"{length}; give them one length, or close over what all steps share"
            )
    if length is None:
        raise ValueError("xs holds no tensor, so pass the number of steps as length=")
    return leaves, skeleton, length
