"""Chosen rows and columns of a Jacobian."""

from functx._masked.jacobians import masked_jacfwd, masked_jacrev

__all__ = ["masked_jacfwd", "masked_jacrev"]
