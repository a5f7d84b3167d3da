"""From a caller's ids and dtype to checked segments and a working type."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from functx._core.checks import as_int, check_dtype, is_inexact
from functx._core.eager import uncompiled
from functx._core.guards import checked
from functx._core.memory import check_fits
from functx._segments.segments import Segments
from functx._torch.running import is_traced, outside_transforms
from functx._torch.wrappers import whole_batch


class Names(NamedTuple):
    """What a public function calls its ids and its number of segments."""

    ids: str
    size: str


def partition(
    data: Tensor,
    ids: Tensor,
    dim: int,
    size: int | None,
    ignore_index: int | None,
    names: Names,
    minimum: int = 0,
) -> tuple[Segments, Tensor | None]:
    """Check `ids`, and return their segments and where they are ignored.

    The second is None if no entry is ignored. Otherwise the ignored entries form one extra segment,
    the last, which the caller drops.
    """
    size = None if size is None else as_int(size, names.size, minimum=0)
    ignore_index = None if ignore_index is None else as_int(ignore_index, "ignore_index")
    if size is not None and (is_traced() or ids.is_meta):
        valid, ignoring = False, ignore_index is not None
    else:
        size, valid, ignoring = uncompiled(_read)(
            data, ids, dim, size, ignore_index, names, minimum
        )
    ignored = ids.eq(ignore_index) if ignoring and ignore_index is not None else None
    if not valid:
        bad = (ids < 0) | (ids >= size)
        message = (
            f"{names.ids} holds the id {{value}}, which is outside range({{0}}); ids must be at "
            f"least 0 and below {names.size}, or equal to ignore_index"
        )
        bad = bad if ignored is None else bad & ~ignored
        ids = checked(ids, bad, ids, message, [size], "IndexError")
    if ignored is None:
        return Segments(ids, size, dim), None
    return Segments(torch.where(ignored, size, ids), size + 1, dim), ignored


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
) -> tuple[int, bool, bool]:
    """The number of segments, whether all ids are in range, and whether any may be ignored."""
    all_ids, all_data = whole_batch(ids), whole_batch(data)
    with outside_transforms():
        try:
            low, high = _span(all_ids)
        except RuntimeError as error:
            if not (is_traced() or ids.is_meta):
                raise
            raise ValueError(
                f"{names.ids} has no values to read while it is traced or on the meta device, so "
                f"the size of the result is unknown; pass {names.size}"
            ) from error
        ignoring = ignore_index is not None and low <= ignore_index <= high
        if ignoring and ignore_index in (low, high):
            inner = all_ids != ignore_index
            if ignore_index == low:
                low = int(all_ids.where(inner, high).min())
            else:
                high = int(all_ids.where(inner, low).max())
            if low == high == ignore_index:
                low, high = 0, -1
    wanted = max(high + 1, minimum) if size is None else size

    examples = max(
        math.prod(x.shape[: x.ndim - y.ndim]) for x, y in ((all_ids, ids), (all_data, data))
    )
    others = math.prod(extent for d, extent in enumerate(data.shape) if d != dim)
    cause = (
        f"{names.ids} holds the id {high}"
        if size is None and wanted > minimum
        else f"{'minlength' if size is None else names.size} is {wanted}"
    )
    fix = (
        f"renumber the ids from 0, or pass a smaller {names.size} and mark the other entries with "
        "ignore_index"
    )
    needed = wanted * examples * others * data.element_size()
    check_fits(needed, data.device, f"{cause}, so the result", fix)
    return wanted, low >= 0 and high < wanted, ignoring


def _span(ids: Tensor) -> tuple[int, int]:
    if ids.numel() == 0:
        return 0, -1
    low, high = ids.aminmax()
    return int(low), int(high)
