"""Writing to a tensor so that no derivative flows into what it held before.

`copy_` hands the old graph zeros, which a singular step there turns into NaN.
"""

from typing import Any

import torch
from torch import Tensor

from functx._portable.whole import apply_whole, kept_whole
from functx._torch.running import forward_grad_enabled


@kept_whole
class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(target: Tensor, source: Tensor) -> Tensor:
        return target.copy_(source)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_dirty(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad

    @staticmethod
    def jvp(ctx: Any, target: Tensor, source: Tensor) -> Tensor:
        with forward_grad_enabled():
            return overwrite(target, source)

    @staticmethod
    def vmap(_: Any, in_dims: tuple[int | None, ...], target: Tensor, source: Tensor) -> Any:
        at, source_at = in_dims
        if at is None:  # Only the derivatives of the source differ between examples.
            return target, None
        source = source.unsqueeze(at) if source_at is None else source.movedim(source_at, at)
        return overwrite(target, source.expand_as(target)), at


def overwrite(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, for tensors of one shape."""
    return apply_whole("_Overwrite", target, source)
