"""What differs between devices: which one a call is on, its widest float, how products round."""

import torch
from torch import Tensor

from functx._core import pytree
from functx._core.pytree import Tree

_EPS_OF_PRECISION = {"tf32": 2.0**-10, "bf16": 2.0**-7}


def device_of(*trees: Tree) -> torch.device | None:
    """Where arrays and lists go when they meet `trees`: the first device other than the CPU."""
    devices = [x.device for x in pytree.flatten(trees).leaves if isinstance(x, Tensor)]
    away = [device for device in devices if device.type != "cpu"]
    return (away or devices)[0] if devices else None


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it, as MPS and some XPUs do."""
    if device.type in ("cpu", "cuda", "meta"):
        return torch.float64
    if device.type == "mps":
        return torch.float32
    if device.type == "xpu":
        return torch.float64 if torch.xpu.get_device_properties(device).has_fp64 else torch.float32
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


def product_eps(dtype: torch.dtype, device: torch.device, convolutions: bool = True) -> float:
    """The relative rounding of the operands of a matrix product or a convolution of `dtype`.

    That of float32 may be TF32's or bfloat16's, as torch's settings allow. cuDNN's convolutions and
    recurrent layers take TF32 by default: pass `convolutions=False` if none of them runs.
    """
    eps = torch.finfo(dtype).eps
    if dtype not in (torch.float32, torch.complex64):
        return eps
    backends = torch.backends
    if device.type == "cuda":
        kernels = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]  # type: ignore[attr-defined]
    else:
        kernels = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]  # type: ignore[attr-defined]
    used = kernels if convolutions else kernels[:1]
    return max([_EPS_OF_PRECISION.get(kernel.fp32_precision, eps) for kernel in used])
