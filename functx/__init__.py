"""The function transforms that `torch.func` lacks."""

from functx._trees import Unravel, params_of, ravel_pytree, unravel

__all__ = ["Unravel", "params_of", "ravel_pytree", "unravel"]
