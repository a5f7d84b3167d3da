"""Two trees of which each sample gets one, and which must therefore have one form."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from functx._core import pytree
from functx._core.checks import describe
from functx._core.pytree import Tree
from functx._torch.calls import unseen

Names = tuple[str, str]  # of the two trees, for errors

_NUMBERS = (bool, int, float, complex)


def check_same_form(a: Tree, b: Tree, names: Names) -> tuple[pytree.Flat, list[Any]]:
    """`a` taken apart, and the leaves of `b` in the same order. A number fits any tensor."""
    first, (others, skeleton) = pytree.flatten(a), pytree.flatten(b)
    if skeleton != first.skeleton:
        wanted, got = pytree.paths(first.skeleton), pytree.paths(skeleton)
        if _outline(first.skeleton) != _outline(skeleton):  # The order of a dict's keys is free.
            odd = [path for path in wanted + got if (path in wanted) != (path in got) and path]
            where = f" at leaf '{pytree.dotted(odd[0])}'" if odd else ""
            raise ValueError(
                f"{names[0]} and {names[1]} differ in structure{where}: "
                f"{_outline(first.skeleton)} and {_outline(skeleton)}; vmap needs them alike"
            )
        others = [others[got.index(path)] for path in wanted]
    with unseen():
        for at, (x, y) in enumerate(zip(first.leaves, others, strict=True)):
            are_tensors = isinstance(x, Tensor) and isinstance(y, Tensor)
            if are_tensors and (x.shape != y.shape or x.dtype != y.dtype):
                raise _mismatch(x, y, first.skeleton, at, names)
    return first, others


def select(flag: Tensor, a: Tree, b: Tree, names: Names) -> Tree:
    """`a if flag else b`, for each sample. What both have in common stays as it is."""
    (leaves, skeleton), others = check_same_form(a, b, names)
    chosen = []
    for at, (x, y) in enumerate(zip(leaves, others, strict=True)):
        if x is y or not (isinstance(x, Tensor) or isinstance(y, Tensor) or _differ(x, y)):
            chosen.append(x)
            continue
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            pair: list[Tensor] | None = [x, y]
        else:
            pair = _as_tensors(x, y, flag.device, leaves + others)
        if pair is None:
            raise _mismatch(x, y, skeleton, at, names)
        chosen.append(torch.where(beside(flag, pair[0]), *pair))
    return pytree.unflatten(skeleton, chosen)


def beside(flag: Tensor, x: Tensor) -> Tensor:
    """`flag` on the device of `x`."""
    with unseen():
        is_there = flag.device == x.device
    return flag if is_there else flag.to(x.device)


def _differ(x: Any, y: Any) -> bool:
    return not (isinstance(x, (*_NUMBERS, str)) and type(x) is type(y) and x == y)


def _as_tensors(x: Any, y: Any, device: torch.device, leaves: list[Any]) -> list[Tensor] | None:
    """Two leaves, of which at most one is a tensor, as scalars of one type, if they can be."""
    if not all(isinstance(z, _NUMBERS) or (isinstance(z, Tensor) and z.ndim == 0) for z in (x, y)):
        return None
    if tensors := [z for z in (x, y) if isinstance(z, Tensor)]:
        dtype, device = tensors[0].dtype, tensors[0].device
        number = y if tensors[0] is x else x
        if (tensors[0].new_zeros(()) * number).dtype != dtype:
            return None
    else:
        dtype = torch.promote_types(torch.tensor(x).dtype, torch.tensor(y).dtype)
        if dtype.is_floating_point or dtype.is_complex:  # Python's floats must lose no digits.
            floats = [z.dtype for z in leaves if isinstance(z, Tensor) and z.is_floating_point()]
            dtype = reduce(torch.promote_types, floats, dtype)
    return [torch.as_tensor(z, dtype=dtype, device=device) for z in (x, y)]


def _outline(skeleton: pytree.Skeleton) -> Tree:
    return pytree.unflatten(skeleton, ["*"] * len(pytree.paths(skeleton)))


def _mismatch(x: Any, y: Any, skeleton: pytree.Skeleton, at: int, names: Names) -> ValueError:
    return ValueError(
        f"{pytree.leaf_name(names[0], skeleton, at)} is {describe(x)}, but in {names[1]} it is "
        f"{describe(y)}; under vmap they must be tensors of one shape and dtype, so pad or convert "
        "one of them"
    )
