"""One call of `f`: which of its tensors form the key, and how its outputs are checked."""

import inspect
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from functx._core import pytree
from functx._core.checks import as_tensor, describe, resolve_dim
from functx._core.devices import device_of
from functx._core.dtypes import is_inexact
from functx._core.pytree import Tree
from functx._dedup.watching import NeedsAll

Argnums: TypeAlias = int | str | Sequence[int | str] | None


class Call:
    """The arguments of a call, seen as `keys` that share their first dim.

    Calling it runs `f` on other keys of any common length, and returns the output tensors with that
    dim first. `result` puts such tensors back together in the form that `f` returns.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        argnums: tuple[int | str, ...] | None,
        dim: int | None,
    ) -> None:
        self._f, self._dim, self._positional = f, dim, len(args)
        self.elementwise = dim is None
        self.unit = "values" if dim is None else "rows" if dim == 0 else "slices"
        self._arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        if argnums is None:
            chosen = [name for name, value in self._arguments.items() if _holds_tensor(value)]
            chosen = chosen or [name for name, value in self._arguments.items() if _is_array(value)]
        else:
            chosen = list(dict.fromkeys(self._find(entry) for entry in argnums))
        self._leaves, self._skeleton = pytree.flatten({name: self._key(name) for name in chosen})
        tensors = {at: x for at, x in enumerate(self._leaves) if isinstance(x, Tensor)}
        if not tensors:
            raise TypeError(
                f"dedup got no tensor to deduplicate among the arguments {list(self._arguments)}; "
                "pass the repeated values as a tensor"
            )
        for at, x in tensors.items():
            if x.layout != torch.strided or x.is_nested:
                raise TypeError(
                    f"{self._name(at)} is a {'nested' if x.is_nested else x.layout} tensor, and a "
                    "key must be dense; convert it, or use argnums to leave it out"
                )
        self._keys = self._broadcast(tensors) if dim is None else self._slices(tensors, dim)
        self.keys = list(self._keys.values())

    def __call__(self, keys: Sequence[Tensor]) -> list[Tensor]:
        # Copies, so that `f` may work in place.
        leaves = [
            x if at in self._keys or not isinstance(x, Tensor) else x.clone()
            for at, x in enumerate(self._leaves)
        ]
        for at, key in zip(self._keys, keys, strict=True):
            layout = torch.preserve_format if key is self._keys[at] else torch.contiguous_format
            leaves[at] = (key.movedim(0, self._dim) if self._dim else key).clone(
                memory_format=layout
            )
        arguments = self._arguments | pytree.unflatten(self._skeleton, leaves)
        args = [arguments.pop(position) for position in range(self._positional)]
        self._output = pytree.flatten(self._f(*args, **arguments))
        for at in range(len(self._output.leaves)):
            self._check_output(at, keys[0].shape[0])
        outputs = [y for y in self._output.leaves if isinstance(y, Tensor)]
        return [y.movedim(self._dim, 0) for y in outputs] if self._dim else outputs

    def result(self, outputs: list[Tensor]) -> Tree:
        """What `f` returned last, with `outputs` in place of its tensors."""
        if self._dim is None:
            shaped = (y.reshape((*self._shape, *y.shape[1:])) for y in outputs)
        else:
            shaped = (y.movedim(0, self._dim) for y in outputs)
        leaves = [next(shaped) if isinstance(y, Tensor) else y for y in self._output.leaves]
        return pytree.unflatten(self._output.skeleton, leaves)

    def _find(self, entry: int | str) -> int | str:
        """Where an argument was passed, which may be by name for a position and the reverse."""
        name = entry + self._positional if isinstance(entry, int) and entry < 0 else entry
        if name in self._arguments:
            return name
        for both in enumerate(_positional_names(self._f)):
            if entry in both and (passed := [name for name in both if name in self._arguments]):
                return passed[0]
        raise ValueError(
            f"argnums names argument {entry!r}, but the call has only {list(self._arguments)}; "
            "pass that argument, or take it out of argnums"
        )

    def _key(self, name: int | str) -> Tree:
        value = self._arguments[name]
        if _holds_tensor(value):
            return value
        if not _is_array(value):
            raise TypeError(
                f"argument {name!r} is in argnums and must hold a tensor, got {describe(value)}; "
                "take it out of argnums"
            )
        weights = list(self._f.parameters()) if isinstance(self._f, nn.Module) else []
        return as_tensor(value, f"argument {name!r}", device_of(self._arguments, weights))

    def _broadcast(self, tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        everyone = list(tensors.values())
        tensors = {at: x for at, x in tensors.items() if not _yields_dtype(x, everyone)}
        widest = max(tensors.values(), key=lambda x: x.ndim)  # A 0-d one may be on the CPU.
        fix = "that f is not elementwise in, or dim= to deduplicate rows"
        self._shape = [self._extent(tensors, dim, fix) for dim in range(-widest.ndim, 0)]
        return {at: x.expand(self._shape).flatten().to(widest.device) for at, x in tensors.items()}

    def _slices(self, tensors: dict[int, Tensor], dim: int) -> dict[int, Tensor]:
        tensors = {at: x for at, x in tensors.items() if x.ndim} or tensors  # Scalars are shared.
        for at, x in tensors.items():
            if not -x.ndim <= dim < x.ndim:
                resolve_dim(dim, x.ndim, of=f"{self._name(at)} (argnums can leave it out)")
        total = self._extent(tensors, dim, "that all slices share")
        return {at: x.movedim(dim, 0) for at, x in tensors.items() if x.shape[dim] == total}

    def _extent(self, tensors: dict[int, Tensor], dim: int, fix: str) -> int:
        """The size along `dim` to which `tensors` broadcast."""
        sizes = [x.shape[dim] for x in tensors.values() if -x.ndim <= dim and x.shape[dim] != 1]
        if any(size != sizes[0] for size in sizes):
            shapes = [f"{self._name(at)} has shape {tuple(x.shape)}" for at, x in tensors.items()]
            raise ValueError(
                f"the key tensors disagree in size along dim {dim}: {', '.join(shapes)}; use "
                f"argnums to leave out those {fix}"
            )
        return sizes[0] if sizes else 1

    def _check_output(self, position: int, total: int) -> None:
        y, dim = self._output.leaves[position], self._dim or 0
        if isinstance(y, Tensor) and -y.ndim <= dim < y.ndim and y.shape[dim] == total:
            return
        name = pytree.leaf_name("f's output", self._output.skeleton, position)
        if not isinstance(y, Tensor):
            how = "for a transformers model, pass use_cache=False"
            how = "convert it with torch.as_tensor" if hasattr(y, "__array__") else how
            raise TypeError(
                f"{name} is {describe(y)}, which dedup cannot copy to the duplicates; return "
                f"tensors only ({how})"
            )
        if total == 1 < len(self.keys[0]):
            raise NeedsAll("f drops a batch of one, as squeeze() does")
        raise ValueError(
            f"f was given {total} {self.unit}, but {name} has shape {tuple(y.shape)}, not {total} "
            f"along dim {dim}; f must return one result for each, so reduce outside dedup"
        )

    def _name(self, position: int) -> str:
        return f"argument {pytree.dotted(pytree.paths(self._skeleton)[position])}"


def _yields_dtype(x: Tensor, others: list[Tensor]) -> bool:
    """Whether `x` is a scalar that takes the dtype of another, but could widen it if broadcast."""
    alike = [y for y in others if y.ndim and is_inexact(y.dtype) == is_inexact(x.dtype)]
    return x.ndim == 0 and any(x.dtype != y.dtype and x.itemsize >= y.itemsize for y in alike)


def _holds_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in pytree.flatten(value).leaves)


def _is_array(value: Any) -> bool:
    """Whether `value` is a NumPy array or a nested list of numbers."""
    if isinstance(value, list):
        return all(isinstance(leaf, Number) for leaf in pytree.flatten(value).leaves)
    return hasattr(value, "__array__") and not isinstance(value, Number)


def _positional_names(f: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(f.forward if isinstance(f, nn.Module) else f).parameters
    except (TypeError, ValueError):  # a built-in
        return []
    return [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
