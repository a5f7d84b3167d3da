"""The mode that swaps torch's fused kernels for ones that every transform supports."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from functx._portable.prelu import prelu
from functx._portable.recurrent import RECURRENT_KERNELS
from functx._torch.kernels import is_left_aligned, weight_norm

# The choice of attention kernel is global: two threads that overlapped would restore it wrongly.
_CHOOSING_KERNEL = threading.RLock()


class PortableKernels(TorchFunctionMode):
    """Swaps kernels. The Transformer layers leave their fast path whenever any mode is active."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _KERNELS.get(func, func)(*args, **(kwargs or {}))


def _with_math_attention(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        with sdpa_kernel(SDPBackend.MATH):
            return func(*args, **kwargs)
    with _CHOOSING_KERNEL, sdpa_kernel(SDPBackend.MATH):
        return func(*args, **kwargs)


def _dense_embedding(*args: Any, **kwargs: Any) -> Any:
    """No transform carries a sparse gradient."""
    return F.embedding(*args, **{**kwargs, "sparse": False})


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = F.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    output = (halfway @ input1[..., None]).squeeze(-1)
    return output if bias is None else output + bias


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


_KERNELS: dict[Any, Callable[..., Any]] = {
    **RECURRENT_KERNELS,
    F.scaled_dot_product_attention: partial(_with_math_attention, F.scaled_dot_product_attention),
    # A mode is off inside the calls that it handles, so it would miss the attention in this one.
    F.multi_head_attention_forward: partial(_with_math_attention, F.multi_head_attention_forward),
    F.embedding: _dense_embedding,
    F.prelu: prelu,
    Tensor.prelu: prelu,
    F.bilinear: _bilinear,
    weight_norm: _weight_norm,
    is_left_aligned: lambda *_: False,
}
