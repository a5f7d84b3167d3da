"""Operators that only move values, and whose derivatives or batching rules are at fault."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functx._portable.rules import always, differentiated, differentiates, replaces
from functx._torch.questions import can_read_values
from functx._torch.wrappers import is_batched, whole_batch


@differentiates("select_scatter", when=differentiated)
def _select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    size = input.shape[dim]
    chosen = torch.arange(size, device=input.device) == index % size
    return torch.where(chosen, src[..., None], input.movedim(dim, -1)).movedim(-1, dim)


@differentiates("as_strided_scatter", when=differentiated)
def _as_strided_scatter(input: Tensor, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch's first derivative is wrong. Two runs on positions show which element lands where."""
    positions = torch.arange(src.numel(), device=src.device).to(input.dtype).view(src.shape)
    high, low = (
        torch.as_strided_scatter(input.detach(), x, *args, **kwargs).real
        for x in (positions, -1 - positions)
    )
    sources = torch.where(high > low, high, 0).long()
    return torch.where(high > low, src.flatten()[sources], input) if src.numel() else input


@replaces("roll", when=always, only=lambda input, *_, **__: input.ndim == 0)
def _roll_of_a_scalar(input: Tensor, *_: Any, **__: Any) -> Tensor:
    """`vmap` would roll the batch."""
    return input.clone()


@replaces("masked_select", when=differentiated, only=lambda input, mask: mask.dtype == torch.bool)
def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]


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


def _reads_other_examples(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: Any = None
) -> bool:
    """`vmap` may lay the examples of a result between its elements, as it does for `W @ x`."""
    if not (can_read_values(input) and is_batched(input)):
        return False
    whole = whole_batch(input)
    steps = [s if n > 1 else 0 for n, s in zip(whole.shape, whole.stride(), strict=True)]
    batch_dims = whole.ndim - input.ndim
    for step in filter(None, steps[:batch_dims]):
        # An example owns the first `step` places of each period.
        period = math.gcd(*(s for s in steps[batch_dims:] if s > step))
        if (
            period
            and sum((n - 1) * (s % period) for n, s in zip(size, stride, strict=True)) >= step
        ):
            return True
    return False


@replaces("as_strided", when=always, only=_reads_other_examples)
def _as_strided(*_: Any, **__: Any) -> Tensor:
    raise ValueError(
        "vmap has interleaved the examples of this tensor, so as_strided would mix them; "
        "call .contiguous() on it first, or take the strides from its .stride()"
    )


@replaces("column_stack", when=always)
def _column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.reshape(-1, 1) if x.ndim < 2 else x for x in tensors], 1)
