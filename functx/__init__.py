"""The function transforms that `torch.func` lacks."""

from functx import plot
from functx._checkpoint import checkpoint
from functx._control import cond, scan, while_loop
from functx._dedup import Dedup, dedup, unique
from functx._masked import masked_jacfwd, masked_jacrev
from functx._patches import fold, normalized_unfold, patch_counts, patchwise, scale_grad, unfold
from functx._per_sample import (
    Clipped,
    SampleJacobian,
    clipped_grad,
    ntk,
    per_sample_jacrev,
    per_sample_linearize,
    per_sample_norms,
)
from functx._portable import transformable
from functx._root import custom_root
from functx._segments import bincount, segment_reduce, segment_softmax
from functx._sparse import (
    SparseMatrix,
    Sparsity,
    hessian_sparsity,
    jacobian_sparsity,
    sparse_hessian,
    sparse_jacobian,
)
from functx._trees import Unravel, params_of, ravel_pytree, unravel
from functx._vmap import vmap

__all__ = [
    "Clipped",
    "Dedup",
    "SampleJacobian",
    "SparseMatrix",
    "Sparsity",
    "Unravel",
    "bincount",
    "checkpoint",
    "clipped_grad",
    "cond",
    "custom_root",
    "dedup",
    "fold",
    "hessian_sparsity",
    "jacobian_sparsity",
    "masked_jacfwd",
    "masked_jacrev",
    "normalized_unfold",
    "ntk",
    "params_of",
    "patch_counts",
    "patchwise",
    "per_sample_jacrev",
    "per_sample_linearize",
    "per_sample_norms",
    "plot",
    "ravel_pytree",
    "scale_grad",
    "scan",
    "segment_reduce",
    "segment_softmax",
    "sparse_hessian",
    "sparse_jacobian",
    "transformable",
    "unfold",
    "unique",
    "unravel",
    "vmap",
    "while_loop",
]
