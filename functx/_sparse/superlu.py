"""One matrix factorised by SciPy's SuperLU: its ordering, and the test for singularity."""

from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import structural_rank
from scipy.sparse.linalg import spilu, splu
from torch.linalg import LinAlgError

Array: TypeAlias = np.ndarray[Any, Any]

# With a strong diagonal, a pivot stays on it while it is at least a hundredth of its column.
_ON_THE_DIAGONAL: dict[str, Any] = {
    "permc_spec": "MMD_AT_PLUS_A",
    "diag_pivot_thresh": 0.01,
    "options": {"SymmetricMode": True},
}
# Solves are refined if the componentwise backward error of one is over this many roundings.
_ROUNDINGS = 32
_REFINEMENTS, _SCALINGS = 5, 4  # the most of each
# Minimum degree spends about the square of its length on a row, and a factorisation spends at
# least this much on each entry.
_WORK_PER_ENTRY = 300


class Factors:
    """The LU factors of a square matrix, given by its entries in row-major order.

    Raises:
        LinAlgError: If the matrix is singular to working precision.
    """

    def __init__(self, values: Array, rows: Array, columns: Array, size: int) -> None:
        self._lu: Any = None
        if not np.isfinite(values).all():
            return  # The solution is NaN, as a dense one would be.
        starts = np.searchsorted(rows, np.arange(size + 1)).astype(np.int32)
        matrix = csr_array((values, columns.astype(np.int32), starts), (size, size))
        with np.errstate(all="ignore"):
            scales, matrix.data, options = _strategy(matrix, rows, columns)
            self._order: Any = _border_last(matrix) if options else None
            if self._order is None:
                self._order = slice(None)
            else:
                matrix, options["permc_spec"] = matrix[self._order][:, self._order], "NATURAL"
            self._matrix, self._sizes = matrix, abs(matrix)
            self._left = self._right = scales[self._order, None]
            self._factorize(options)

    def solve(self, b: Array, adjoint: bool) -> Array:
        """`A⁻¹ b` or `A⁻ᴴ b`, for `b` of shape `[n, k]`."""
        if self._lu is None:
            return np.full_like(b, np.nan)
        before, after = (self._right, self._left) if adjoint else (self._left, self._right)
        matrix, sizes = (self._matrix.T, self._sizes.T) if adjoint else (self._matrix, self._sizes)
        with np.errstate(all="ignore"):
            b, side, last = before * b[self._order], "H" if adjoint else "N", np.inf
            x = self._lu.solve(b, side)
            for _ in range(_REFINEMENTS * self._refines):
                miss = b - ((matrix @ x.conj()).conj() if adjoint else matrix @ x)
                error = np.fmax.reduce(abs(miss) / (sizes @ abs(x) + abs(b)), None, initial=0)
                if not 4 * np.finfo(b.dtype).eps < error <= last:
                    break
                x, last = x + self._lu.solve(miss, side), error
            x[self._order] = after * x
        return x

    def _factorize(self, options: dict[str, Any]) -> None:
        """Two solves tell whether the pivots were good, and whether any digit can be trusted.

        With `x = A⁻¹ b` and `z = A⁻ᴴ sign(x)`, changing each entry of `A` by a share `ε` can change
        the 1-norm of `x` by `ε |z|ᵀ |A| |x|`. Unlike the usual condition number, that does not
        mistake a badly scaled matrix, such as one with penalty terms, for a singular one. Pivots
        are chosen by size, so such a matrix may need its rows divided by `|A| |x|`.
        """
        dtype = self._matrix.dtype
        eps, weights = np.finfo(dtype).eps, np.random.default_rng(0).uniform(1, 2, len(self._left))
        for _ in range(_SCALINGS):
            try:
                self._lu = splu(self._matrix.tocsc(), **options)
            except RuntimeError as error:
                raise _singular(f"SuperLU says: {error}", dtype) from error
            b = (self._sizes.sum(1) * weights).astype(self._sizes.dtype)
            x = self._lu.solve(b)
            z, terms = self._lu.solve(np.sign(x), "H"), self._sizes @ abs(x)
            condition = (abs(z) * (terms / abs(x).sum())).sum()
            miss = (abs(b - self._matrix @ x) / (terms + b)).max()
            if condition * eps < 0.5 and miss < eps**0.5:
                # Pivots off the diagonal may suit this `b` and no other.
                self._refines = bool(miss > _ROUNDINGS * eps or not options)
                return
            scales = np.ldexp(np.ones_like(terms), -np.frexp(terms)[1])[:, None]
            self._left, self._matrix = scales * self._left, csr_array(self._matrix * scales)
            self._sizes = abs(self._matrix)
        raise _singular(f"its condition number is about {condition:.0e}", dtype)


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
            return scales, scaled, dict(_ON_THE_DIAGONAL)
    elif (rank := structural_rank(matrix != 0)) < size:  # SuperLU may crash on such a matrix.
        raise _singular(f"its zeros allow a rank of at most {rank} of {size}", matrix.dtype)
    return np.ones_like(diagonal), matrix.data, {}


def _border_last(matrix: csr_array) -> Array | None:
    """An order of elimination that ends with the long rows and columns, or None if they are few.

    COLAMD skips such rows too, but fills the matrix in if they are just too short for that.
    """
    size = matrix.shape[0]
    lengths = np.maximum(np.diff(matrix.indptr), np.bincount(matrix.indices, minlength=size))
    is_long = lengths > max(size**0.5, 10 * matrix.nnz / size)
    if (lengths[is_long] ** 2).sum() <= _WORK_PER_ENTRY * matrix.nnz:
        return None
    inner = np.flatnonzero(~is_long)
    rest = matrix[inner][:, inner].tocsc()
    rest.data = (rest.indices == np.arange(len(inner)).repeat(np.diff(rest.indptr))).astype(float)
    # SciPy orders only as it factorises, and this factorisation drops everything.
    ranks = spilu(rest, drop_tol=1, fill_factor=1, **_ON_THE_DIAGONAL).perm_c
    return np.concatenate([inner[ranks.argsort()], np.flatnonzero(is_long)])


def _singular(reason: str, dtype: Any) -> LinAlgError:
    wider = ", or use float64" if np.finfo(dtype).bits < 64 else ""
    return LinAlgError(
        f"the matrix is singular to the precision of {dtype} ({reason}); add the condition that "
        f"it lacks, such as one on the boundary, or regularise it with .add_diagonal(d){wider}"
    )
