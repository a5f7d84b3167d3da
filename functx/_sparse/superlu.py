"""One matrix factorised by SciPy's SuperLU: its ordering, and the test for singularity."""

from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import structural_rank
from scipy.sparse.linalg import splu
from torch.linalg import LinAlgError

Array: TypeAlias = np.ndarray[Any, Any]

# With a strong diagonal, a pivot stays on it while it is at least this share of its column.
_PIVOT_SHARE = 0.01
# A solve is refined if its componentwise backward error is over this many roundings.
_ROUNDINGS = 32


class Factors:
    """The LU factors of a square matrix, given by its entries in row-major order.

    Raises:
        LinAlgError: If the matrix is singular to working precision.
    """

    def __init__(self, values: Array, rows: Array, columns: Array, size: int) -> None:
        self._lu, self._refines = None, False
        if not np.isfinite(values).all():
            return  # The solution is NaN, as a dense one would be.
        starts = np.searchsorted(rows, np.arange(size + 1)).astype(np.int32)
        self._matrix = matrix = csr_array((values, columns.astype(np.int32), starts), (size, size))
        with np.errstate(all="ignore"):
            self._scales, matrix.data, options = _strategy(matrix, rows, columns)
            try:
                self._lu = splu(matrix.tocsc(), **options)
            except RuntimeError as error:
                raise _singular(f"SuperLU says: {error}", values.dtype) from error
            self._probe()

    def solve(self, b: Array, adjoint: bool) -> Array:
        """`A⁻¹ b` or `A⁻ᴴ b`, for `b` of shape `[n, k]`."""
        if self._lu is None:
            return np.full_like(b, np.nan)
        with np.errstate(all="ignore"):
            b, side = self._scales[:, None] * b, "H" if adjoint else "N"
            x = self._lu.solve(b, side)
            if self._refines:
                product = (self._matrix.T @ x.conj()).conj() if adjoint else self._matrix @ x
                x += self._lu.solve(b - product, side)
            return self._scales[:, None] * x

    def _probe(self) -> None:
        """Two solves tell whether any digit of a solution can be trusted, and whether to refine.

        With `x = A⁻¹ b` and `z = A⁻ᴴ sign(x)`, changing each entry of `A` by a share `ε` can change
        the 1-norm of `x` by `ε |z|ᵀ |A| |x|`. Unlike the usual condition number, that does not
        mistake a badly scaled matrix, such as one with penalty terms, for a singular one.
        """
        assert self._lu is not None
        matrix, sizes, eps = self._matrix, abs(self._matrix), np.finfo(self._matrix.dtype).eps
        weights = np.random.default_rng(0).uniform(1, 2, matrix.shape[0])
        b = (sizes.sum(1) * weights).astype(sizes.dtype)
        x = self._lu.solve(b)
        z, terms = self._lu.solve(np.sign(x), "H"), sizes @ abs(x)
        condition = (abs(z) * (terms / abs(x).sum())).sum()
        if not condition * eps < 0.5:
            raise _singular(f"its condition number is about {condition:.0e}", matrix.dtype)
        self._refines = bool((abs(b - matrix @ x) > _ROUNDINGS * eps * (terms + b)).any())


def _strategy(
    matrix: csr_array, rows: Array, columns: Array
) -> tuple[Array, Array, dict[str, Any]]:
    """Powers of two to scale both rows and columns by, the scaled values, and `splu`'s options.

    Where pivots can stay on the diagonal, as in most meshes and normal equations, an ordering of
    `A + Aᵀ` leaves far less fill than SuperLU's default, which allows for any pivots.
    """
    diagonal, size = abs(matrix.diagonal()), matrix.shape[0]
    if diagonal.all():
        scales = np.ldexp(np.ones_like(diagonal), -(np.frexp(diagonal)[1] // 2))
        scaled = matrix.data * scales.take(rows) * scales.take(columns)
        if abs(scaled).max() <= 10:
            # Minimum degree takes quadratic time over a full row or column, which COLAMD skips.
            fullest = max(np.diff(matrix.indptr).max(), np.bincount(columns).max())
            return (
                scales,
                scaled,
                {
                    "permc_spec": "COLAMD" if 2 * fullest > size else "MMD_AT_PLUS_A",
                    "diag_pivot_thresh": _PIVOT_SHARE,
                    "options": {"SymmetricMode": True},
                },
            )
    elif (rank := structural_rank(matrix != 0)) < size:  # SuperLU may crash on such a matrix.
        raise _singular(f"its zeros allow a rank of at most {rank} of {size}", matrix.dtype)
    return np.ones_like(diagonal), matrix.data, {}


def _singular(reason: str, dtype: Any) -> LinAlgError:
    wider = ", or use float64" if np.finfo(dtype).bits < 64 else ""
    return LinAlgError(
        f"the matrix is singular to the precision of {dtype} ({reason}); add the condition that "
        f"it lacks, such as one on the boundary, or regularise it with .add_diagonal(d){wider}"
    )
