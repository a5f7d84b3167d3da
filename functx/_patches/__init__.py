"""Sliding patches in any number of dims."""

from functx._patches.scale_grad import scale_grad
from functx._patches.unfold import normalized_unfold, patch_counts, unfold

__all__ = ["normalized_unfold", "patch_counts", "scale_grad", "unfold"]
