"""From a caller's ids and dtype to checked segments and a working type."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from functx._core.checks import as_int, check_dtype
from functx._core.dtypes import accumulation_dtype, cast, is_inexact
from functx._core.eager import uncompiled
from functx._core.memory import check_fits
from functx._core.opaque import compiles_for_autograd
from functx._segments.segments import Segments
from functx._torch.questions import can_read_values, only_autograd
from functx._torch.running import outside_transforms
from functx._torch.wrappers import whole_batch

UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


class Names(NamedTuple):
    """What a public function calls its ids and its number of segments, and says of a bad id."""

    ids: str
    size: str
    complaint: str


def names_for(ids: str, size: str) -> Names:
    complaint = (
        f"{ids} holds the id {{value}}, which is outside range({{0}}); ids must be at least 0 and "
        f"below {size}, or equal to ignore_index"
    )
    return Names(ids, size, complaint)


def partition(
    data: Tensor,
    ids: Tensor,
    dim: int,
    size: int | None,
    ignore_index: int | None,
    names: Names,
    minimum: int = 0,
) -> tuple[Segments, Tensor | None]:
    """The segments of `ids`, and where they are ignored.

    The second is None if no entry is ignored. Otherwise the ignored entries form one extra segment,
    the last, which the caller drops.
    """
    size = None if size is None else as_int(size, names.size, minimum=0)
    ignore_index = None if ignore_index is None else as_int(ignore_index, "ignore_index")
    eager = only_autograd(data) and not torch.jit.is_tracing()
    by_rules = eager or compiles_for_autograd(data)
    readable = eager or can_read_values()
    # torch's scatter raises for a bad id on the CPU, which spares a pass over the ids.
    scatter_checks = (readable or by_rules) and data.is_cpu and data.numel() > 0
    if size and ignore_index is None and scatter_checks:
        if readable and not (eager and size <= data.shape[dim]):
            _check_result_fits(data, ids, dim, size, f"{names.size} is {size}", names)
        return Segments(ids, size, dim, names.complaint, by_rules), None

    if size is not None and (ids.is_meta or not readable):
        valid, ignoring = False, ignore_index is not None
    else:
        read = _read if eager else uncompiled(_read)
        size, valid, ignoring = read(data, ids, dim, size, ignore_index, names, minimum, eager)
    segments = Segments(ids, size, dim, names.complaint, by_rules)
    ignored = ids.eq(ignore_index) if ignoring and ignore_index is not None else None
    if not valid:
        bad = (ids < 0) | (ids >= size)
        ids = segments.checked(bad if ignored is None else bad & ~ignored)
    if ignored is not None:
        ids, size = torch.where(ignored, size, ids), size + 1
    return Segments(ids, size, *segments[2:]), ignored


def sum_dtype(given: torch.dtype, dtype: torch.dtype | None) -> torch.dtype:
    """The type of `torch.sum(x, dtype=dtype)` for an `x` of the `given` type."""
    check_dtype(dtype)
    if dtype is None:
        return given if is_inexact(given) else torch.int64
    if given.is_complex and not dtype.is_complex:
        raise TypeError(
            f"dtype={dtype} would drop the imaginary part of {given} values; "
            "use a complex dtype, or pass their .real"
        )
    return dtype


def _read(
    data: Tensor,
    ids: Tensor,
    dim: int,
    size: int | None,
    ignore_index: int | None,
    names: Names,
    minimum: int,
    eager: bool,
) -> tuple[int, bool, bool]:
    """The number of segments, whether all ids are in range, and whether any may be ignored."""
    if eager and not ids.is_meta:
        low, high, ignoring = _span(ids, ignore_index)
    else:
        try:
            all_ids = whole_batch(ids)
            with outside_transforms():
                low, high, ignoring = _span(all_ids, ignore_index)
        except RuntimeError as error:
            if can_read_values(ids):  # Some tracers have real values too, and only a try tells.
                raise
            raise ValueError(
                f"{names.ids} has no values to read while it is traced or on the meta device, so "
                f"the size of the result is unknown; pass {names.size}"
            ) from error
    wanted = max(high + 1, minimum) if size is None else size
    if not (eager and wanted <= data.shape[dim]):
        cause = f"{'minlength' if size is None else names.size} is {wanted}"
        cause = f"{names.ids} holds the id {high}" if size is None and wanted > minimum else cause
        _check_result_fits(data, ids, dim, wanted, cause, names)
    return wanted, low >= 0 and high < wanted, ignoring


def _span(ids: Tensor, ignore_index: int | None) -> tuple[int, int, bool]:
    """The least and the greatest id that is not ignored, and whether any may be."""
    if ids.numel() == 0:
        return 0, -1, False
    least, greatest = ids.aminmax()
    low, high = int(least), int(greatest)
    if ignore_index is None or not low <= ignore_index <= high:
        return low, high, False
    if low == high:
        return 0, -1, True
    if ignore_index == low:
        low = int(ids.where(ids != low, high).min())
    elif ignore_index == high:
        high = int(ids.where(ids != high, low).max())
    return low, high, True


def _check_result_fits(
    data: Tensor, ids: Tensor, dim: int, size: int, cause: str, names: Names
) -> None:
    needed = size * math.prod(data.shape[:dim] + data.shape[dim + 1 :]) * data.element_size()
    fix = (
        f"renumber the ids from 0, or pass a smaller {names.size} and mark the other entries with "
        "ignore_index"
    )
    check_fits(needed, data.device, f"{cause}, so the result", fix, [ids, data])


def widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` rounded to `dtype`, in a type that torch can scatter, and wide enough to sum in."""
    return cast(cast(x, dtype), torch.int64 if dtype in UNSIGNED else accumulation_dtype(dtype))
