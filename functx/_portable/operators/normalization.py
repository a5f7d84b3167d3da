"""Normalisation layers.

torch's formulas take the saved mean and variance for constants, so their own derivatives are wrong.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from functx._core.dtypes import cast
from functx._core.modes import is_autocast
from functx._portable.rules import (
    beyond_one_reverse_pass,
    differentiated,
    differentiates,
    known_to_be_differentiated,
    looks_inside,
    replaces,
    widened,
)
from functx._torch.calls import tensors_in

looks_inside(F.batch_norm, F.instance_norm, when=differentiated)


def _standardized(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """With minus the mean, and the inverse of the deviation.

    Sums and scalar factors, because the backward of `mean` or `-` is one more pass over `x`.
    """
    count = math.prod([x.shape[dim] for dim in dims])
    shift = x.sum(dims, keepdim=True) / -count
    centred = x + shift
    scale = ((centred * centred).sum(dims, keepdim=True) / count + eps).rsqrt()
    return centred * scale, shift, scale


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _fits(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *_: Any,
    **__: Any,
) -> bool:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if not input.is_floating_point() or not shape or input.shape[-len(shape) :] != shape:
        return False
    return all(p is None or p.shape == shape for p in (weight, bias))


@differentiates("native_layer_norm", when=differentiated)
def _native_layer_norm(
    input: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, shift, scale = _standardized(input, _last_dims(shape), eps)
    return _affine(x, weight, bias), -shift, scale


def _last_dims(shape: int | Sequence[int]) -> list[int]:
    return [-1] if isinstance(shape, int) else list(range(-len(shape), 0))


@replaces(F.layer_norm, "layer_norm", when=differentiated, only=_fits)
def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    x = _standardized(widened(input), _last_dims(normalized_shape), eps)[0]
    output = _affine(x, weight, bias)
    if input.device.type != "cpu" and is_autocast(input.device):  # which runs it in float32 there
        return output
    return cast(output, input.dtype)


def _uses_own_statistics(*args: Any) -> bool:
    """The kernels below differ in their arguments. In each, the first boolean says so, if any."""
    return [*(x for x in args if isinstance(x, bool)), True][0]


def _needs_mending(input: Tensor, weight: Any, bias: Any, *args: Any) -> bool:
    """Forward mode takes the running statistics for constants, and reverse mode refuses them.

    With them, the second backward pass also adds in place, which `vmap` may refuse.
    """
    if _uses_own_statistics(*args) or known_to_be_differentiated(tensors_in(args)):
        return True
    return beyond_one_reverse_pass(tensors_in(input, weight, bias))


def _by_channel(dims: list[int], input: Tensor, weight: Any, bias: Any, *args: Any) -> Any:
    """The result, and any mean and inverse deviation that it has computed."""
    eps, shape = [x for x in args if not isinstance(x, bool)][-1], [-1, *[1] * (input.ndim - 2)]
    weight, bias = (None if p is None else p.reshape(shape) for p in (weight, bias))
    if not _uses_own_statistics(*args):
        mean, variance = (x.reshape(shape) for x in args[:2])
        return (_affine((input - mean) * (variance + eps).rsqrt(), weight, bias),)
    x, shift, scale = _standardized(input, [*dims, *range(2, input.ndim)], eps)
    return _affine(x, weight, bias), -shift, scale


@differentiates("instance_norm", when=differentiated, only=_needs_mending)
def _instance_norm(*args: Any) -> Tensor:
    return _by_channel([], *args)[0]


@differentiates("batch_norm", when=differentiated, only=_needs_mending)
def _batch_norm(*args: Any) -> Tensor:
    return _by_channel([0], *args)[0]


@differentiates(
    *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_batch_norm_with_update"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_functional"),
    when=differentiated,
    only=_needs_mending,
)
def _native_batch_norm(*args: Any) -> Any:
    return _by_channel([0], *args)
