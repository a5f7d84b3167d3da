"""Reductions and softmax over the entries that share an id."""

import math
from numbers import Real

import torch
from torch import Tensor

from functx._core.checks import TensorLike, as_indices, as_tensor, describe, resolve_dim
from functx._core.dtypes import cast, is_inexact
from functx._core.filling import as_fill_value
from functx._segments import exponentials, extrema, moments
from functx._segments.arguments import UNSIGNED, partition, sum_dtype, widened
from functx._segments.product import product
from functx._segments.segments import Segments
from functx._segments.sums import lengths, summed

_NAMES = ("ids", "num_segments")
_REDUCTIONS = ("sum", "mean", "prod", "max", "min", "logsumexp", "var", "std", "argmax", "argmin")
_ORDERINGS = ("max", "min", "argmax", "argmin")
_TOP_BIT = -(2**63)  # With it flipped, the bits of unsigned numbers have their order as int64.


def segment_reduce(
    data: TensorLike,
    /,
    ids: TensorLike,
    reduce: str = "sum",
    num_segments: int | None = None,
    *,
    dim: int = 0,
    ignore_index: int | None = None,
    fill_value: complex | None = None,
    correction: float = 1,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Reduce the entries of `data` that share an id.

    Segment `i` is torch's own reduction of `data[ids == i]` along `dim`, in value and derivative.
    `"max"` and `"min"` are `amax` and `amin`, so ties share the gradient. `"argmax"` and `"argmin"`
    give the first such position in `data`. No NaN reaches a gradient from a segment that is empty,
    too short for `correction`, constant, or all `-inf`.

    Examples:
        >>> data, ids = torch.tensor([1.0, 5.0, 3.0]), [0, 2, 0]
        >>> segment_reduce(data, ids, "mean")
        tensor([2., 0., 5.])
        >>> segment_reduce(data, ids, "argmax")
        tensor([ 2, -1,  1])

    Args:
        data: The values.
        ids: Integers in any order, either 1-D along `dim` or shaped like `data`.
        reduce: One of `sum mean prod max min logsumexp var std argmax argmin`.
        num_segments: The extent of the result along `dim`. By default it is the largest id of the
            whole batch, one of torch's `vmap` included, plus one.
        dim: The dim of `data` to reduce.
        ignore_index: An id whose entries are left out.
        fill_value: The number for a segment that is empty or too short. By default it is 0 (sum,
            mean, var, std), 1 (prod), `-inf` (max, logsumexp), `inf` (min), the dtype's limit for
            integers, or -1 (argmax, argmin).
        correction: What `"var"` and `"std"` subtract from a segment's length.
        dtype: The type to reduce in and return, as in `torch.sum`. Positions are always int64.

    Raises:
        TypeError: If the ids are not integers, or the reduction is not defined for the dtype.
        IndexError: If `dim`, or an id other than `ignore_index`, is out of range.
        ValueError: If `reduce` is unknown, `ids` has the wrong shape, the result cannot hold
            `fill_value`, or it would not fit in the device's memory.
    """
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {_REDUCTIONS}, got {describe(reduce)}")
    if not isinstance(correction, (int, float, Real)):
        raise TypeError(f"correction must be a number such as 0 or 1, got {describe(correction)}")
    if not -math.inf < correction < math.inf:
        raise ValueError(f"correction must be finite, got {correction}")
    data, ids, dim = _aligned_arguments(data, ids, dim, dtype)
    dtype = _working_dtype(data.dtype, reduce, dtype)
    x = widened(data, dtype)
    segments, ignored = partition(x, ids, dim, num_segments, ignore_index, _NAMES, 0)
    if ignored is not None and reduce not in ("sum", "mean"):  # An ignored NaN must get gradient 0.
        x = x.masked_fill(segments.aligned(ignored, x.ndim), 0)

    result = _reduced(x, segments, reduce, correction, dtype in UNSIGNED)
    dtype = result.dtype if reduce.startswith("arg") or dtype.is_complex else dtype
    if fill_value is not None:
        fill = as_fill_value(fill_value, dtype, "use another value, or dtype=")
        least = correction if reduce in ("var", "std") else 0
        empty = moments.too_short(lengths(segments, x.ndim), least)
        result = torch.where(empty, result.new_full((), fill, dtype=dtype).to(result.dtype), result)
    result = cast(result, dtype)
    return result if ignored is None else result.narrow(dim, 0, segments.size - 1).contiguous()


def segment_softmax(
    data: TensorLike,
    /,
    ids: TensorLike,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    ignore_index: int | None = None,
) -> Tensor:
    """Normalise the entries of `data` that share an id, so that they sum to one.

    The entries where `ids == i` become `data[ids == i].softmax(dim)`. Ignored entries, and those of
    a segment that is all `-inf`, become 0. Arguments and errors are those of `segment_reduce`.

    Examples:
        >>> segment_softmax(torch.tensor([1.0, 7.0, 1.0]), [0, 1, 0])
        tensor([0.5000, 1.0000, 0.5000])
    """
    data = as_tensor(data, "data")
    if not data.is_floating_point():
        raise TypeError(
            f"data must be floating point, got {describe(data)}; convert it with .float()"
        )
    x, ids, dim = _aligned_arguments(widened(data, data.dtype), ids, dim)
    segments, ignored = partition(x, ids, dim, num_segments, ignore_index, _NAMES, None)
    if ignored is not None:
        x = x.masked_fill(segments.aligned(ignored, x.ndim), -math.inf)
    y = exponentials.softmax(x, segments)
    return cast(y if data.ndim else y.squeeze(0), data.dtype)


def _reduced(
    x: Tensor, segments: Segments, reduce: str, correction: float, unsigned: bool
) -> Tensor:
    if reduce in _ORDERINGS:
        which: extrema.Which = "amax" if reduce.endswith("max") else "amin"
        x = x ^ _TOP_BIT if unsigned else x
        if reduce.startswith("arg"):
            return extrema.position(x, segments, which)
        top = extrema.extreme(x, segments, which)
        return top ^ _TOP_BIT if unsigned else top
    if reduce in ("var", "std"):
        return (moments.variance if reduce == "var" else moments.deviation)(x, segments, correction)
    if reduce == "logsumexp":
        return exponentials.logsumexp(x, segments)
    if reduce == "prod":
        return product(x, segments)
    return moments.mean(x, segments) if reduce == "mean" else summed(x, segments)


def _aligned_arguments(
    data: TensorLike, ids: TensorLike, dim: int, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor, int]:
    device = ids.device if isinstance(ids, Tensor) and not isinstance(data, Tensor) else None
    data = as_tensor(data, "data", device, dtype)
    ids = as_indices(ids, "ids", data.device)
    if data.ndim == 0:  # One entry, as for torch's reductions.
        data, ids = data.unsqueeze(0), ids if ids.ndim else ids.unsqueeze(0)
    dim = resolve_dim(dim, data.ndim, of="data")
    if ids.shape != ((data.shape[dim],) if ids.ndim == 1 else data.shape):
        raise ValueError(
            f"ids must have shape ({data.shape[dim]},), one id per entry along dim {dim}, or the "
            f"shape {tuple(data.shape)} of data, got {describe(ids)}; check ids and dim"
        )
    return data, ids, dim


def _working_dtype(given: torch.dtype, reduce: str, dtype: torch.dtype | None) -> torch.dtype:
    """The type to which torch's own reduction converts its input."""
    of_sum = sum_dtype(given, dtype)
    if reduce in ("sum", "prod"):
        return of_sum
    chosen = given if dtype is None else dtype
    if reduce in _ORDERINGS:
        if chosen.is_complex:
            raise TypeError(
                f"reduce={reduce!r} cannot order {chosen} data; pass its .abs() or .real"
            )
    elif reduce == "logsumexp" and dtype is None and not is_inexact(given):
        return torch.get_default_dtype()
    elif not is_inexact(chosen):
        raise TypeError(f"reduce={reduce!r} needs floats, got {chosen}; pass dtype=torch.float32")
    return chosen
