"""Quick kernels for a graph that is batched over the samples and then differentiated just once.

`transformable` spells attention and LayerNorm out, because it cannot know that. And `vmap` turns a
fused kernel into several passes over memory, or into a loop over the samples. Each rule here takes
the arguments of the function that it stands for, and returns None if it does not apply.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import debug_unwrap

from functx._torch.calls import tensors_in
from functx._torch.unbatched import on_whole_batch
from functx._torch.wrappers import is_batched, is_view

_LARGE = 2**15  # entries of all samples, from which a pass over them takes longer than a rule


def _is_large(x: Any, *others: Tensor | None) -> bool:
    """Whether `x` is a large batch on the CPU, and no graph lies under any of these wrappers."""
    if not (type(x) is Tensor and x.is_cpu and debug_unwrap(x).numel() >= _LARGE and is_batched(x)):
        return False
    return not any(y is not None and debug_unwrap(y).requires_grad for y in (x, *others))


def _have_one_type(x: Tensor, *others: Tensor) -> bool:
    return all(y.dtype == x.dtype for y in others)


def _plus_bias(product: Tensor, bias: Tensor) -> Tensor:
    return product + bias if is_view(product) else product.add_(bias)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if bias is None or bias.ndim != 1 or not (_is_large(input) and _have_one_type(input, bias)):
        return None
    return _plus_bias(F.linear(input, weight), bias)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> Tensor | None:
    if scales or not (_is_large(mat1) and _have_one_type(mat1, input)):
        return None
    return _plus_bias(torch.mm(mat1, mat2), input)


def _layer_norm(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    if not _have_one_type(input, *tensors_in(args, kwargs)):
        return None
    return torch.layer_norm(input, *args, **kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor | None:
    tensors = [query, key, value]
    if dropout_p or not _is_large(*tensors, attn_mask):
        return None
    if any(x.ndim != 4 or len(x) != len(query) for x in tensors):
        return None
    if attn_mask is not None:
        if type(attn_mask) is not Tensor or attn_mask.requires_grad or is_causal:
            return None
        tensors.append(attn_mask.expand(len(query), *(1, 1, 1, *attn_mask.shape)[-3:]))

    options["is_causal"] = is_causal

    def kernel(*batches: Tensor) -> Tensor:
        flat: Any = [x.flatten(0, 1) for x in batches]
        output = F.scaled_dot_product_attention(*flat, **options)
        return output.unflatten(0, batches[0].shape[:2])

    return on_whole_batch(kernel, *tensors)


def _cross_entropy(
    input: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **others: Any
) -> Tensor | None:
    """Of one class for each row, with no weights and no smoothing."""
    if not all(x is None or (isinstance(x, float) and x == 0) for x in others.values()):
        return None
    if not (_is_large(input) and input.ndim == 2 and input.itemsize >= 4):
        return None
    if target.shape != input.shape[:1] or reduction not in ("mean", "sum", "none"):
        return None

    def kernel(logits: Tensor, labels: Tensor) -> Tensor:
        flat = logits.flatten(0, 1), labels.flatten()
        return F.cross_entropy(*flat, ignore_index=ignore_index, reduction="none").view_as(labels)

    losses = on_whole_batch(kernel, input, target)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()


# These have derivatives of any order.
EXACT: dict[Any, Callable[..., Tensor | None]] = {F.linear: _linear, torch.addmm: _addmm}
FIRST_ORDER: dict[Any, Callable[..., Tensor | None]] = {
    F.cross_entropy: _cross_entropy,
    F.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    F.scaled_dot_product_attention: _attention,
}
