"""Checking the parameters and the batch, and taking them apart."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from functx._core import pytree
from functx._core.arguments import split_tensors
from functx._core.checks import as_tensor, describe, is_list_of_numbers
from functx._core.pytree import Flat, Tree


class Batch(NamedTuple):
    """The arguments that hold the samples, taken apart."""

    tensors: list[Tensor]
    join: Callable[[Sequence[Any]], Tree]  # puts them in a dict, by position and by name

    @property
    def size(self) -> int:
        return self.tensors[0].shape[0]

    def holding(self, tensors: Sequence[Tensor]) -> "Batch":
        return Batch(list(tensors), self.join)

    def part(self, rows: slice | list[int]) -> "Batch":
        return self.holding([x[rows] for x in self.tensors])

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the named arguments, with `tensors` in the place of this batch's."""
        every = self.join(tensors)
        args = tuple([x for key, x in every.items() if isinstance(key, int)])
        return args, {key: x for key, x in every.items() if isinstance(key, str)}


def as_batch(
    args: Sequence[Any], named: dict[str, Any], params: Flat, name: str = "batch"
) -> Batch:
    """The arguments as tensors that agree in the length of dim 0. Arrays go to `params`."""

    def converted(x: Any) -> Tensor:
        return as_tensor(x, name, params.leaves[0].device, meets=widest(params.leaves))

    every = {
        key: converted(x) if is_list_of_numbers(x) else x
        for key, x in [*enumerate(args), *named.items()]
    }
    leaves, skeleton = pytree.flatten(every)
    leaves = [
        x if isinstance(x, Tensor) or not hasattr(x, "__array__") else converted(x) for x in leaves
    ]
    options = [skeleton[name] for name, x in named.items() if is_option(x)]
    positions = [
        at for at, leaf in enumerate(leaves) if not (isinstance(leaf, bool | str) or at in options)
    ]
    if not positions:
        raise TypeError(f"{name} holds no tensor; pass the samples after params, along dim 0")
    for at in positions:
        leaf, first = leaves[at], leaves[positions[0]]
        if not isinstance(leaf, Tensor) or leaf.ndim == 0:
            raise TypeError(
                f"{pytree.leaf_name(name, skeleton, at)} must be a tensor with the samples along "
                f"dim 0, got {describe(leaf)}; let f close over whatever all samples share"
            )
        if leaf.shape[0] != first.shape[0]:
            raise ValueError(
                f"{pytree.leaf_name(name, skeleton, at)} holds {leaf.shape[0]} samples and "
                f"{pytree.leaf_name(name, skeleton, positions[0])} holds {first.shape[0]}; give "
                "them one length along dim 0, or let f close over whatever all samples share"
            )
    return Batch(*split_tensors(pytree.unflatten(skeleton, leaves)))


def is_option(value: Any) -> bool:
    """Whether an argument that is passed by name reaches `f` as it is."""
    return value is None or type(value) in (bool, str, int, float)


def as_params(params: Tree, f: object) -> Flat:
    """The `params` of `f` taken apart."""
    leaves, skeleton = pytree.flatten(params)
    if not leaves:
        raise ValueError("params holds no tensor; pass at least one parameter to differentiate")
    for at, leaf in enumerate(leaves):
        if not (isinstance(leaf, Tensor) and leaf.is_floating_point()):
            fix = "let f close over it"
            if isinstance(leaf, Tensor) and leaf.is_complex():
                fix = "pass torch.view_as_real of it to a function f that undoes that"
            elif isinstance(leaf, nn.Module | Iterator) or isinstance(f, nn.Module):
                fix = "use params_of(module)"
            raise TypeError(
                f"{pytree.leaf_name('params', skeleton, at)} must be a real floating-point "
                f"tensor, got {describe(leaf)}; {fix}"
            )
    return Flat(leaves, skeleton)


def widest(leaves: Sequence[Tensor]) -> torch.dtype:
    """The type that `leaves` promote to."""
    dtype = leaves[0].dtype
    for leaf in leaves:
        if leaf.dtype != dtype:
            dtype = torch.promote_types(dtype, leaf.dtype)
    return dtype
