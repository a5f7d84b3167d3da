"""PReLU for Jacobians under `vmap`.

torch's fused backward broadcasts wrongly under two `vmap`s, at some shapes without an error.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from functx._core.modes import is_autocast
from functx._torch.running import in_transform


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`F.prelu` in operations that batch correctly."""
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.numel() not in (1, channels):
        raise ValueError(
            f"PReLU has {weight.numel()} slopes for {channels} channels; use 1 or {channels}"
        )
    if is_autocast(input.device) and input.dtype != torch.float64:
        input, weight = (x.to(torch.get_autocast_dtype(input.device.type)) for x in (input, weight))
    slopes = weight.reshape([-1, *[1] * (input.ndim - 2)] if input.ndim else [])
    positive = input > 0  # The inner `where` keeps an inf out of the slopes' gradient.
    return torch.where(positive, input, slopes * torch.where(positive, 0, input))


def batchable_prelu() -> AbstractContextManager[Any]:
    """A context that swaps `prelu` in, if a transform is running now that may be a `vmap`."""
    return _SwapPrelu() if in_transform() else nullcontext()


class _SwapPrelu(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return (prelu if func is F.prelu or func is Tensor.prelu else func)(*args, **(kwargs or {}))
