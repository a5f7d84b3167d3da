"""`in_dims` going in, and `out_dims` coming out."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from functx._core.checks import as_int, as_tensor, describe, is_list_of_numbers, resolve_dim
from functx._core.devices import device_of
from functx._torch.questions import anywhere
from functx._torch.trees import for_each_leaf, torch_pytree
from functx._vmap.pieces import joined


class Arguments:
    """The positional arguments of a call, taken apart.

    Attributes:
        batch: The tensors that are mapped over, with the samples along dim 0.
        shared: The other tensors.
    """

    def __init__(self, args: tuple[Any, ...], in_dims: Any) -> None:
        if isinstance(in_dims, tuple | list) and len(in_dims) != len(args):
            raise ValueError(
                f"in_dims has {len(in_dims)} entries, but f got {len(args)} positional arguments; "
                "give one for each, with None for an argument that all samples share"
            )
        own = in_dims if isinstance(in_dims, tuple | list) else [in_dims] * len(args)
        args = tuple([
            as_tensor(x, "a list", device_of(args)) if _is_dim(dim) and is_list_of_numbers(x) else x
            for x, dim in zip(args, own, strict=True)
        ])  # fmt: skip
        self._leaves, self._structure = torch_pytree.tree_flatten(args)
        dims = _spread(
            tuple(own) if own is in_dims else in_dims, self._structure, "in_dims", "args"
        )
        self._mapped = [at for at, dim in enumerate(dims) if dim is not None]
        self._others = [
            at for at, x in enumerate(self._leaves) if dims[at] is None and isinstance(x, Tensor)
        ]
        self.shared = [self._leaves[at] for at in self._others]
        self.batch = [self._samples_first(at, dims[at]) for at in self._mapped]
        if not self.batch:
            raise ValueError("vmap got no tensor to map over; pass one by position, with an in_dim")
        self.size = self.batch[0].shape[0]
        for at, x in zip(self._mapped, self.batch, strict=True):
            if x.shape[0] != self.size:
                raise ValueError(
                    f"{self._name(at)} holds {x.shape[0]} samples and "
                    f"{self._name(self._mapped[0])} holds {self.size}; give them one size along "
                    "their in_dims, or use None for what all samples share"
                )

    def holding(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """The arguments with `tensors` in place of `batch`, and then of `shared`, if given."""
        leaves = list(self._leaves)
        for at, x in zip(self._mapped + self._others, tensors, strict=False):
            leaves[at] = x
        if self._structure.num_nodes == len(leaves) + 1:
            return tuple(leaves)
        return torch_pytree.tree_unflatten(leaves, self._structure)

    def _samples_first(self, at: int, dim: Any) -> Tensor:
        x = self._leaves[at]
        if not isinstance(x, Tensor):
            if not hasattr(x, "__array__"):
                raise TypeError(
                    f"{self._name(at)} is {describe(x)}, which has no samples to map over; give "
                    "it None in in_dims, or pass it by name"
                )
            x = as_tensor(x, self._name(at), device_of(self._leaves))
        dim = as_int(dim, "an entry of in_dims")
        if not -x.ndim <= dim < x.ndim:
            resolve_dim(dim, x.ndim, "in_dims", self._name(at))
        return x.movedim(dim, 0) if dim else x

    def _name(self, at: int) -> str:
        return _name("args", self._structure, at)


def as_leaves(result: Any) -> tuple[list[Any], Any]:
    """The leaves of what `f` returned, and its structure."""
    return ([result], _LEAF) if isinstance(result, Tensor) else torch_pytree.tree_flatten(result)


def stacked(
    parts: Sequence[tuple[list[Any], Any]],
    counts: Sequence[int],
    order: Tensor | None,
    out_dims: Any,
    device: torch.device,
) -> Any:
    """The result of a call, from the leaves and the structure for each piece of `counts` samples.

    Tensors have the samples along dim 0. Any other leaf holds for all samples of its piece.
    """
    structure = parts[0][1]
    for _, other in parts:
        if other is not structure and other != structure:
            raise ValueError(
                f"f returns {_drawn(structure)} for one sample and {_drawn(other)} for another; "
                "return one structure, with keys in one order"
            )
    if structure.is_leaf() and isinstance(out_dims, tuple | list) and len(out_dims) == 1:
        out_dims = out_dims[0]
    dims, leaves = _spread(out_dims, structure, "out_dims", "the result of f"), []
    for at, (dim, *column) in enumerate(zip(dims, *(own for own, _ in parts), strict=True)):
        try:
            leaves.append(_leaf(column, counts, order, dim, device))
        except _BadLeafError as error:
            kind, message = error.args
            raise kind(f"{_name('result', structure, at)} of f {message}") from None
    return leaves[0] if structure is _LEAF else torch_pytree.tree_unflatten(leaves, structure)


class _BadLeafError(Exception):
    """The kind of an error, and its message less the name of the leaf."""


def _leaf(
    column: list[Any], counts: Sequence[int], order: Tensor | None, dim: Any, device: torch.device
) -> Any:
    if not all(isinstance(x, Tensor) for x in column):
        if all(x is None for x in column) or (dim is None and not any(map(_is_numeric, column))):
            return column[0]
        if dim is None and all(isinstance(x, int | float) and x == column[0] for x in column):
            return column[0]
        column = _as_tensors(column, counts, device)
    for x in column:
        if x.shape[1:] != column[0].shape[1:]:
            raise _BadLeafError(
                ValueError,
                f"has the shape {tuple(column[0].shape[1:])} for one sample and "
                f"{tuple(x.shape[1:])} for another, so they cannot be stacked; pad it to one shape",
            )
    whole = joined(column, order)
    if dim is not None:
        dim = resolve_dim(dim, whole.ndim, "out_dims", "a result with its samples")
        return whole.movedim(0, dim) if dim else whole
    if whole.stride(0) and anywhere((whole != whole[0]) & (whole == whole)):
        raise _BadLeafError(ValueError, "differs between samples; give it a dim in out_dims")
    return whole[0]


def _as_tensors(column: list[Any], counts: Sequence[int], device: torch.device) -> list[Tensor]:
    """Numbers take the type of the tensors that other samples gave, as far as that holds them."""
    for x in column:
        if not _is_numeric(x):
            fix = "return tensors and numbers only, or give it None in out_dims"
            raise _BadLeafError(TypeError, f"is {describe(x)}, which cannot be stacked; {fix}")
    tensors = [x for x in column if isinstance(x, Tensor)]
    dtype = reduce(torch.promote_types, [x.dtype for x in tensors]) if tensors else None
    device = tensors[0].device if tensors else device

    def converted(x: Any, count: int) -> Tensor:
        y = as_tensor(x, "a result of f", device, meets=dtype)
        y = y if dtype is None else y.to(torch.result_type(torch.empty(0, dtype=dtype), y))
        return y.expand(count, *y.shape)

    pairs = zip(column, counts, strict=True)
    return [x if isinstance(x, Tensor) else converted(x, count) for x, count in pairs]


def _is_numeric(x: Any) -> bool:
    return isinstance(x, int | float | complex) or hasattr(x, "__array__")


def _is_dim(dim: Any) -> bool:
    return hasattr(dim, "__index__")


def _spread(dims: Any, structure: Any, name: str, of: str) -> list[Any]:
    if dims is None or _is_dim(dims):
        return [dims] * structure.num_leaves
    if (found := for_each_leaf(dims, structure)) is None:
        raise ValueError(
            f"{name}={dims!r} does not fit {of}, {_drawn(structure)}; give an int or None, or a "
            "tree of them with the same containers"
        )
    return found


def _drawn(structure: Any) -> str:
    return repr(torch_pytree.tree_unflatten([...] * structure.num_leaves, structure)).replace(
        "Ellipsis", "*"
    )


def _name(root: str, structure: Any, at: int) -> str:
    tree = torch_pytree.tree_unflatten([0] * structure.num_leaves, structure)
    return root + torch_pytree.keystr(torch_pytree.tree_flatten_with_path(tree)[0][at][0])


_LEAF = torch_pytree.tree_structure(0)
