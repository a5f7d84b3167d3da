"""The distinct rows of a plain tensor by value, in sorted order, as `unique` wants them.

Hashing first removes the rows whose bits repeat, if that pays. Those that are left are sorted by
integer keys on which `0.0` and `-0.0` agree and NaN comes last.
"""

import math
from typing import Any

import torch
from torch import Tensor

from functx._core.dtypes import is_inexact
from functx._core.opaque import define_operator
from functx._dedup import groups
from functx._dedup.groups import Groups, as_words
from functx._dedup.rows import take_rows

_TORCH_SORTS = (torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float, torch.double)


def ordered_groups(rows: Tensor, equal_nan: bool, examples: Tensor | None = None) -> Groups:
    """Group `[N, ...]` by value, within the `examples` `[N]` if given, which are sorted by first.

    A member is the first occurrence wherever that shows, as between `0.0` and `-0.0`.
    """
    if examples is None and rows.ndim == 1 and is_small_for_torch(rows, equal_nan):
        values, inverse = torch.unique(rows, return_inverse=True)
        return Groups(first_occurrences(inverse, len(values)), inverse)
    prefix = [] if examples is None else [examples[:, None]]
    words = [*prefix, as_words(rows)]
    estimate = estimate_if_hashing_pays(words)
    if estimate is None:
        return _sorted_by_value(prefix, rows, equal_nan)

    def sorted_at(positions: Tensor) -> Groups:
        chosen = take_rows(rows, positions)
        return _sorted_by_value([x[positions] for x in prefix], chosen, equal_nan)

    members, inverse = groups.find_groups(
        words, estimate, lambda some: sorted_at(some).inverse.argsort()
    )
    lone = None if equal_nan else _has_nan(take_rows(rows, members))
    if lone is not None:  # Give each occurrence of those rows a group of its own.
        positions = lone.index_select(0, inverse).nonzero()[:, 0]
        kept = (~lone).cumsum(0) - 1
        members = torch.cat([members[~lone], positions])
        inverse = kept.index_select(0, inverse)
        inverse[positions] = torch.arange(len(members) - len(positions), len(members)).to(inverse)
    chosen, ranks = sorted_at(members)
    if not torch.equal(ranks, torch.arange(len(ranks), device=ranks.device)):
        for block in inverse.split(2**16):
            block.copy_(ranks.index_select(0, block))
    if len(chosen) < len(members):
        return Groups(first_occurrences(inverse, len(chosen)), inverse)
    return Groups(members[chosen], inverse)


def is_small_for_torch(x: Tensor, equal_nan: bool) -> bool:
    """Whether `torch.unique` groups the values of `x` as wanted, and sooner than anything else.

    On the CPU it sorts stably, so it keeps the first of `0.0` and `-0.0`, and puts NaNs last.
    """
    small = x.is_cpu and x.numel() < groups.HASH_FROM and x.dtype in _TORCH_SORTS
    return small and not (equal_nan and x.is_floating_point())


def estimate_if_hashing_pays(words: list[Tensor]) -> groups.Estimate | None:
    """None unless hashing leaves so few rows to sort that it is worth doing first."""
    if len(words[0]) < groups.HASH_FROM or not words[0].is_cpu:
        return None
    estimate = groups.estimate_repeats(words)
    return estimate if estimate.distinct <= max(len(words[0]) // 8, 2**14) else None


def first_occurrences(inverse: Tensor, count: int) -> Tensor:
    """Where along the last dim each of `count` groups first comes up, or -1."""
    dtype = torch.int32 if inverse.shape[-1] < 2**31 else torch.int64  # MPS has no int64 minimum.
    positions = torch.arange(inverse.shape[-1], dtype=dtype, device=inverse.device)
    found = positions.new_full((*inverse.shape[:-1], count), -1)
    found.scatter_reduce_(-1, inverse, positions.expand_as(inverse), "amin", include_self=False)
    return found.long()


def _sorted_by_value(prefix: list[Tensor], rows: Tensor, equal_nan: bool) -> Groups:
    words = [*prefix, _sort_keys(rows)]
    if not equal_nan and (nan := _has_nan(rows)) is not None:  # Their positions tell them apart.
        words.append((nan * torch.arange(len(nan), device=nan.device))[:, None])
    return groups.sorted_groups(words)


def _has_nan(rows: Tensor) -> Tensor | None:
    """Which rows hold a NaN, or None if none does."""
    if not is_inexact(rows.dtype):
        return None
    nan = rows.isnan()
    return nan.reshape(len(rows), -1).any(1) if nan.any() else None


def _sort_keys(rows: Tensor) -> Tensor:
    """`[N, k]` signed integers that compare as the values do."""
    if rows.is_complex():
        rows = torch.view_as_real(rows.masked_fill(rows.isnan(), complex(math.nan, math.nan)))
    if rows.dtype == torch.bool or rows.element_size() == 1:
        rows = rows.to(torch.float32 if rows.is_floating_point() else torch.int16)
    words = as_words(rows)
    limits = torch.iinfo(words.dtype)
    if not rows.is_floating_point():
        return words if rows.dtype.is_signed else words ^ limits.min
    # From sign and magnitude to two's complement.
    sign = words >> (limits.bits - 1)
    keys = (words & limits.max).bitwise_xor_(sign).sub_(sign)
    return keys.masked_fill_(rows.isnan().reshape(keys.shape), limits.max)


def _padded_groups(rows: Tensor, size: int, equal_nan: bool) -> tuple[Tensor, Tensor, Tensor]:
    """First occurrences `[B, size]`, inverse `[B, N]` and counts `[B, size]` of `[B, N, k]`.

    This is an operator, so that it runs per example under `vmap` and stays whole when compiled.
    """
    batch, total = rows.shape[:2]
    examples = (
        torch.arange(batch, device=rows.device).repeat_interleave(total) if batch > 1 else None
    )
    inverse = ordered_groups(rows.flatten(0, 1).squeeze(1), equal_nan, examples).inverse
    inverse, counts = inverse.view(batch, total), inverse.new_zeros(batch, size)
    if inverse.numel():
        inverse = inverse - inverse.amin(1, keepdim=True) if batch > 1 else inverse
        check_size(int(inverse.amax()) + 1, size)
    counts.scatter_add_(1, inverse, inverse.new_ones(()).expand(batch, total))
    return first_occurrences(inverse, size), inverse, counts


def check_size(found: int, size: int) -> None:
    """Refuse more distinct values than there is room for."""
    if found > size:
        raise ValueError(f"input has {found} distinct values, more than size={size}; raise size")


def _padded_shapes(rows: Tensor, size: int, equal_nan: bool) -> tuple[Tensor, ...]:
    batch, total = rows.shape[:2]
    return tuple([rows.new_empty(batch, n, dtype=torch.int64) for n in (size, total, size)])


def _padded_batch(_: Any, in_dims: tuple[int, ...], rows: Tensor, *rest: Any) -> tuple[Any, Any]:
    rows = rows.movedim(in_dims[0], 0)
    results = torch.ops.functx.padded_groups(rows.flatten(0, 1), *rest)
    return tuple([x.unflatten(0, rows.shape[:2]) for x in results]), (0, 0, 0)


define_operator(
    "padded_groups(Tensor rows, SymInt size, bool equal_nan) -> (Tensor, Tensor, Tensor)",
    _padded_groups,
    _padded_shapes,
    _padded_batch,
)
