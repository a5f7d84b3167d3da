"""Chosen rows and columns of a Jacobian, and the masks that other transforms take too."""

from functx._masked.dropped import refusing_nan
from functx._masked.heads import Start, head_below, starts_below
from functx._masked.jacobians import masked_jacfwd, masked_jacrev
from functx._masked.masks import Mask, check_mask, choose
from functx._masked.positions import take

__all__ = [
    "Mask",
    "Start",
    "check_mask",
    "choose",
    "head_below",
    "masked_jacfwd",
    "masked_jacrev",
    "refusing_nan",
    "starts_below",
    "take",
]
