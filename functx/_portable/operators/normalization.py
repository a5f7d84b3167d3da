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
from functx._portable.rules import differentiated, differentiates, looks_inside, replaces, widened

looks_inside(F.batch_norm, F.instance_norm, when=differentiated)


def _standardized(x: Tensor, dims: list[int], eps: float) -> Tensor:
    """Sums and scalar factors, because the backward of `mean` or `-` is one more pass over `x`."""
    count = math.prod([x.shape[dim] for dim in dims])
    centred = x + x.sum(dims, keepdim=True) / -count
    return centred * ((centred * centred).sum(dims, keepdim=True) / count + eps).rsqrt()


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
@replaces(F.layer_norm, "layer_norm", when=differentiated, only=_fits)
def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    count = 1 if isinstance(normalized_shape, int) else len(normalized_shape)
    output = _affine(_standardized(widened(input), list(range(-count, 0)), eps), weight, bias)
    if input.device.type != "cpu" and is_autocast(input.device):  # which runs it in float32 there
        return output
    return cast(output, input.dtype)


def _uses_own_statistics(*args: Any) -> bool:
    """The kernels below differ in their arguments. In each, the first boolean says so, if any."""
    return [*(x for x in args if isinstance(x, bool)), True][0]


def _by_channel(dims: list[int], input: Tensor, weight: Any, bias: Any, *args: Any) -> Tensor:
    eps = [x for x in args if not isinstance(x, bool)][-1]
    x, shape = _standardized(input, [*dims, *range(2, input.ndim)], eps), [1] * (input.ndim - 2)
    return _affine(x, *[None if p is None else p.reshape(-1, *shape) for p in (weight, bias)])


@differentiates("instance_norm", when=differentiated, only=_uses_own_statistics)
def _instance_norm(*args: Any) -> Tensor:
    return _by_channel([], *args)


@differentiates(
    *("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_functional", "_batch_norm_with_update"),
    when=differentiated,
    only=_uses_own_statistics,
)
def _batch_norm(*args: Any) -> Tensor:
    return _by_channel([0], *args)
