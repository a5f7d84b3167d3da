"""Copying the rows of a table, and the transpose of that."""

import math

import torch
from torch import Tensor

from functx._core.devices import widest_float
from functx._core.dtypes import accumulation_dtype
from functx._core.memory import on_huge_pages
from functx._torch.questions import can_read_values, is_plain, may_be_differentiated, only_autograd
from functx._torch.running import is_traced
from functx._torch.wrappers import is_batched

_BLOCK = 2**17  # Numbers widened at a time, so that the copy stays in a CPU's cache.

# torch cannot index the wide unsigned types.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def take_rows(table: Tensor, positions: Tensor) -> Tensor:
    """`table[positions]` for any dtype, by the fastest kernel."""
    if table.dtype in _SIGNED:
        return take_rows(table.view(_SIGNED[table.dtype]), positions).view(table.dtype)
    if table.ndim > 1 and math.prod(table.shape[1:]) == 1:
        return table.reshape(len(table)).index_select(0, positions).view(-1, *table.shape[1:])
    shape = (len(positions), *table.shape[1:])
    large = only_autograd(table) and math.prod(shape) > _BLOCK
    if large and is_plain(table) and not may_be_differentiated(table):
        return torch.index_select(table, 0, positions, out=on_huge_pages(table.new_empty(shape)))
    return table.index_select(0, positions)


def sum_rows(values: Tensor, inverse: Tensor, groups: int) -> Tensor:
    """The sum of each group's rows, in a type wide enough that its rounding does not show."""
    width = math.prod(values.shape[1:])
    if width == 1 and values.ndim > 1:  # The kernels for vectors are faster.
        # Not `flatten`, which the vmap behind `is_grads_batched` lacks.
        total = sum_rows(values.reshape(len(inverse)), inverse, groups)
        return total.view(groups, *values.shape[1:])
    plain = values.numel() > _BLOCK and _are_plain_on_cpu(values, inverse)
    largest = int(torch.bincount(inverse).max()) if plain and width > 8 else len(inverse) - groups
    wide = accumulation_dtype(values.dtype)
    if largest > 256:  # A group's terms are added one by one, so the error grows with its size.
        wide = torch.promote_types(wide, widest_float(values.device))
    total = torch.zeros(groups, *values.shape[1:], dtype=wide, device=values.device)
    if plain:
        step = len(inverse) if wide == values.dtype else max(_BLOCK // width, 1)
        for positions, block in zip(inverse.split(step), values.split(step), strict=True):
            total.index_add_(0, positions, block.to(wide))
        return total
    if values.ndim == 1 or is_traced():  # The compiler mixes the examples of a batched `index_add`.
        index = per_row(inverse.long(), values).expand_as(values)
        return total.scatter_add(0, index, values.to(wide))
    return total.index_add(0, inverse, values.to(wide))


def _are_plain_on_cpu(*tensors: Tensor) -> bool:
    return can_read_values(*tensors) and all(x.is_cpu and not is_batched(x) for x in tensors)


def per_row(x: Tensor, like: Tensor) -> Tensor:
    """`[N]`, shaped to broadcast against the rows of `like`."""
    return x.view(len(x), *[1] * (like.ndim - 1))


def batch_first(x: Tensor, dim: int | None, size: int) -> Tensor:
    """In a `vmap` rule, `x` with its batch in front, whether or not it had one."""
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
