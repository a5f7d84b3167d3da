"""Keeping the convolutions of a single 3-D window on the kernel that a batch of them gets.

torch gives oneDNN a batch of one only if it is large, but leaves the last dim of a volume out of
that size. Its other kernel copies the input 27 times for a 3×3×3 filter, and takes up to five times
as long. The windows at the corners of a volume have shapes of their own, and so run singly.
"""

from typing import Any

import torch
from torch import Tensor

from functx._torch.questions import is_plain, only_autograd

_LARGE = 20480  # torch's own limit, in elements


def suits_onednn(x: Tensor) -> bool:
    """Whether `x` is a batch of one that oneDNN can convolve, with no transform in between."""
    if not (only_autograd(x) and x.ndim >= 5 and x.shape[0] == 1 and _is_dense_float(x)):
        return False
    mkldnn = torch.backends.mkldnn
    return bool(mkldnn.is_available() and mkldnn.enabled) and not torch.is_autocast_enabled("cpu")


def convolve_by_onednn(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call, on oneDNN if it is a large `conv3d` that is spelled as `nn.Conv3d` does."""
    if func is torch.conv3d and len(args) == 7 and all(type(n) is tuple for n in args[3:6]):
        x, weight, bias, stride, padding, dilation, groups = args
        batch = x[None] if x.ndim == 4 else x
        dense = all(_is_dense_float(t) for t in (weight, bias) if t is not None)
        if dense and suits_onednn(batch) and x.numel() > _LARGE and weight.shape[2:].numel() > 1:
            y = torch.mkldnn_convolution(batch, weight, bias, padding, stride, dilation, groups)
            return y[0] if x.ndim == 4 else y
    return func(*args, **kwargs)


def _is_dense_float(x: Tensor) -> bool:
    return is_plain(x) and x.is_cpu and x.dtype == torch.float32
