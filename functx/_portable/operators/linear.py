"""Layers that are linear in their weight."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.modes import full_precision, is_autocast
from functx._portable.rules import always, beyond_one_reverse_pass, differentiates, replaces

_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


@replaces("bilinear", when=always)
def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_autocast(weight.device):  # which runs it in the widest of its types
        dtype = torch.promote_types(torch.promote_types(input1.dtype, input2.dtype), weight.dtype)
        input1, input2, weight = (x.to(dtype) for x in (input1, input2, weight))
    with full_precision(weight.device):
        halfway = torch.unflatten(F.linear(input2, weight.flatten(0, 1)), -1, weight.shape[:2])
        output = (halfway @ input1[..., None]).squeeze(-1)
    return output if bias is None else output + bias


def _for_each(dims: int, sizes: int | Sequence[int]) -> list[int]:
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * (dims // len(sizes))


def _pads_output(*args: Any, **_: Any) -> bool:
    return len(args) > 5 and any(_for_each(3, args[5]))


@differentiates(*_TRANSPOSED, when=beyond_one_reverse_pass, only=_pads_output)
def _conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """torch's third derivative refuses `output_padding`, so the full result is cropped."""
    dims = weight.ndim - 2
    convolve = getattr(torch, _TRANSPOSED[dims - 1])
    full = convolve(input, weight, None, stride, 0, 0, groups, dilation)
    output = F.pad(full, [n for more in _for_each(dims, output_padding)[::-1] for n in (0, more)])
    output = F.pad(output, [n for cut in _for_each(dims, padding)[::-1] for n in (-cut, -cut)])
    return output if bias is None else output + bias.reshape(-1, *[1] * dims)
