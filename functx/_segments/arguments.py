"""From a caller's ids and dtype to checked segments and a working type."""

import math

import torch
from torch import Tensor

from functx._core.agreement import agreed, is_arbitrated
from functx._core.checks import as_int, check_dtype
from functx._core.dtypes import accumulation_dtype, cast, is_inexact
from functx._core.eager import uncompiled
from functx._core.memory import check_fits
from functx._core.opaque import compiles_for_autograd
from functx._segments.segments import Names, Segments, largest
from functx._torch.questions import can_read_values, only_autograd

UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def partition(
    x: Tensor,
    ids: Tensor,
    dim: int,
    size: int | None,
    ignore: int | None,
    names: Names,
    least: int | None,
) -> tuple[Segments, Tensor | None]:
    """The segments of `ids`, `size` of them or else at `least` so many, and where ids are ignored.

    `least` is None where the result does not show how many there are.
    Unless the second is None, the ignored entries form one more segment, which the caller drops.
    """
    size = None if size is None else as_int(size, names[1], minimum=0)
    ignore = None if ignore is None else as_int(ignore, "ignore_index")
    ignored = ids == ignore if ignore is not None and -(2**63) <= ignore < 2**63 else None
    eager = only_autograd(x)
    by_rules, readable = eager or compiles_for_autograd(x), eager or can_read_values()
    if size is None or (readable and (not eager or size > x.shape[dim])):
        kept = ids if ignored is None or size is not None else ids.masked_fill(ignored, -1)
        size = (_size if eager else uncompiled(_size))(x, kept, dim, size, names, least, eager)
    segments = Segments(ids, size, dim, by_rules, names)
    if ignored is not None and not (eager and ids.is_cpu and not ignored.any()):
        ids = torch.where(ignored, size, segments.checked(unless=ignored))
        return Segments(ids, size + 1, dim, by_rules, names), ignored
    if (readable or by_rules) and x.is_cpu and size > 0 and x.numel() > 0:
        return segments, None  # torch's scatter raises for a bad id, which spares a pass over them.
    return Segments(segments.checked(), size, dim, by_rules, names), None


def _size(
    x: Tensor,
    ids: Tensor,
    dim: int,
    given: int | None,
    names: Names,
    least: int | None,
    eager: bool,
) -> int:
    """The number of segments, unless their result could not be held."""
    if given is None and least is not None and not eager and ids.numel() and is_arbitrated(ids):
        ids = agreed(ids.max().clamp_min(least - 1))  # Each sample has its own size, as in a loop.
    least = least or 0
    try:
        size = max(largest(ids, eager) + 1, least) if given is None else given
    except RuntimeError as error:
        if can_read_values(ids):  # Some tracers have real values too, and only a try tells.
            raise
        raise ValueError(
            f"{names[0]} has no values to read while it is traced or on the meta device, so the "
            f"size of the result is unknown; pass {names[1]}"
        ) from error
    if not eager or size > x.shape[dim]:
        cause = f"{names[0]} holds the id {size - 1}" if size > least else f"minlength is {size}"
        cause = cause if given is None else f"{names[1]} is {size}"
        needed = size * math.prod(x.shape[:dim] + x.shape[dim + 1 :]) * x.element_size()
        fix = f"renumber the ids from 0, or pass a smaller {names[1]} and use ignore_index"
        check_fits(needed, x.device, f"{cause}, so the result", fix, [ids, x])
    return size


def sum_dtype(given: torch.dtype, dtype: torch.dtype | None) -> torch.dtype:
    """The type of `torch.sum(x, dtype=dtype)` for an `x` of the `given` type."""
    if dtype is None:
        return given if is_inexact(given) else torch.int64
    check_dtype(dtype)
    if given.is_complex and not dtype.is_complex:
        raise TypeError(
            f"dtype={dtype} would drop the imaginary part of {given} values; "
            "use a complex dtype, or pass their .real"
        )
    return dtype


def widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` rounded to `dtype`, in a type that torch can scatter, and wide enough to sum in."""
    return cast(cast(x, dtype), torch.int64 if dtype in UNSIGNED else accumulation_dtype(dtype))
