"""Reading a batched tensor into Python, or into a shape. The samples must agree on what is read."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functx._core.agreement import agreed
from functx._core.dtypes import is_inexact
from functx._portable.rules import replaces
from functx._torch.frames import asks_for_a_shortcut
from functx._torch.questions import anywhere, can_read_values
from functx._torch.running import in_transform
from functx._torch.wrappers import is_batched


def batched(tensors: Sequence[Tensor]) -> bool:
    """For a rule that reads the values of a batch."""
    return in_transform() and can_read_values(*tensors) and any(map(is_batched, tensors))


def _is_one_number(x: Tensor) -> bool:
    return x.numel() == 1


def _is_discrete(x: Tensor) -> bool:
    return not is_inexact(x.dtype)


@replaces(Tensor.__bool__, torch.is_nonzero, Tensor.is_nonzero, when=batched, only=_is_one_number)
def _truth(x: Tensor) -> bool:
    flag = x.reshape(()) if x.ndim else x
    flag = flag if flag.dtype == torch.bool else flag != 0
    return not anywhere(~flag) if asks_for_a_shortcut() else bool(agreed(flag))


@replaces(Tensor.__int__, when=batched, only=lambda x: not x.is_complex())
def _int(x: Tensor) -> int:
    if not (_is_discrete(x) or agreed(x.abs() < 2**62)):
        raise ValueError("f calls int() on a float that is not finite, or is too large for int64")
    return int(agreed(x.long()))


def _register(read: Any) -> None:
    @replaces(read, when=batched, only=_is_discrete)
    def _discrete_value(x: Tensor) -> Any:
        return read(agreed(x))


for _read in (Tensor.__index__, Tensor.__float__, Tensor.item):
    _register(_read)


@replaces(Tensor.tolist, when=batched, only=_is_discrete)
def _discrete_values(x: Tensor) -> Any:
    return agreed(x).tolist()


@replaces(torch.equal, Tensor.equal, when=batched)
def _equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool(agreed((input == other).all()))


@replaces(torch.allclose, Tensor.allclose, when=batched)
def _allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    gap = (input - other).abs()  # `vmap` has no rule for `isclose`.
    close = (input == other) | (gap.isfinite() & (gap <= atol + rtol * other.abs()))
    return bool(agreed((close | (input.isnan() & other.isnan()) if equal_nan else close).all()))


def true_positions(mask: Tensor) -> tuple[Tensor, ...]:
    """`mask.nonzero(as_tuple=True)`, for which the samples need agree only on the count."""
    count = int(agreed(mask.sum()))
    return _coordinates(torch.argsort(~mask.flatten(), stable=True)[:count], mask.shape or (1,))


def _coordinates(positions: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    """`torch.unravel_index`, in a tenth of its time."""
    found = []
    for size in shape[:0:-1]:
        found.append(positions % size)
        positions = positions // size
    return positions, *found[::-1]


@replaces(torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere, when=batched)
def _nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    found = true_positions(input != 0)
    return found if as_tuple else torch.stack(found, 1)[:, : input.ndim]


@replaces(torch.where, when=batched, only=lambda *args, **kwargs: len(args) + len(kwargs) == 1)
def _positions_where(condition: Tensor) -> tuple[Tensor, ...]:
    return true_positions(condition != 0)
