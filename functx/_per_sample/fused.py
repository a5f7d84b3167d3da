"""torch's own kernels, for a graph that is batched and then differentiated just once.

`transformable` spells these operators out, because it cannot know that. Here they are right, and
take less time and memory.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# `vmap` runs attention's kernel on each sample in turn, and warns that this may be slow.
FALLBACK_WARNING = "There is a performance drop.*_scaled_dot_product"
_MANY_SCORES = 2**14  # of one sample, from which that is quicker than products and a softmax


def _is_of_one_type(input: Tensor, *args: Any, **kwargs: Any) -> bool:
    return all(x.dtype == input.dtype for x in (*args, *kwargs.values()) if isinstance(x, Tensor))


def _is_large_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *_: Any,
    **__: Any,
) -> bool:
    is_plain = query.is_cpu and query.ndim == 4 and not dropout_p
    if not is_plain or (attn_mask is not None and attn_mask.requires_grad):
        return False
    return math.prod(query.shape[:3]) * key.shape[-2] >= _MANY_SCORES


# From each function to whether a call with these arguments is to keep its kernel.
KEEPS_KERNEL: dict[Any, Callable[..., bool]] = {
    F.layer_norm: _is_of_one_type,
    torch.layer_norm: _is_of_one_type,
    F.scaled_dot_product_attention: _is_large_attention,
}
