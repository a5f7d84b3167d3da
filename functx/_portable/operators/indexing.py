"""Indexing by a batched integer, slice or mask, which torch would read into Python.

Each becomes a gather. The samples need agree only on the shape of the result.
"""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functx._core.agreement import agreed
from functx._core.dtypes import is_integer
from functx._effects.writes import written_by
from functx._portable.followers import Follower, follows
from functx._portable.operators.assignments import places_in, written
from functx._portable.operators.reading import true_positions
from functx._portable.rules import always, replaces
from functx._torch.calls import CallHandler, map_tensors, tensors_in
from functx._torch.questions import can_read_values
from functx._torch.running import in_transform
from functx._torch.wrappers import is_batched, storage_id

_PLAIN = (int, type(None), type(...))


def _parts(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _is_mask(i: Any) -> bool:
    return isinstance(i, Tensor) and i.dtype == torch.bool


def _is_position(i: Any) -> bool:
    return isinstance(i, Tensor) and i.ndim == 0 and is_integer(i.dtype) and i.dtype != torch.uint8


def _is_read(i: Any) -> bool:
    """Whether torch would read a batched value for this part of an index."""
    if isinstance(i, slice):
        return any(is_batched(x) and can_read_values(x) for x in tensors_in(i))
    return (_is_position(i) or (_is_mask(i) and can_read_values(i))) and is_batched(i)


def _reads_a_batch(x: Tensor, index: Any, value: Any = None) -> bool:
    if type(index) in _PLAIN or torch.compiler.is_compiling() or not in_transform():
        return False
    return any(map(_is_read, _parts(index)))


def _dims_taken(i: Any) -> int:
    if i is None or i is ... or isinstance(i, bool):
        return 0
    if isinstance(i, slice | int):
        return 1
    i = i if isinstance(i, Tensor) or tensors_in(i) else torch.as_tensor(i)
    return i.ndim if _is_mask(i) else 1


@replaces(Tensor.__getitem__, when=always, only=_reads_a_batch)
def _getitem(x: Tensor, index: Any) -> Tensor:
    parts, dim = _parts(index), 0
    taken = [_dims_taken(i) for i in parts]
    if sum(taken) > x.ndim:
        raise IndexError(f"too many indices for a tensor of shape {tuple(x.shape)}")
    rest: list[Any] = []
    for i, count in zip(parts, taken, strict=True):
        if not _is_read(i):
            rest.append(i)
        elif isinstance(i, slice):
            x = _take(x, dim, _positions_of_slice(i, x.shape[dim]))
            rest.append(slice(None))
        elif _is_position(i):
            x = _take(x, dim, i.long()[None])
            rest.append(0)
        else:
            _check_mask(i, x, dim)
            rest += true_positions(i) if count else [bool(agreed(i))]
        dim += x.ndim - sum(taken) if i is ... else count
    return x[tuple(rest)]


def _take(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    """A batched `index_select` would save `x`, and so forbid a later write to it."""
    at = positions.to(x.device)
    return x.movedim(dim, 0)[at].movedim(0, dim) if dim else x[at]


def _check_mask(mask: Tensor, x: Tensor, dim: int) -> None:
    if mask.shape != x.shape[dim : dim + mask.ndim]:
        raise IndexError(
            f"a mask of shape {tuple(mask.shape)} does not fit a tensor of shape "
            f"{tuple(x.shape)} from dim {dim} on"
        )


def _positions_of_slice(i: slice, size: int) -> Tensor:
    given = tensors_in(i)
    if not all(is_integer(x.dtype) and x.numel() == 1 for x in given):
        raise TypeError("the bounds of a slice must be integers; convert them with .long()")

    def bound(value: Any, default: int) -> Tensor:
        value = torch.as_tensor(default if value is None else value, device=given[0].device)
        value = value.long().reshape(())
        return torch.where(value < 0, value + size, value).clamp(0, size)

    step = int(agreed(i.step) if isinstance(i.step, Tensor) else 1 if i.step is None else i.step)
    if step <= 0:
        raise ValueError(f"the step of a slice must be positive, got {step}")
    start, stop = bound(i.start, 0), bound(i.stop, size)
    span = (stop - start).clamp(min=0)
    length = int(agreed(span if step == 1 else (span + step - 1) // step))
    # Samples that have left the run may reach past the end.
    return (start + torch.arange(0, step * length, step, device=start.device)).clamp(max=size - 1)


@replaces(Tensor.__setitem__, when=always, only=_reads_a_batch)
def _setitem(x: Tensor, index: Any, value: Any) -> None:
    value = torch.as_tensor(value, dtype=x.dtype, device=x.device)
    if _is_mask(index) and value.ndim <= x.ndim - index.ndim:  # Any count will do.
        _check_mask(index, x, 0)
        mask = index.to(x.device).reshape((*index.shape, *[1] * (x.ndim - index.ndim)))
        x.copy_(torch.where(mask, value, x))
        return
    x.copy_(written(x, _getitem(places_in(x), index), value))


class _Copy(NamedTuple):
    """A gather that stands for the view `base[index]`."""

    tensor: weakref.ref[Tensor]
    id: int | None
    base: Tensor
    at: Any


@follows(Tensor.__getitem__)
class Views(Follower):
    """Repeats a write to `x[i]` on `x`, and the reverse, since one sample's `x[i]` is a view."""

    def __init__(self) -> None:
        self.copies = weakref.WeakKeyDictionary[Any, _Copy]()  # by storage, while that lives

    @staticmethod
    def starts_at(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return _reads_a_batch(*args) and all(
            isinstance(i, (slice, *_PLAIN)) or _is_position(i) for i in _parts(args[1])
        )

    def run(
        self, proceed: CallHandler, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        result = proceed(func, args, kwargs)
        if func is Tensor.__getitem__ and self.starts_at(func, args, kwargs):
            at = map_tensors(torch.clone, args[1])
            copy = _Copy(weakref.ref(result), storage_id(result), args[0], at)
            self.copies[torch.func.debug_unwrap(result).untyped_storage()] = copy
        for x in written_by(func, args, kwargs):
            self._spread(storage_id(x), None)
        return result

    def bases_of(self, x: Tensor) -> Iterator[Tensor]:
        """The tensors on which a write to `x` will be repeated."""
        for copy in list(self.copies.values()):
            if copy.id == storage_id(x):
                yield from (copy.base, *self.bases_of(copy.base))

    def _spread(self, storage: int | None, source: _Copy | None) -> None:
        for copy in list(self.copies.values()):
            if copy is source or storage not in (copy.id, storage_id(copy.base)):
                continue
            if (part := copy.tensor()) is None:
                raise ValueError(
                    "f writes to x or to x[i] for a batched i, while it holds a view of x[i], "
                    "which is a copy under vmap; keep x[i] in a variable, or clone it"
                )
            if storage == copy.id:
                _setitem(copy.base, copy.at, part)
                self._spread(storage_id(copy.base), copy)
            else:
                part.copy_(_getitem(copy.base, copy.at))
                self._spread(copy.id, copy)
