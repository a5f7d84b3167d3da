"""Chosen rows and columns of a Jacobian, and the masks that other transforms take too."""

from functx._masked.heads import call_and_choose
from functx._masked.jacobians import masked_jacfwd, masked_jacrev
from functx._masked.masks import Mask, check_mask
from functx._masked.positions import take

__all__ = ["Mask", "call_and_choose", "check_mask", "masked_jacfwd", "masked_jacrev", "take"]
