"""Writing at tensors of indices.

Where a place is written twice, one value stays, but torch gives each of them the gradient. And
`vmap` gets such a write right only out of place: indexed dims that are not neighbours move to the
front of the selection, and `index_put_` does not move the dims of a batch of values to match.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from functx._portable.operators.reading import batched
from functx._portable.rules import differentiated, replaces, surrounds
from functx._torch.questions import is_plain
from functx._torch.running import in_transform
from functx._torch.watched import may_be_set
from functx._torch.wrappers import is_batched


def places_in(x: Tensor) -> Tensor:
    """The position of each entry in `x.flatten()`."""
    return torch.arange(x.numel(), device=x.device).view(x.shape)


def written(x: Tensor, places: Tensor, value: Any) -> Tensor:
    """`x` with `value` at the flat `places`. Of several values for one place, the last stays."""
    value = torch.as_tensor(value, dtype=x.dtype, device=x.device)
    while value.ndim > places.ndim and len(value) == 1:
        value = value[0]
    values, places, flat = value.expand(places.shape).flatten(), places.flatten(), x.flatten()
    if not (differentiated([values]) and _may_repeat(x, places)):
        return flat.scatter(0, places, values).view(x.shape)
    order = torch.arange(len(places), device=x.device)
    last = order.new_full(flat.shape, -1).scatter_reduce(0, places, order, "amax")
    return torch.where(last >= 0, values[last], flat).view(x.shape)


def _may_repeat(x: Tensor, places: Tensor) -> bool:
    places = places.flatten()
    order = torch.arange(len(places), device=x.device)
    kept = order.new_zeros(x.numel()).scatter(0, places, order).gather(0, places)
    return len(places) > 1 and may_be_set(kept != order)


def _is_array(i: Any) -> bool:
    return isinstance(i, Sequence) or getattr(i, "ndim", 0) > 0


def _parts(index: Any) -> Sequence[Any]:
    return index if isinstance(index, tuple | list) else (index,)


def _moves_dims(x: Tensor, index: Any, value: Any, *_: Any, **__: Any) -> bool:
    arrays = [at for at, i in enumerate(_parts(index)) if _is_array(i)]
    if not arrays or isinstance(value, int | float | complex):
        return False
    ids = [i for i in _parts(index) if isinstance(i, Tensor) and i.dtype != torch.bool]
    apart = arrays[-1] - arrays[0] >= len(arrays)
    return apart or (len(ids) > 0 if is_compiling() else any(is_batched(i) for i in ids))


def _transformed(_: Sequence[Tensor]) -> bool:
    """`jacfwd` batches the tangent of a tensor that is not batched itself."""
    return in_transform()


@surrounds("index_put_", when=_transformed, only=_moves_dims)
def _index_put_(_: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.copy_(torch.ops.aten.index_put(input, *args, **kwargs))


def _is_written_twice(x: Tensor, value: Any, read: Callable[[Tensor], Tensor]) -> bool:
    """`read` takes from a tensor like `x` the entries that the call writes."""
    is_moving = isinstance(value, Tensor) and is_plain(x) and differentiated([value])
    return is_moving and _may_repeat(x, read(places_in(x)))


def _lists_positions(index: Any) -> bool:
    """A mask or a slice names each place once."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(_is_array(i) and getattr(i, "dtype", None) != torch.bool for i in parts)


def _assigns_twice(x: Tensor, index: Any, value: Any) -> bool:
    return _lists_positions(index) and _is_written_twice(x, value, lambda places: places[index])


@replaces(Tensor.__setitem__, when=differentiated, only=_assigns_twice)
@replaces(Tensor.__setitem__, when=_transformed, only=_moves_dims)
def _assign(x: Tensor, index: Any, value: Any) -> None:
    x.copy_(written(x, places_in(x)[index], value))


def _puts_twice(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> bool:
    return not accumulate and _assigns_twice(input, _as_index(indices), values)


def _as_index(indices: Any) -> tuple[Any, ...]:
    return tuple([slice(None) if i is None else i for i in indices])


@replaces("index_put", when=differentiated, only=_puts_twice)
def _index_put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    return written(input, places_in(input)[_as_index(indices)], values)


def _scatters_twice(input: Tensor, dim: int, index: Tensor, src: Any, **reduce: Any) -> bool:
    return not reduce and _is_written_twice(input, src, lambda places: places.gather(dim, index))


@replaces("scatter", when=differentiated, only=_scatters_twice)
def _scatter(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    used = src[tuple([slice(size) for size in index.shape])] if src.ndim else src
    return written(input, places_in(input).gather(dim, index), used)


def _copies_twice(input: Tensor, dim: int, index: Tensor, source: Tensor) -> bool:
    return _is_written_twice(input, source, lambda places: places.index_select(dim, index))


def _at_a_batched_index(tensors: Sequence[Tensor]) -> bool:
    """The backward pass fills in place, which a second `vmap` over it cannot run."""
    return batched([x for x in tensors if x.dtype == torch.int64]) and differentiated(tensors)


@replaces("index_copy", when=_at_a_batched_index)
@replaces("index_copy", when=differentiated, only=_copies_twice)
def _index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return written(input, places_in(input).index_select(dim, index), source)


@replaces(Tensor.index_copy_, when=batched)
def _index_copy_(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return input.copy_(_index_copy(input, dim, index, source))


def _puts_flat_twice(input: Tensor, index: Tensor, source: Tensor, adds: bool = False) -> bool:
    return not adds and _is_written_twice(input, source, lambda places: places.flatten()[index])


@replaces("put", when=differentiated, only=_puts_flat_twice)
def _put(input: Tensor, index: Tensor, source: Tensor, adds: bool = False) -> Tensor:
    return written(input, places_in(input).flatten()[index], source.reshape(index.shape))
