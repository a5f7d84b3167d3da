"""Trading memory for a second run of a function, under any transform."""

from functx._checkpoint.transform import checkpoint

__all__ = ["checkpoint"]
