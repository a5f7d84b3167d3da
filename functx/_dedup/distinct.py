"""The distinct slices of a call's keys, taken over the whole of any vmapped batch."""

from typing import Any

import torch
from torch import Tensor

from functx._core.devices import device_of
from functx._dedup.groups import as_words, estimate_repeats, find_groups
from functx._dedup.rows import batch_first, take_rows
from functx._dedup.watching import NeedsAll
from functx._torch.running import in_transform

_ALWAYS_BELOW = 2**14  # On fewer slices than this, even one repeat is removed.


def distinct_slices(keys: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """An inverse and the distinct slices of each key, or `NeedsAll` if too few repeat to pay.

    Under `vmap` the inverse is batched and the slices are not.
    """
    keys = [key.detach() for key in keys]
    inverse, *distinct = _Distinct.apply(*keys) if in_transform() else _Distinct.forward(*keys)
    return inverse, distinct


class _Distinct(torch.autograd.Function):
    """A Function for the sake of its `vmap` rule, which sees the whole batch."""

    @staticmethod
    def forward(*keys: Tensor) -> tuple[Tensor, ...]:
        device = device_of(keys)  # Some may be on the CPU, as the lengths of sequences must be.
        total, words = len(keys[0]), [as_words(key.to(device)) for key in keys]
        estimate = estimate_repeats(words)
        if total > 1 and not estimate.few_repeats:
            members, inverse = find_groups(words, estimate, narrow=True)
            if len(members) < total and (total < _ALWAYS_BELOW or len(members) <= 0.9 * total):
                return inverse, *[take_rows(key, members.to(key.device)).detach() for key in keys]
        raise NeedsAll("none repeats" if total < _ALWAYS_BELOW else "under a tenth of them repeat")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *keys: Tensor) -> tuple[Any, Any]:
        merged = [
            batch_first(key, dim, info.batch_size).flatten(0, 1)
            for key, dim in zip(keys, in_dims, strict=True)
        ]
        inverse, *distinct = _Distinct.apply(*merged)
        inverse = inverse.unflatten(0, (info.batch_size, -1))
        return (inverse, *distinct), (0, *[None] * len(distinct))
