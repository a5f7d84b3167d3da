"""Sliding patches in any number of dims."""

from functx._patches.fold import fold
from functx._patches.patchwise import patchwise
from functx._patches.scale_grad import scale_grad
from functx._patches.unfold import normalized_unfold, patch_counts, unfold

__all__ = ["fold", "normalized_unfold", "patch_counts", "patchwise", "scale_grad", "unfold"]
