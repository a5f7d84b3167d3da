"""Attention. The fused kernels have no batching rule, forward derivative or second derivative."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.dtypes import cast
from functx._core.modes import full_precision, is_autocast
from functx._portable.rules import always, in_forward_mode, looks_inside, replaces, widened
from functx._torch.kernels import is_left_aligned

looks_inside(F.multi_head_attention_forward, when=always)


@replaces("scaled_dot_product_attention", when=always)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if type(attn_mask).__module__ == "torch.nn.attention.bias":
        return NotImplemented  # The mask's class calls again, with a plain mask.
    dtype = _result_type(query, key, value, attn_mask)
    query, key, value = (widened(cast(x, dtype)) for x in (query, key, value))
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    if scale is None:
        scale = 1 / math.sqrt(max(query.size(-1), 1))
    with full_precision(query.device):
        scores = (query * scale) @ key.mT
        mask = _additive_mask(attn_mask, is_causal, scores)
        blind = None  # the queries that see no key, which get zeros
        if attn_mask is not None and mask is not None:
            blind = mask.isneginf().all(-1, keepdim=True)
            mask = mask.masked_fill(blind, 0)
        weights = (scores if mask is None else scores + mask).softmax(-1)
        output = (F.dropout(weights, dropout_p) if dropout_p else weights) @ value
    return cast(output if blind is None else torch.where(blind, 0, output), dtype)


def _result_type(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> torch.dtype:
    if mask is not None and not (mask.is_floating_point() or mask.dtype == torch.bool):
        raise RuntimeError(f"attn_mask must hold booleans or floats, got {mask.dtype}")
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise RuntimeError("query, key and value must each have at least two dims")
    if is_autocast(query.device) and query.dtype != torch.float64:
        return torch.get_autocast_dtype(query.device.type)
    if not query.dtype == key.dtype == value.dtype:
        types = f"{query.dtype}, {key.dtype} and {value.dtype}"
        raise RuntimeError(f"query, key and value must have one dtype, got {types}")
    return query.dtype


def _additive_mask(mask: Tensor | None, is_causal: bool, scores: Tensor) -> Tensor | None:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    if is_causal:
        future = torch.full(scores.shape[-2:], -math.inf, device=scores.device).triu(1)
        mask = future if mask is None else mask + future
    return None if mask is None else mask.to(scores.dtype)


@replaces("_safe_softmax", when=in_forward_mode)
def _safe_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    blind = input.isneginf().all(dim, keepdim=True)
    return torch.where(blind, 0, torch.where(blind, 0, input).softmax(dim, dtype=dtype))


@replaces(is_left_aligned, when=always)
def _is_left_aligned(*_: Tensor) -> bool:
    return False
