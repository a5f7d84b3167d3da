"""Operators that only move values, and whose batching rules are wrong or missing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functx._portable.rules import always, differentiated, differentiates, replaces


@differentiates("select_scatter", when=differentiated)
def _select_scatter(_: Tensor, input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    size = input.shape[dim]
    chosen = torch.arange(size, device=input.device) == index % size
    return torch.where(chosen, src[..., None], input.movedim(dim, -1)).movedim(-1, dim)


@replaces("roll", when=always, only=lambda input, *_, **__: input.ndim == 0)
def _roll_of_a_scalar(input: Tensor, *_: Any, **__: Any) -> Tensor:
    """`vmap` would roll the batch."""
    return input.clone()


@replaces("masked_select", when=differentiated, only=lambda input, mask: mask.dtype == torch.bool)
def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]


@replaces("column_stack", when=always)
def _column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.reshape(-1, 1) if x.ndim < 2 else x for x in tensors], 1)
