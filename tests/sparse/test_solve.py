"""`SparseMatrix.solve` equals the dense solve, factorises once, and refuses singular matrices."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.func import grad, hessian, jvp, linearize, vmap
from torch.linalg import LinAlgError
from torch.testing import assert_close

from functx import SparseMatrix, Sparsity, sparse_jacobian
from functx._sparse import superlu
from tests.nesting import assert_lawful, assert_nests, assert_stays_on_meta
from tests.sparse.oracles import filled, point

MASK = torch.tensor([[1, 0, 1], [1, 1, 0], [0, 1, 1]]).bool()
PATTERN = Sparsity(MASK)
VALUES = torch.tensor([2.0, 1.25, 1.5, 3, 1, 2.5], dtype=torch.float64)


def sparse(values, b):
    return SparseMatrix(values, PATTERN).solve(b)


def plain(values, b):
    """Through the inverse, as torch's own `solve` has wrong derivatives under some transforms."""
    return torch.linalg.inv(filled(MASK, values)) @ b


def of_scipy(matrix, dtype=torch.float64):
    matrix = scipy.sparse.csr_array(matrix).sorted_indices()
    return SparseMatrix(torch.tensor(matrix.data, dtype=dtype), Sparsity(matrix))


def neumann(size, dims, seed=0):
    """The Laplacian of a grid with uneven coefficients and no boundary condition."""
    step = scipy.sparse.diags_array([1.0, -1.0], offsets=[0, 1], shape=(size - 1, size))
    if dims == 2:
        eye = scipy.sparse.eye_array(size)
        step = scipy.sparse.vstack([scipy.sparse.kron(step, eye), scipy.sparse.kron(eye, step)])
    weights = np.random.default_rng(seed).uniform(0.1, 1, step.shape[0])
    return (step.T @ scipy.sparse.diags_array(weights) @ step).toarray()


@pytest.fixture
def factorizations(monkeypatch):
    """A list that gains an item for each factorisation."""
    made, splu = [], superlu.splu
    monkeypatch.setattr(superlu, "splu", lambda *a, **k: made.append(k) or splu(*a, **k))
    return made


def test_lawful():
    assert_lawful(sparse, plain, VALUES, point(3))
    assert_nests(sparse, plain, torch.stack([VALUES, VALUES + 1]), point(3, 2), depth=2)
    assert_stays_on_meta(sparse, VALUES, point(3))


@pytest.mark.parametrize("lead", [(), (2,), (5, 1), (0, 1)])
@pytest.mark.parametrize("shape", [(3,), (3, 3), (2, 3, 4), (4, 1, 1, 3, 2), (3, 0)])
def test_leading_dims_broadcast(lead, shape):
    values, b = (VALUES + point(*lead, 6) / 4).requires_grad_(), point(*shape).requires_grad_()
    got, wanted = (f(values, b) for f in (sparse, plain))
    assert_close(got, wanted)
    assert_close(*(torch.autograd.grad(x.sin().sum(), (values, b)) for x in (got, wanted)))


def test_complex():
    args = (VALUES + 1j * point(6)).requires_grad_(), (point(3, 2) * (1 + 2j)).requires_grad_()
    assert_close(sparse(*args), plain(*args))
    assert torch.autograd.gradcheck(sparse, args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(sparse, args, check_fwd_over_rev=True)
    assert_close(sparse(VALUES, args[1]), plain(VALUES + 0j, args[1]))


def test_lists_arrays_and_integers():
    wanted = plain(VALUES, torch.tensor([0.1, 2, 3], dtype=torch.float64))
    for b in ([0.1, 2, 3], np.array([0.1, 2, 3])):
        assert_close(sparse(VALUES, b), wanted, rtol=1e-14, atol=0)
    assert_close(sparse([2, 1, 1, 3, 1, 2], [3, 4, 3]), torch.ones(3))
    assert SparseMatrix([], Sparsity(MASK[:0, :0])).solve([]).shape == (0,)


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")  # in `linearize`
def test_linearize_records_the_solve():
    args, tangents = (VALUES, point(3)), (point(6), point(3))
    assert_close(linearize(sparse, *args)[1](*tangents), jvp(plain, args, tangents)[1])


def test_batched_cotangents_of_plain_autograd():
    def second_order(f):
        args = VALUES.clone().requires_grad_(), VALUES[:3].clone().requires_grad_()
        first = torch.autograd.functional.jacobian(f, args, create_graph=True, vectorize=True)
        return first, torch.autograd.grad(sum(x.square().sum() for x in first), args)

    assert_close(second_order(sparse), second_order(plain))


def test_a_sparse_jacobian_through_a_solve_of_each_block():
    def f(solve):
        return lambda x: solve(VALUES + x[:, :6], x[:, 6:, None])

    x = point(4, 9) / 4
    got = sparse_jacobian(f(sparse))(x)
    assert got.pattern.nnz == 4 * 3 * 9
    assert_close(got.to_dense(), torch.autograd.functional.jacobian(f(plain), x).view(12, 36))


def test_one_factorisation_serves_everything(factorizations):
    sides = point(4, 3, 2)
    hessian(lambda values: vmap(sparse, (None, 0))(values, sides).sum())(VALUES)
    assert len(factorizations) == 1
    vmap(grad(lambda values: sparse(values, VALUES[:3]).sum()))(VALUES + point(2, 6) / 4)
    assert len(factorizations) == 3
    matrix = SparseMatrix(VALUES.clone().requires_grad_(), PATTERN)
    loss = matrix.solve(matrix.solve(point(3))).sum()
    del matrix
    loss.backward()
    assert len(factorizations) == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda matrix: matrix.values.mul_(2),
        lambda matrix: matrix.values.data.mul_(2),
        lambda matrix: matrix.values.numpy().__imul__(2),
        lambda matrix: setattr(matrix, "values", matrix.values.float()),
        lambda matrix: setattr(matrix, "pattern", Sparsity(MASK.T)),
    ],
)
def test_no_factorisation_outlives_its_values(change):
    matrix, b = SparseMatrix(VALUES.clone(), PATTERN), torch.randn(3)
    matrix.solve(b)
    change(matrix)
    assert_close(matrix.solve(b), torch.linalg.solve(matrix.to_dense(), b.to(matrix.values.dtype)))


def test_a_solved_matrix_is_stored_without_its_factors():
    matrix, b = SparseMatrix(VALUES, PATTERN), point(3)
    x = matrix.solve(b)
    for twin in (pickle.loads(pickle.dumps(matrix)), copy.deepcopy(matrix)):
        assert list(vars(twin)) == ["values", "pattern"]
        assert_close(twin.solve(b), x)


def test_threads_share_a_matrix():
    matrix, sides = of_scipy(neumann(12, 2) + np.eye(144)), point(32, 144)
    with ThreadPoolExecutor(4) as pool:
        got = torch.stack(list(pool.map(matrix.solve, sides)))
    assert_close(got @ matrix.to_dense().T, sides)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("size", "dims"), [(2, 1), (3, 1), (4, 1), (50, 1), (2, 2), (3, 2), (12, 2)]
)
def test_a_pure_neumann_problem_is_singular(dtype, size, dims):
    for seed in range(10):
        matrix = of_scipy(neumann(size, dims, seed), dtype)
        with pytest.raises(LinAlgError, match=r"singular .* boundary"):
            matrix.solve(torch.ones(size**dims, dtype=dtype))


@pytest.mark.parametrize(
    "dense",
    [
        [[0.0]],
        [[1.0, 1], [0, 0]],
        [[1.0, 2], [2, 4]],
        [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]],
        [[1.0, 1, 1], [1, 0, 0], [1, 0, 0]],
        scipy.linalg.block_diag(neumann(9, 1), 1e-30 * np.eye(2)),
    ],
)
def test_other_singular_matrices(dense):
    with pytest.raises(LinAlgError, match="singular"):
        of_scipy(np.array(dense)).solve([1.0] * len(dense))


def test_one_singular_example_of_a_batch():
    with pytest.raises(LinAlgError, match="singular"):
        vmap(sparse, (0, None))(torch.stack([VALUES, 0 * VALUES]), point(3))


@pytest.mark.parametrize(("rows", "columns"), [(1, 0), (0, 1), (1, 1)])
def test_bad_scaling_is_no_singularity(rows, columns):
    dense, b = neumann(6, 2) + np.eye(36), point(36)
    scales = 10.0 ** np.random.default_rng(0).integers(-15, 15, 36)
    matrix = of_scipy(scales[:, None] ** rows * dense * scales**columns)
    x = matrix.solve(b * torch.tensor(scales**rows)) * torch.tensor(scales**columns)
    assert_close(x, torch.linalg.solve(torch.tensor(dense), b))


@pytest.mark.parametrize("shift", [-0.1, 1.9, 2.3, "saddle point", "penalty"])
def test_the_residual_is_as_small_as_with_partial_pivoting(shift):
    dense = neumann(20, 2)
    if shift == "saddle point":
        dense = np.block([[dense, np.ones((400, 1))], [np.ones((1, 400)), np.zeros((1, 1))]])
    elif shift == "penalty":
        dense[0, 0] = 1e30
    else:
        dense -= shift * np.diag(dense.diagonal()) / 2
    matrix, b = of_scipy(dense), point(len(dense)).requires_grad_()
    x, A = matrix.solve(b), torch.tensor(dense)
    for y, side in ((x, A), (torch.autograd.grad(x, b, b)[0], A.T)):
        assert (side @ y - b).abs().max() < 1e-14 * (side.abs() @ y.abs()).max()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_long_rows_are_eliminated_last(factorizations, dtype):
    size, coupled = 9000, np.arange(3, 9000, 2)
    border = scipy.sparse.csr_array((1e-3 + 0 * coupled, (0 * coupled + 1, coupled)), (size, size))
    band = scipy.sparse.diags_array([1.0, 400, 2], offsets=[-1, 0, 1], shape=(size, size))
    matrix, b = (
        of_scipy(band + border + 2 * border.T, dtype),
        point(size).to(dtype).requires_grad_(),
    )
    x = matrix.solve(b)
    assert_close(matrix @ x, b)
    assert_close(torch.autograd.grad(x, b, b)[0] @ matrix, b)
    assert [options["permc_spec"] for options in factorizations] == ["NATURAL"]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_matrix_that_is_not_finite_spoils_only_its_own_solution(value):
    values, b = torch.stack([VALUES, VALUES]), point(3)
    values[0, 2] = value
    x = sparse(values, b)
    assert x[0].isnan().all()
    assert_close(x[1], plain(VALUES, b))


def test_bad_use():
    matrix = SparseMatrix(VALUES, PATTERN)
    with pytest.raises(ValueError, match=r"square matrix.*\(2, 3\).*least squares"):
        SparseMatrix(VALUES[:4], Sparsity(MASK[:2])).solve(point(2))
    with pytest.raises(ValueError, match=r"b must have shape \[3\] or \[\.\.\., 3, k\].*\(2, 3\)"):
        matrix.solve(point(2, 3))
    with pytest.raises(TypeError, match="b must be dense"):
        matrix.solve(matrix)
