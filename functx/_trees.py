"""Trees of tensors as one flat vector, and back."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence, ValuesView
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from functx._core import pytree
from functx._core.checks import TensorLike, as_int, as_tensor, check_dtype, describe
from functx._core.devices import device_of
from functx._core.dtypes import accumulation_dtype, is_inexact
from functx._core.guards import checked
from functx._core.modes import full_precision
from functx._core.pytree import Skeleton, Tree
from functx._torch.questions import is_eager
from functx._torch.trees import flatten_and_join

_FORMAT = 1  # of a pickled Unravel


class Unravel:
    """Turns `[..., P]` back into the tree that `ravel_pytree` flattened.

    It holds no tensor and no leading dims, and can be pickled.

    Examples:
        >>> _, restore = ravel_pytree({"w": torch.ones(2, 3), "b": torch.ones(2)})
        >>> restore(torch.zeros(100, 8))["w"].shape
        torch.Size([100, 2, 3])
        >>> restore
        Unravel(size=8, dtype=torch.float32)
          path  shape   slice
          w     (2, 3)  0:6
          b     (2,)    6:8
    """

    def __init__(
        self,
        skeleton: Skeleton,
        shapes: Sequence[tuple[int, ...]],
        dtypes: Sequence[torch.dtype],
        dtype: torch.dtype,
    ) -> None:
        self._skeleton, self._shapes, self._dtypes, self._dtype = skeleton, shapes, dtypes, dtype
        self._sizes = [math.prod(shape) for shape in shapes]

    @property
    def size(self) -> int:
        """P, the length of the flat vector."""
        return sum(self._sizes)

    @property
    def slices(self) -> dict[str, slice]:
        """Each leaf's part of the flat vector, by its dotted path.

        Where paths would collide, their keys are written with `repr`: `'a.b'` and `'a'.'b'`.
        """
        paths = pytree.paths(self._skeleton)
        names = [pytree.dotted(path) for path in paths]
        for _ in paths:  # An escaped name can in turn collide with a plain one.
            uses = Counter(names)
            if len(uses) == len(names):
                break
            names = [
                ".".join(map(repr, path)) if uses[name] > 1 else name
                for name, path in zip(names, paths, strict=True)
            ]
        ends = accumulate(self._sizes)
        return {
            name: slice(end - size, end)
            for name, size, end in zip(names, self._sizes, ends, strict=True)
        }

    def __call__(self, flat: TensorLike, /) -> Tree:
        """The tree whose leaves are `[..., *leaf.shape]`, as views of `flat` where possible."""
        flat = as_tensor(flat, "flat")
        if flat.ndim == 0 or flat.shape[-1] != self.size:
            raise ValueError(
                f"flat must have shape [..., {self.size}] to fill this tree, got {describe(flat)}; "
                "pass a vector that was ravelled from a tree of the same shapes"
            )
        lead = tuple(flat.shape[:-1])
        shapes = [(*lead, *shape) for shape in self._shapes] if lead else self._shapes
        parts = flat.split_with_sizes(self._sizes, -1) if shapes else ()
        leaves = [  # Sizes are parsed much faster one by one than as a tuple.
            part.view(*shape) if shape else part.view(())
            for part, shape in zip(parts, shapes, strict=True)
        ]
        if flat.dtype == self._dtype and self._dtypes.count(self._dtype) < len(leaves):
            leaves = [_cast(x, dtype) for x, dtype in zip(leaves, self._dtypes, strict=True)]
        return pytree.unflatten(self._skeleton, leaves)

    def __repr__(self) -> str:
        rows = [("path", "shape", "slice")] + [
            (name, str(tuple(shape)), f"{part.start}:{part.stop}")
            for (name, part), shape in zip(self.slices.items(), self._shapes, strict=True)
        ]
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        table = [f"  {name:{first}}  {shape:{second}}  {part}" for name, shape, part in rows]
        return "\n".join([f"Unravel(size={self.size}, dtype={self._dtype})", *table])

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "skeleton": self._skeleton,
            "shapes": [tuple(shape) for shape in self._shapes],
            "dtypes": list(self._dtypes),
            "dtype": self._dtype,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise ValueError(
                f"this Unravel was stored in format {state['format']}, and this functx reads "
                f"formats up to {_FORMAT}; upgrade functx"
            )
        Unravel.__init__(self, state["skeleton"], state["shapes"], state["dtypes"], state["dtype"])


def ravel_pytree(
    tree: Tree, /, *, like: Tree = None, batch_dims: int = 0, dtype: torch.dtype | None = None
) -> tuple[Tensor, Unravel]:
    """Flatten a tree of tensors into one vector, and return the way back.

    Plain spelling: `torch.cat([leaf.reshape(*lead, -1) for leaf in leaves], -1)`, with the leaves
    in insertion order, which is that of `parameters_to_vector`.

    Examples:
        >>> params = {"w": torch.ones(2, 3), "b": torch.zeros(2)}
        >>> ravel_pytree(params)[0]
        tensor([1., 1., 1., 1., 1., 1., 0., 0.])
        >>> per_sample = {"b": torch.ones(100, 2), "w": torch.ones(100, 2, 3)}
        >>> ravel_pytree(per_sample, like=params)[0].shape
        torch.Size([100, 8])

    Args:
        tree: Tensors in tuples, lists, mappings or any container that `torch.func` takes.
        like: A tree or an `Unravel` that gives the order and the shapes of the leaves. Keys are
            matched by name, and whatever dims lead in `tree` are kept.
        batch_dims: How many leading dims of each leaf to keep, where there is no `like`.
        dtype: The type of the vector. By default the leaves' types are promoted.

    Returns:
        A new tensor `[*lead, P]`, and the `Unravel` that undoes this.

    Raises:
        ValueError: If the leaves' leading dims differ, if `tree` does not match `like`, or if an
            integer leaf would not survive in the vector's type.
    """
    batch_dims = as_int(batch_dims, "batch_dims", minimum=0)
    check_dtype(dtype)
    leaves, skeleton = _tensor_leaves(tree, "tree", dtype)
    if like is not None:
        if batch_dims:
            raise ValueError(
                f"got both like and batch_dims={batch_dims}; like finds the leading dims by "
                "itself, so pass only one of them"
            )
        layout = _layout_of(like)
        leaves = _in_order_of(layout._skeleton, leaves, skeleton)
        skeleton, shapes = layout._skeleton, layout._shapes
        batch_dims = max(leaves[0].ndim - len(shapes[0]), 0) if leaves else 0
    elif batch_dims:
        shapes = [leaf.shape[batch_dims:] for leaf in leaves]
    else:
        shapes = [leaf.shape for leaf in leaves]

    dtypes = [leaf.dtype for leaf in leaves]
    restore = Unravel(skeleton, shapes, dtypes, dtype or _promoted(dtypes))
    if not leaves:
        return torch.zeros(0, dtype=restore._dtype), restore
    if dtypes.count(restore._dtype) < len(leaves):
        leaves = [_widen(x, restore._dtype, skeleton, at) for at, x in enumerate(leaves)]
    keeps_dims = like is not None or batch_dims
    lead = _leading_dims(leaves, shapes, batch_dims, skeleton) if keeps_dims else ()
    try:
        with full_precision(leaves[0].device):  # Autocast refuses the other half-precision type.
            return _joined(leaves, lead, restore._sizes), restore
    except RuntimeError:
        _check_one_device(leaves, skeleton)
        raise


def unravel(flat: TensorLike, /, like: Tree) -> Tree:
    """Cut `[..., P]` into a tree shaped like `like`, keeping the leading dims.

    Plain spelling: `flat[..., start:stop].reshape(*lead, *leaf.shape)` for each leaf in turn.

    Examples:
        >>> params = {"w": torch.ones(1, 2), "b": torch.zeros(1)}
        >>> unravel(torch.tensor([1.0, 2.0, 5.0]), params)
        {'w': tensor([[1., 2.]]), 'b': tensor([5.])}

    Args:
        flat: `[..., P]`. If it has the type that ravelling `like` gives, each leaf gets its own
            type back. Otherwise all leaves keep the type of `flat`. An array or a list goes to the
            device of `like`'s tensors.
        like: A tree or an `Unravel`.

    Returns:
        The tree. Its leaves are views of `flat` unless their type differs.

    Raises:
        ValueError: If the last dim of `flat` is not P.
    """
    if not isinstance(flat, Tensor):
        flat = as_tensor(flat, "flat", device_of(like))
    return _layout_of(like)(flat)


def params_of(module: nn.Module, /) -> dict[str, Tensor]:
    """The trainable parameters of a module, detached and ready for `functional_call`.

    Plain spelling: `{k: p.detach() for k, p in module.named_parameters() if p.requires_grad}`.
    Tied parameters appear once, and the tensors share memory with the module's.

    Examples:
        >>> list(params_of(torch.nn.Linear(2, 1)))
        ['weight', 'bias']
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {describe(module)}")
    params = {}
    for name, parameter in module.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError(f"parameter '{name}' of module has no shape yet; call the module once")
        if parameter.requires_grad:
            params[name] = parameter.detach()
    return params


def _joined(leaves: list[Tensor], lead: tuple[int, ...], sizes: list[int]) -> Tensor:
    if lead:
        rows = [x.reshape(*lead, size) for x, size in zip(leaves, sizes, strict=True)]
        return torch.cat(rows, -1)
    if len(leaves) > 1 and is_eager():
        return flatten_and_join(leaves)
    return torch.cat([leaf.flatten() for leaf in leaves])


def _tensor_leaves(
    tree: Tree, name: str, dtype: torch.dtype | None = None
) -> tuple[list[Tensor], Skeleton]:
    leaves, skeleton = pytree.flatten(tree)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_sparse]
    if len(tensors) == len(leaves):
        return leaves, skeleton
    device = tensors[0].device if tensors else None
    converted = []
    for at, leaf in enumerate(leaves):
        try:
            tensor = leaf if isinstance(leaf, Tensor) else as_tensor(leaf, name, device)
        except TypeError:
            fix = "pass list(...) of it" if isinstance(leaf, Iterator | ValuesView) else "remove it"
            fix = "use params_of(module)" if isinstance(leaf, nn.Module) else fix
            raise TypeError(
                f"{pytree.leaf_name(name, skeleton, at)} must be a tensor, an array or a number, "
                f"got {describe(leaf)}; {fix}"
            ) from None
        converted.append(tensor.to_dense() if tensor.is_sparse else tensor)
    if (dtype or _promoted([x.dtype for x in converted])) in (torch.float64, torch.complex128):
        for at, leaf in enumerate(leaves):  # Python's numbers must not pass through float32.
            if isinstance(leaf, float | complex):
                converted[at] = as_tensor(leaf, name, device, meets=torch.float64)
    return converted, skeleton


def _layout_of(like: Tree) -> Unravel:
    if isinstance(like, Unravel):
        return like
    leaves, skeleton = _tensor_leaves(like, "like")
    dtypes = [leaf.dtype for leaf in leaves]
    return Unravel(skeleton, [leaf.shape for leaf in leaves], dtypes, _promoted(dtypes))


def _in_order_of(wanted: Skeleton, leaves: list[Tensor], skeleton: Skeleton) -> list[Tensor]:
    by_path = dict(zip(pytree.paths(skeleton), leaves, strict=True))
    order = dict.fromkeys(pytree.paths(wanted))
    missing = [pytree.dotted(path) for path in order if path not in by_path]
    extra = [pytree.dotted(path) for path in by_path if path not in order]
    if missing or extra:
        raise ValueError(
            f"tree does not match like: it lacks the leaves {missing} and has the extra leaves "
            f"{extra}; give both the same keys and nesting"
        )
    return [by_path[path] for path in order]


def _leading_dims(
    leaves: list[Tensor], shapes: Sequence[tuple[int, ...]], count: int, skeleton: Skeleton
) -> tuple[int, ...]:
    lead = tuple(leaves[0].shape[:count])
    for at, (leaf, shape) in enumerate(zip(leaves, shapes, strict=True)):
        if leaf.ndim < count:
            fault = f"fewer than the {count} leading dims to keep"
        elif leaf.shape != (*lead, *shape):
            fault = f"not the leading dims {lead} followed by {tuple(shape)}"
        else:
            continue
        raise ValueError(
            f"{pytree.leaf_name('tree', skeleton, at)} has shape {tuple(leaf.shape)}, {fault}; "
            "give every leaf the same leading dims"
        )
    return lead


def _check_one_device(leaves: list[Tensor], skeleton: Skeleton) -> None:
    for at, leaf in enumerate(leaves):
        if leaf.device != leaves[0].device:
            raise ValueError(
                f"{pytree.leaf_name('tree', skeleton, at)} is on {leaf.device} and the first leaf "
                f"on {leaves[0].device}; move all leaves to one device"
            )


def _promoted(dtypes: list[torch.dtype]) -> torch.dtype:
    result = dtypes[0] if dtypes else torch.get_default_dtype()
    if dtypes.count(result) < len(dtypes):
        for dtype in dict.fromkeys(dtypes):
            try:
                result = torch.promote_types(result, dtype)
            except RuntimeError:
                raise TypeError(
                    f"the tree has leaves of {result} and {dtype}, which torch cannot promote; "
                    "pass dtype= to ravel_pytree"
                ) from None
    return result


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.real if x.is_complex() and not dtype.is_complex else x).to(dtype)


def _widen(leaf: Tensor, dtype: torch.dtype, skeleton: Skeleton, position: int) -> Tensor:
    """`leaf` as `dtype`, unless that would lose an integer's value or a whole part of a number."""
    if leaf.dtype == dtype or leaf.dtype == torch.bool:
        return leaf.to(dtype)
    if is_inexact(leaf.dtype):
        if not (dtype.is_complex or (dtype.is_floating_point and leaf.is_floating_point())):
            raise TypeError(
                f"{pytree.leaf_name('tree', skeleton, position)} is {leaf.dtype}, which "
                f"dtype={dtype} cannot hold; pick a wider dtype"
            )
        return leaf.to(dtype)
    wide = leaf.to(dtype)
    lost = _cast(wide, leaf.dtype) != leaf
    if is_inexact(dtype):  # Converting back is undefined past the integer's range.
        limits, exact = torch.iinfo(leaf.dtype), wide.real.to(accumulation_dtype(wide.real.dtype))
        lost = lost | (exact >= float(limits.max + 1)) | (exact < float(limits.min))
    elif leaf.dtype.is_signed != dtype.is_signed:  # Wrapping around would survive the round trip.
        lost = lost | ((leaf if leaf.dtype.is_signed else wide) < 0)
    name = pytree.leaf_name("tree", skeleton, position).replace("{", "{{").replace("}", "}}")
    message = (
        f"{name} holds the integer {{value}}, which {dtype} cannot represent; pass a wider type, "
        "such as dtype=torch.float64, or take the leaf out of the tree"
    )
    return checked(wide, lost, leaf, message)
