"""Sparse Jacobians and Hessians: detect the pattern, colour it, take one product per colour.

`coloring`, `detection` and `superlu` need the `sparse` extra, and are imported on first use.
"""

from functx._sparse.matrix import SparseMatrix
from functx._sparse.pattern import Sparsity
from functx._sparse.solving import Factorization
from functx._sparse.transforms import (
    hessian_sparsity,
    jacobian_sparsity,
    sparse_hessian,
    sparse_jacobian,
)

__all__ = [
    "Factorization",
    "SparseMatrix",
    "Sparsity",
    "hessian_sparsity",
    "jacobian_sparsity",
    "sparse_hessian",
    "sparse_jacobian",
]
