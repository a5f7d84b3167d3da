"""Which entries of one tensor a mask selects.

Every form of mask becomes the same thing: an int64 tensor of positions in the flattened tensor,
shaped like `x[..., *mask]`. That is arithmetic on the mask alone, so it works when `vmap` batches
the mask, and costs as much as what is selected.
"""

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor

from functx._core.checks import as_indices, as_int, as_tensor, describe
from functx._core.dtypes import is_inexact
from functx._core.eager import uncompiled
from functx._core.guards import checked
from functx._torch.questions import can_read_values
from functx._torch.running import outside_transforms
from functx._torch.wrappers import is_batched, whole_batch

# One of the things between the commas of `x[..., a, b, c]`.
Part: TypeAlias = Any


def positions_of(x: Tensor, parts: tuple[Part, ...], name: str, of: str) -> Tensor:
    """`arange(x.numel()).view(x.shape)[..., *parts]`. Errors call the two `name` and `of`."""
    parsed = [parse(part, name) for part in parts]
    covered = sum([_dims_covered(part) for part in parsed])
    if covered > x.ndim:
        fix = "a tuple has one entry per dim; use a list for several indices along the last dim"
        raise IndexError(
            f"{name} indexes {covered} dims, but {of} has shape {tuple(x.shape)}; "
            + (fix if len(parts) > 1 else "give it no more dims than that, or pass None")
        )

    # A position is a sum of one term for each dim. Each slice's term gets a dim of the result,
    # while those of all index arrays broadcast together, as in torch's indexing.
    terms: list[Tensor] = []
    arrays: list[tuple[int, Tensor]] = []  # with the number of slices before each
    scalars: list[Tensor] = []
    dim = 0
    for part in [*[slice(None)] * (x.ndim - covered), *parsed]:
        end = dim + _dims_covered(part)
        stride = math.prod(list(x.shape[end:]))
        if part is None:
            term = torch.zeros(1, dtype=torch.int64, device=x.device)
        elif isinstance(part, slice):
            term = _sliced(part, x.shape[dim], x.device)
        elif _is_boolean(part):
            term = _true_positions(part, tuple(x.shape[dim:end]), name, of).to(x.device)
        else:
            term = _wrapped_indices(part, x.shape, dim, name, of).to(x.device)
        term = term if stride == 1 else term * stride
        if part is None or isinstance(part, slice):
            terms.append(term)
        elif term.ndim:
            arrays.append((len(terms), term))
        else:
            scalars.append(term)
        dim = end
    if arrays:
        adjacent = arrays[0][0] == arrays[-1][0]
        terms.insert(arrays[0][0] if adjacent else 0, _joined([a for _, a in arrays], name))

    positions, *rest = [*scalars, *terms]
    for term in rest:
        positions = positions.reshape((*positions.shape, *[1] * term.ndim)) + term
    return positions


def take(x: Tensor, positions: Tensor | None) -> Tensor:
    """`x.take(positions)`, which has no batching rule. `None` takes all of `x`."""
    if positions is None:
        return x
    taken = _flat(x).gather(0, _flat(positions))
    return taken if positions.ndim == 1 else taken.reshape(positions.shape)


def _flat(x: Tensor) -> Tensor:
    return x if x.ndim == 1 else x.flatten()


def parse(part: Part, name: str) -> Tensor | slice | range | list[bool] | None:
    """`part` with its type checked. Booleans in a list stay there, for the compiler to count."""
    if part is None or isinstance(part, range):  # A range may be too long to list.
        return part
    if part is ...:
        raise IndexError(
            f"{name} holds a ... after its first entry, but it always applies to the last dims; "
            "write slice(None) for each dim to keep"
        )
    if isinstance(part, slice):
        bounds = [part.start, part.stop, part.step]
        bounds = [None if b is None else as_int(b, f"each bound of {name}") for b in bounds]
        if bounds[2] == 0:
            raise ValueError(f"{name} is {part}, whose step is 0; use another step")
        return slice(*bounds)
    if isinstance(part, list) and part and all(isinstance(item, bool) for item in part):
        return part
    values = as_tensor(part, name)
    if values.dtype == torch.bool:
        return values
    untyped = isinstance(part, list | tuple) and values.numel() == 0  # `[]` converts to float
    if values.dtype == torch.uint8 or (is_inexact(values.dtype) and not untyped):
        raise TypeError(
            f"{name} must hold booleans or indices, got {describe(values)}; "
            "convert it with .bool() if it flags entries, or with .long() if it lists them"
        )
    return values.long() if untyped else as_indices(values, name)


def _sliced(part: slice, extent: int, device: torch.device) -> Tensor:
    """`range(extent)[part]`. torch takes no negative step, and 2.11 cannot trace `.indices`."""
    everything = torch.arange(extent, device=device)
    if part.step is None or part.step > 0:
        return everything[part]
    start, stop = (None if end is None else -1 - end for end in (part.start, part.stop))
    return everything.flip(0)[start : stop : -part.step]


def _is_boolean(part: Tensor | range | list[bool]) -> bool:
    return part.dtype == torch.bool if isinstance(part, Tensor) else isinstance(part, list)


def _dims_covered(part: Tensor | slice | range | list[bool] | None) -> int:
    if part is None:
        return 0
    return part.ndim if isinstance(part, Tensor) and _is_boolean(part) else 1


def _joined(arrays: list[Tensor], name: str) -> Tensor:
    shapes = [tuple(array.shape) for array in arrays]
    for dim in range(1, max([len(shape) for shape in shapes]) + 1):
        sizes = [shape[-dim] for shape in shapes if len(shape) >= dim and shape[-dim] != 1]
        if any(size != sizes[0] for size in sizes):
            raise IndexError(
                f"the entries of {name} select shapes {shapes}, which do not broadcast; they are "
                "paired up as in x[rows, columns], so write rows[:, None] for every combination"
            )
    return sum(arrays[1:], arrays[0])


def _wrapped_indices(indices: Any, shape: torch.Size, dim: int, name: str, of: str) -> Tensor:
    """`indices` along `dim`, checked, with the negative ones counted from the end."""
    size = shape[dim]
    if isinstance(indices, range):  # One that is too long has a bad index among these.
        is_long = len(indices) > 2 * size  # The compiler cannot slice at a symbolic size.
        indices = as_tensor(indices[: 2 * size + 1] if is_long else indices, name)
    fits_as_flags = indices.ndim > 0 and (
        (size > 2 and indices.shape[-1] == size)
        or (indices.numel() > 2 and indices.shape == shape[: dim + 1][-indices.ndim :])
    )
    if not fits_as_flags and _all_within(indices, size):
        return indices
    name, of = (text.replace("{", "{{").replace("}", "}}") for text in (name, of))
    if fits_as_flags and indices.numel() > 0:
        flags = ((indices == 0) | (indices == 1)).all()
        message = (
            f"{name} holds only 0 and 1 and is as long as the dim of {of} that it indexes, so it "
            "is ambiguous; use .bool() if it flags entries, or subtract {0} if it lists indices"
        )
        indices = checked(indices, flags, flags, message, [size])
    message = (
        f"{name} holds the index {{value}}, but dim {dim} of {of} has size {{0}}; "
        "use indices from -{0} up to but not including {0}"
    )
    outside = (indices < -size) | (indices >= size)
    indices = checked(indices, outside, indices, message, [size], "IndexError")
    return torch.where(indices < 0, indices + size, indices)


def _all_within(indices: Tensor, size: int) -> bool:
    """Whether `indices` are seen to be in `range(size)`, in every example."""
    if not can_read_values(indices) or (everywhere := whole_batch(indices)).numel() == 0:
        return False
    with outside_transforms():
        low, high = torch.stack(everywhere.aminmax()).tolist()
    return low >= 0 and high < size


def _true_positions(flags: Any, shape: tuple[int, ...], name: str, of: str) -> Tensor:
    """Where the flattened `flags` are true."""
    received = (len(flags),) if isinstance(flags, list) else tuple(flags.shape)
    if received != shape:
        raise IndexError(
            f"{name} holds booleans of shape {received} for dims of {of} of shape {shape}; "
            "give one boolean for each entry, or pass indices"
        )
    if isinstance(flags, list):
        return torch.tensor([at for at, flag in enumerate(flags) if flag], dtype=torch.int64)
    # How many there are is a shape, which the compiler must not guess.
    return uncompiled(_nonzero)(flags.flatten(), name)


def _nonzero(flags: Tensor, name: str) -> Tensor:
    if not is_batched(flags):
        return flags.nonzero()[:, 0]
    everywhere = whole_batch(flags)
    with outside_transforms():
        counts = everywhere.sum(-1).unique().tolist() or [0]
    if len(counts) > 1:
        raise ValueError(
            f"under vmap, a boolean {name} must select equally many entries in every example, got "
            f"from {counts[0]} to {counts[-1]}; pass indices padded to one length, or group the "
            "examples by count"
        )
    return torch.searchsorted(flags.cumsum(0), _ranks(flags, counts[0]))


def _ranks(flags: Tensor, count: int) -> Tensor:
    """1 to `count`, batched like `flags`: `searchsorted` warns if it has to expand them."""
    return flags.new_ones(count).cumsum(0)
