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


def _by_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = [-1, *[1] * (x.ndim - 2)]
    return _affine(x, *[None if p is None else p.reshape(shape) for p in (weight, bias)])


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


@differentiates("native_layer_norm", when=differentiated)
def _native_layer_norm(_: Any, *args: Any, **kwargs: Any) -> tuple[Tensor]:
    return (_layer_norm(*args, **kwargs),)


def _takes_statistics(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> bool:
    return bool(args[0] if args else kwargs.get("training", kwargs.get("use_input_stats")))


def _normalized(dims: list[int], input: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    return _by_channel(_standardized(input, [*dims, *range(2, input.ndim)], eps), weight, bias)


@differentiates("batch_norm", when=differentiated, only=_takes_statistics)
def _batch_norm(
    _: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Tensor:
    return _normalized([0], input, weight, bias, eps)


@differentiates("instance_norm", when=differentiated, only=_takes_statistics)
def _instance_norm(
    _: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Tensor:
    return _normalized([], input, weight, bias, eps)


def _is_training(*args: Any, **kwargs: Any) -> bool:
    """These kernels differ in their arguments, of which only `training` is a boolean."""
    return not any(x is False for x in (*args, *kwargs.values()))


@differentiates(
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "_batch_norm_with_update",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    when=differentiated,
    only=_is_training,
)
def _native_batch_norm(
    _: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, *args: Any, **kwargs: Any
) -> tuple[Tensor]:
    eps = kwargs.get("eps") or kwargs.get("epsilon") or args[-1]
    return (_normalized([0], input, weight, bias, eps),)
