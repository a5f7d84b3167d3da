"""Private kernels that stock modules call, and that a `TorchFunctionMode` may have to replace."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# `TransformerEncoder` reads its padding mask's values with this, which `vmap` cannot do.
is_left_aligned = torch._nested_tensor_from_mask_left_aligned
pack_padded = torch._pack_padded_sequence
pad_packed = torch._pad_packed_sequence


def is_held_elsewhere(x: Tensor) -> bool:
    """Whether a view, a transform's wrapper or a graph holds `x`, besides its Python object."""
    return x._use_count() > 1  # type: ignore[attr-defined]


def project_for_attention(
    q: Tensor, k: Tensor, v: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Sequence[Tensor]:
    """Stands in for the helper of `MultiheadAttention` that makes the queries, keys and values.

    That selects each from one product, so that its backward pass sums three padded copies.
    """
    if q is k and k is v:
        packed = torch.unflatten(F.linear(q, weight, bias), -1, (3, q.shape[-1]))
        return packed.movedim(-2, 0).contiguous().unbind()
    return F._in_projection_packed(q, k, v, weight, bias)  # type: ignore[attr-defined]


def check_padding_mask(mask: Tensor, length: int, batch_size: int) -> None:
    """Stands in for another of its helpers, whose messages the compiler cannot trace."""
    if mask.shape[0] != batch_size or mask.shape[1] != length:
        raise AssertionError(
            f"key_padding_mask must have shape {(batch_size, length)}, got {tuple(mask.shape)}"
        )
