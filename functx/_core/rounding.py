"""Telling a real difference from what kernels do between batch sizes."""

import torch
from torch import Tensor

from functx._core.devices import product_eps
from functx._core.dtypes import accumulation_dtype, is_inexact
from functx._core.modes import is_autocast


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """Relative. A result can be wider than the products that made it, as with TF32 or autocast."""
    eps = product_eps(dtype, device)
    if is_autocast(device) and dtype == torch.float32:
        eps = torch.finfo(torch.get_autocast_dtype(device.type)).eps
    return max(torch.finfo(dtype).eps ** 0.6, 4 * eps)


def differing(
    got: Tensor, wanted: Tensor, eps: float = 0, noise: Tensor | float = 0
) -> tuple[Tensor, Tensor]:
    """Where two results differ by more than rounding and `noise`, and by how much.

    `eps` is that of the narrowest type on the way to them, if that may be narrower.
    """
    if not is_inexact(wanted.dtype):
        return got != wanted, got
    allowed = max(tolerance(wanted.dtype, wanted.device), 4 * eps)
    wanted = wanted.to(accumulation_dtype(wanted.dtype))
    size, gap = wanted.abs().nan_to_num(0, 0), (got - wanted).abs()
    close = (gap <= allowed * (size + size.mean()) + noise) | (got.isnan() & wanted.isnan())
    return (got != wanted) & ~close, gap
