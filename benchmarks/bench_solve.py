"""The algebra of sparse matrices, linear solves and roots. Peaks leave out SuperLU's own memory."""

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import splu

from benchmarks.bench_sparse import bratu, grid
from benchmarks.harness import Work, case
from functx import SparseMatrix, Sparsity, custom_root, jacobian_sparsity, sparse_jacobian

SPLU = "SciPy's `splu` and two solves"
TUNED = {
    "permc_spec": "MMD_AT_PLUS_A",
    "diag_pivot_thresh": 0.01,
    "options": {"SymmetricMode": True},
}


def as_tensors(like, *arrays):
    return [torch.from_numpy(array).to(like.device) for array in arrays]


def solve_and_backward(side: int, scale: int, tuned: bool) -> Work:
    u = grid(side, scale).double() / 2
    matrix, b = sparse_jacobian(bratu)(u), bratu(u).flatten()
    stored, right = matrix.to_scipy(), b.numpy(force=True)
    rows, columns = stored.tocoo().coords

    def with_functx():
        inputs = [x.detach().requires_grad_() for x in (matrix.values, b)]
        x = SparseMatrix(inputs[0], matrix.pattern).solve(inputs[1])
        return x, *torch.autograd.grad(x.square().sum(), inputs)

    def by_hand(**options):
        lu = splu(stored.tocsc(), **options)
        x = lu.solve(right)
        adjoint = lu.solve(2 * x, "T")
        return as_tensors(b, x, -adjoint[rows] * x[columns], adjoint)

    others = {"the same, tuned for a symmetric pattern": lambda: by_hand(**TUNED)} if tuned else {}
    return Work(with_functx, {SPLU: by_hand, **others}, tolerance=1e-8)


@case("`solve`, forward and backward: Bratu on 316×316", target=1 / 1.25, against=SPLU, scales=(1,))
def solve_bratu(scale: int) -> Work:
    return solve_and_backward(316, scale, tuned=True)


@case("The same on 64×64")
def solve_bratu_small(scale: int) -> Work:
    return solve_and_backward(64, scale, tuned=False)


@case("Levenberg-Marquardt step from a Jacobian: 30 cameras, 1,000 points seen 5 times")
def solve_normal_equations(scale: int) -> Work:
    points, random = 1000 * scale, np.random.default_rng(0)
    cameras = random.random((points, 30)).argsort()[:, :5].reshape(-1, 1)
    own = 270 + 3 * np.arange(points).repeat(5)[:, None]
    columns = np.hstack([9 * cameras + np.arange(9), own + np.arange(3)]).repeat(2, 0)
    parts = random.normal(size=columns.size), columns.ravel(), 12 * np.arange(len(columns) + 1)
    stored = scipy.sparse.csr_array(parts)
    J = SparseMatrix(torch.tensor(stored.data), Sparsity(stored))
    stored, r = J.to_scipy(), torch.randn(len(columns), dtype=torch.float64)
    damping = scipy.sparse.eye_array(stored.shape[1]) / 10

    def by_hand():  # With SuperLU's defaults, this fills in and takes tens of times as long.
        lu = splu((stored.T @ stored + damping).tocsc(), **TUNED)
        return as_tensors(r, lu.solve(stored.T @ r.numpy(force=True)))

    return Work(
        lambda: (J.T @ J).add_diagonal(0.1).solve(r @ J),
        {"SciPy, tuned for a symmetric pattern": by_hand},
        tolerance=1e-8,
    )


@case("Gradient through a known root by `custom_root`, checked: Bratu on 64×64 with a source")
def root_bratu(scale: int) -> Work:
    u = grid(64, scale).double() / 2
    source, side = bratu(u), len(u)
    root = custom_root(
        lambda u, f: bratu(u) - f, lambda u, f: u, pattern=jacobian_sparsity(bratu)(u)
    )
    line = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side))
    laplacian = scipy.sparse.kronsum(line, line, format="csc")

    def with_functx():
        f = source.detach().requires_grad_()
        return torch.autograd.grad(root(u, f).square().sum(), f)

    def by_hand():
        x = u.numpy(force=True).ravel()
        jacobian = laplacian - scipy.sparse.diags_array(6 * np.exp(x) / (side + 1) ** 2)
        return as_tensors(u, splu(jacobian.tocsc()).solve(2 * x, "T").reshape(u.shape))

    return Work(with_functx, {"the adjoint equation, derived by hand": by_hand}, tolerance=1e-8)
