"""Operators that only move values, and whose derivatives or batching rules are at fault."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from functx._portable.operators.reading import batched, true_positions
from functx._portable.rules import (
    Function,
    always,
    beyond_one_reverse_pass,
    differentiated,
    differentiates,
    replaces,
    surrounds,
)
from functx._torch.questions import can_read_values
from functx._torch.running import in_transform
from functx._torch.wrappers import is_batched, whole_batch

_MAX_POOLS = [
    getattr(F, f"{kind}max_pool{dims}d{indices}")
    for kind, dims, indices in itertools.product(("", "adaptive_"), "123", ("", "_with_indices"))
]


@differentiates("select_scatter", when=differentiated)
def _select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    size = input.shape[dim]
    chosen = torch.arange(size, device=input.device) == index % size
    return torch.where(chosen, src[..., None], input.movedim(dim, -1)).movedim(-1, dim)


@replaces("roll", when=always, only=lambda input, *_, **__: input.ndim == 0)
def _roll_of_a_scalar(input: Tensor, *_: Any, **__: Any) -> Tensor:
    """`vmap` would roll the batch."""
    return input.clone()


def _is_by_flags(input: Tensor, mask: Tensor) -> bool:
    return mask.dtype == torch.bool


@replaces("masked_select", when=batched, only=_is_by_flags)
@replaces("masked_select", when=differentiated, only=_is_by_flags)
def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(*torch.atleast_1d(input, mask))
    return input[true_positions(mask) if batched([mask]) else mask]


def _is_readable(x: Any) -> bool:
    return isinstance(x, Tensor) and can_read_values(x) and not is_batched(x)


def _starts_at_a_tensor(input: Tensor, dim: int, start: Any, length: int) -> bool:
    return _is_readable(start)


@replaces("narrow", when=always, only=_starts_at_a_tensor)
def _narrow(input: Tensor, dim: int, start: Tensor, length: int) -> Tensor:
    return input.narrow(dim, whole_batch(start).tolist(), length)  # type: ignore[call-overload]


@replaces("tensor_split", when=always, only=lambda _, at=None, *__, **___: _is_readable(at))
def _tensor_split(input: Tensor, at: Tensor, dim: int = 0) -> Any:
    return input.tensor_split(whole_batch(at).tolist(), dim)


def _fills_with_a_tensor(input: Tensor, dim: int, index: Tensor, value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and index.ndim < 2


@replaces("index_fill", when=always, only=_fills_with_a_tensor)
def _index_fill(input: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    """`vmap` mixes up a batch of values, such as the tangents of `jacfwd`."""
    slices = torch.atleast_1d(input).movedim(dim, -1)
    hit = index.new_zeros(slices.shape[-1]).index_fill(0, index, 1) > 0
    return torch.where(hit, value.to(input), slices).movedim(-1, dim).reshape(input.shape)


@surrounds(*_MAX_POOLS, when=beyond_one_reverse_pass)
def _max_pool(pool: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`vmap` cannot run the second backward pass where the channels come last in memory."""
    return pool(input.contiguous(), *args, **kwargs)


@replaces(
    "imag",
    when=lambda tensors: in_transform() and not is_compiling() and tensors[0].is_conj(),
)
def _imag_of_a_conjugate(input: Tensor) -> Tensor:
    """`vmap` cannot make the negated view."""
    return input.resolve_conj().imag


@replaces("column_stack", when=always)
def _column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.reshape(-1, 1) if x.ndim < 2 else x for x in tensors], 1)
