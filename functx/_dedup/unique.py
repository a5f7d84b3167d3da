"""`torch.unique` with derivatives, static sizes and `vmap`."""

import math
from typing import Any

import torch
from torch import Tensor

from functx._core.checks import TensorLike, as_int, as_tensor, resolve_dim
from functx._core.dtypes import is_inexact
from functx._core.eager import uncompiled
from functx._core.filling import as_fill_value
from functx._core.guards import checked
from functx._core.memory import check_fits
from functx._dedup import ordering
from functx._dedup.groups import as_words
from functx._dedup.rows import per_row, sum_rows, take_rows
from functx._torch.questions import may_be_differentiated, only_autograd
from functx._torch.running import is_traced, outside_transforms
from functx._torch.wrappers import is_batched, whole_batch


def unique(
    input: TensorLike,
    /,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
    *,
    return_index: bool = False,
    size: int | None = None,
    fill_value: complex = 0,
    equal_nan: bool = False,
    split_grad: bool = False,
) -> Any:
    """The distinct values or slices of a tensor, differentiably.

    Plain spelling: `torch.unique`, with each value taken as the mean of its occurrences. So a
    value's gradient is split evenly among them, as `amax` does with ties.

    Examples:
        >>> unique(torch.tensor([2, 5, 2, 3]), return_counts=True)
        (tensor([2, 3, 5]), tensor([2, 1, 1]))
        >>> torch.vmap(lambda row: unique(row, size=3))(torch.tensor([[4, 4, 9, 1], [7, 7, 7, 2]]))
        tensor([[1, 4, 9],
                [2, 7, 0]])

    Args:
        input: The values. `0.0` and `-0.0` are equal, and NaNs sort last.
        sorted: Whether the order matters. The values come sorted either way.
        return_inverse: Also return where in the values each element or slice went.
        return_counts: Also return how often each value occurs.
        dim: Find distinct slices along this dim. By default the input is flattened.
        return_index: Also return the position of each value's first occurrence.
        size: Pad to this many values, with count 0 and index -1. `vmap` needs it.
        fill_value: What to pad the values with.
        equal_nan: Merge the NaNs.
        split_grad: Allow differentiating the values although `return_inverse` is set.

    Returns:
        The values, or the tuple `values[, index][, inverse][, counts]`.

    Raises:
        ValueError: If there are more distinct values than `size`, if `size` is missing under
            `vmap`, if the input's type cannot hold `fill_value`, or on differentiating the values
            with `return_inverse` but not `split_grad`.
    """
    x = as_tensor(input, "input")
    guarded = return_inverse and not split_grad
    wanted = (return_index, return_inverse, return_counts)
    arguments = (x, dim, size, fill_value, equal_nan, guarded, wanted)
    # The compiler can hold neither a size that depends on data nor a backward pass that raises.
    fixed = size is not None and torch.compiler.is_compiling()
    if fixed and not (guarded and may_be_differentiated(x)):
        return _unique(*arguments)
    return uncompiled(_unique)(*arguments)


def _unique(
    x: Tensor,
    dim: int | None,
    size: int | None,
    fill_value: complex,
    equal_nan: bool,
    guarded: bool,
    wanted: tuple[bool, bool, bool],
) -> Any:
    return_index, return_inverse, return_counts = wanted
    dim = None if dim is None else resolve_dim(dim, x.ndim)
    width = 1 if dim is None else math.prod(x.shape[:dim] + x.shape[dim + 1 :])
    if size is not None:
        size, filler = as_int(size, "size", minimum=0), _filler(fill_value, x)
        needed = size * (width * x.itemsize + 16)  # with the index and the counts
        check_fits(needed, x.device, "the padded result", "pass a smaller size", per_example=[x])
    if dim is None and not return_index and _torch_suffices(x, equal_nan):
        result = torch.unique(x, True, return_inverse, return_counts)
        return result if size is None else _padded(result, size, filler, return_counts)

    rows = x.reshape(x.numel()) if dim is None else x.movedim(dim, 0)
    tracked = may_be_differentiated(x)

    if size is None:
        plain = _values_of(rows)
        with outside_transforms():
            index, inverse = ordering.ordered_groups(plain, equal_nan)
            index = ordering.first_occurrences(inverse, len(index)) if return_index else index
        counts = torch.bincount(inverse) if return_counts or tracked else inverse
    else:
        table = rows.detach().reshape(1, len(rows), width)
        found = torch.ops.functx.padded_groups(table, size, equal_nan)
        index, inverse, counts = [y[0] for y in found]
    if len(rows):
        values = take_rows(rows.detach(), index if size is None else index.clamp(min=0))
    else:
        values = rows.new_zeros(len(index), *rows.shape[1:])
    if tracked:
        values = _as_mean_of_occurrences(values, rows, inverse, counts)
        values = _NoDerivative.apply(values) if guarded else values
    if size is not None:
        values = torch.where(per_row(index >= 0, values), values, filler)

    extras = [index] * return_index
    extras += [inverse.view(x.shape) if dim is None else inverse] * return_inverse
    extras += [counts] * return_counts
    values = values.movedim(0, dim or 0)
    return (values, *extras) if extras else values


def _as_mean_of_occurrences(
    values: Tensor, rows: Tensor, inverse: Tensor, counts: Tensor
) -> Tensor:
    """`values`, bit for bit, with the derivative of the mean of each group of `rows`."""
    if rows.is_complex():
        real = _as_mean_of_occurrences(values.real, rows.real, inverse, counts)
        return torch.complex(real, _as_mean_of_occurrences(values.imag, rows.imag, inverse, counts))
    # `inf - inf` is not zero, but the mean of equal infinities is already their value.
    terms = torch.where(rows.isfinite(), rows.detach() - rows, rows)
    mean = (sum_rows(terms, inverse, len(values)) / per_row(counts.clamp(min=1), values)).to(rows)
    return torch.where(values.isfinite(), values - mean, mean)


class _NoDerivative(torch.autograd.Function):
    """A copy that raises when it is differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise ValueError(
            "unique's values were differentiated with return_inverse=True, but f(values)[inverse] "
            "does not have the gradient of f(input): each value's gradient is split evenly among "
            "its occurrences. Use dedup(f)(input), or pass split_grad=True if the split is wanted, "
            "or input.detach()"
        )

    jvp = backward


def _torch_suffices(x: Tensor, equal_nan: bool) -> bool:
    """Whether `torch.unique` is all there is to do. It sorts many distinct integers by radix."""
    if not only_autograd(x) or x.requires_grad or x.is_meta:
        return False
    if ordering.is_small_for_torch(x, equal_nan):
        return True
    if is_inexact(x.dtype) or not x.dtype.is_signed:
        return False
    return ordering.estimate_if_hashing_pays([as_words(x.flatten())]) is None


def _padded(result: Any, size: int, filler: Tensor, has_counts: bool) -> Any:
    """What `torch.unique` returned, with `size` values and counts."""
    values, *extras = result if isinstance(result, tuple) else [result]
    ordering.check_size(len(values), size)
    missing = size - len(values)
    if has_counts:
        extras[-1] = torch.nn.functional.pad(extras[-1], (0, missing))
    values = torch.cat([values, filler.expand(missing)])
    return (values, *extras) if extras else values


def _values_of(rows: Tensor) -> Tensor:
    if is_batched(rows):
        raise ValueError(
            "under vmap each example has its own number of distinct values, and unique got "
            "size=None; pass size=, the most that any example may have"
        )
    if rows.is_meta or is_traced():
        raise ValueError(
            "the number of distinct values depends on data that is being traced or has no values, "
            "and unique got size=None; pass size="
        )
    return whole_batch(rows)


def _filler(fill_value: Any, like: Tensor) -> Tensor:
    if isinstance(fill_value, Tensor) and fill_value.ndim == 0:
        filler = fill_value.to(like)
        overflows = filler.isinf() & fill_value.isfinite()
        changed = overflows if is_inexact(like.dtype) else filler != fill_value
        message = f"a {like.dtype} result cannot hold fill_value={{value}}; use another value"
        return checked(filler, changed, fill_value, message)
    number = fill_value.item() if getattr(fill_value, "ndim", None) == 0 else fill_value
    return torch.full((), as_fill_value(number, like.dtype), dtype=like.dtype, device=like.device)
