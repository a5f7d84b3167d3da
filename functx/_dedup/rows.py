"""Copying the rows of a table, and the transpose of that."""

import math

import torch
from torch import Tensor

from functx._core.checks import accumulation_dtype
from functx._core.devices import widest_float
from functx._torch.running import is_traced

# torch cannot index the wide unsigned types.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def take_rows(table: Tensor, positions: Tensor) -> Tensor:
    """`table[positions]` for any dtype, by the fastest kernel."""
    if table.dtype in _SIGNED:
        return take_rows(table.view(_SIGNED[table.dtype]), positions).view(table.dtype)
    if table.ndim > 1 and math.prod(table.shape[1:]) == 1:
        return table.reshape(len(table)).index_select(0, positions).view(-1, *table.shape[1:])
    return table.index_select(0, positions)


def sum_rows(values: Tensor, inverse: Tensor, groups: int) -> Tensor:
    """The sum of each group's rows, in a type wide enough that its rounding does not show."""
    wide = accumulation_dtype(values.dtype)
    if len(inverse) - groups > 256:  # The terms are added one by one, so the error grows.
        wide = torch.promote_types(wide, widest_float(values.device))
    total = torch.zeros(groups, *values.shape[1:], dtype=wide, device=values.device)
    if total.numel() == groups:
        # Not `flatten`, which the vmap behind `is_grads_batched` lacks.
        flat = values.reshape(len(inverse)).to(wide)
        return total.view(groups).scatter_add(0, inverse, flat).view_as(total)
    if is_traced():  # The compiler mixes the examples of a batched `index_add`.
        return total.scatter_add(0, per_row(inverse, values).expand_as(values), values.to(wide))
    return total.index_add(0, inverse, values.to(wide))


def per_row(x: Tensor, like: Tensor) -> Tensor:
    """`[N]`, shaped to broadcast against the rows of `like`."""
    return x.view(len(x), *[1] * (like.ndim - 1))


def batch_first(x: Tensor, dim: int | None, size: int) -> Tensor:
    """In a `vmap` rule, `x` with its batch in front, whether or not it had one."""
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
