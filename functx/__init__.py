"""The function transforms that `torch.func` lacks."""

from functx._dedup import Dedup, dedup, unique
from functx._masked import masked_jacfwd, masked_jacrev
from functx._patches import normalized_unfold, patch_counts, scale_grad, unfold
from functx._segments import bincount
from functx._trees import Unravel, params_of, ravel_pytree, unravel

__all__ = [
    "Dedup",
    "Unravel",
    "bincount",
    "dedup",
    "masked_jacfwd",
    "masked_jacrev",
    "normalized_unfold",
    "params_of",
    "patch_counts",
    "ravel_pytree",
    "scale_grad",
    "unfold",
    "unique",
    "unravel",
]
