"""Transposes, sums and products of `SparseMatrix` equal those of the dense matrices."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from functx import SparseMatrix, Sparsity, sparse_jacobian
from tests.nesting import assert_lawful, assert_stays_on_meta
from tests.sparse.oracles import filled, point

FIRST = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 0]]).bool()
SECOND = torch.tensor([[0, 0, 1, 0], [0, 1, 0, 1], [1, 0, 0, 0]]).bool()


def pair(mask, *lead, dtype=torch.float64):
    dense = torch.randn(*lead, *mask.shape, dtype=dtype) * mask
    return SparseMatrix(dense[..., mask], Sparsity(mask)), dense


def assert_same(matrix, dense):
    assert_close(matrix.to_dense(), dense)
    assert matrix.pattern == Sparsity(matrix.pattern.to_dense())  # sorted, and without repeats


@given(
    st.tuples(*[st.integers(0, 6)] * 3),
    st.floats(0, 1),
    st.sampled_from([((), ()), ((2,), ()), ((), (2,)), ((3, 1), (2,)), ((0,), ())]),
    st.sampled_from([torch.float64, torch.complex128]),
)
def test_random_matrices(sizes, density, leads, dtype):
    m, n, k = sizes
    torch.manual_seed(hash((sizes, density)))
    (a, A), (b, B), (c, C) = (
        pair(torch.rand(shape) < density, *lead, dtype=dtype)
        for shape, lead in zip([(m, n), (m, n), (n, k)], [*leads, leads[1]], strict=True)
    )
    assert_same(a.T, A.mT)
    assert_same(a + b, A + B)
    assert_same(a - b, A - B)
    assert_same(a + a, A + A)
    assert_same(a @ c, A @ C)
    assert_same(a.T @ a, A.mT @ A)
    assert_close(a.diagonal(), A.diagonal(0, -2, -1))
    d = point(*leads[1], min(m, n))
    padded = torch.nn.functional.pad(d, (0, n - min(m, n))).unsqueeze(-2)
    assert_same(a.add_diagonal(d), A + torch.eye(m, n) * padded)
    assert_same(a.add_diagonal(0.1), A + 0.1 * torch.eye(m, n, dtype=dtype))


@pytest.mark.parametrize("odd", [0, 3])
def test_products_with_many_outer_products_of_a_few_shapes(odd):
    """Six shapes are frequent, and the first rows have shapes of their own."""
    counts = torch.tensor([[20], [21], [22]]).repeat(100, 1)
    first = torch.rand(300, 40).argsort() < counts
    second = torch.rand(300, 30).argsort() < counts.sort(0).values.clamp(max=21)
    if odd:
        first[:odd], second[0] = torch.rand(odd, 40) < 0.2, False
    (a, A), (b, B) = pair(first, 2), pair(second)
    assert_same(a.T @ b, A.mT @ B)
    assert_same(b.T @ b, B.T @ B)
    weights = point(2, 40, 30)

    def weighed(values):
        return ((a.T @ SparseMatrix(values, b.pattern)).to_dense() * weights).sum()

    gradients = torch.vmap(torch.func.grad(weighed))(b.values.expand(2, -1))
    assert_close(gradients[1], (A @ weights).sum(0)[second])


def test_lawful():
    first, second = Sparsity(FIRST), Sparsity(SECOND)

    def sparse(a, b, d):
        a, b = SparseMatrix(a, first), SparseMatrix(b, second)
        results = a - b * d[0], (a / d[1].exp()) @ b.T, a.add_diagonal(d)
        return [x.to_dense() for x in results], a.diagonal()

    def plain(a, b, d):
        a, b = filled(FIRST, a), filled(SECOND, b)
        results = [a - b * d[0], (a / d[1].exp()) @ b.T, a + torch.eye(3, 4) * d[:, None]]
        return results, a.diagonal()

    args = point(6), point(4), point(3)
    assert_lawful(sparse, plain, *args)
    assert_stays_on_meta(sparse, *args)


@pytest.mark.parametrize("make", [float, np.float64, np.float32, np.array, torch.tensor])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scalars_keep_the_type(make, dtype):
    (a, A), s = pair(FIRST, dtype=dtype), make(2.0)
    for got, wanted in [(s * a, 2 * A), (a * s, 2 * A), (a / s, A / 2), (-a, -A)]:
        assert_same(got, wanted)
    assert_same(a.add_diagonal(s), A + 2 * torch.eye(3, 4, dtype=dtype))


def test_a_scalar_for_each_matrix():
    (a, A), s = pair(FIRST), point(5, 1, 1)
    assert_same(a * s, A * s)


def test_detach_and_to():
    a, A = pair(FIRST)
    a.values.requires_grad_()
    assert not a.detach().values.requires_grad
    assert a.to(torch.float32).values.requires_grad
    assert_same(a.to(dtype=torch.float32), A.float())
    assert a.to("meta").values.is_meta


def test_long_sums_of_bfloat16():
    row = SparseMatrix(torch.ones(600).bfloat16(), Sparsity(torch.ones(1, 600).bool()))
    assert_close((row @ row.T).values, torch.tensor([600]).bfloat16())


def test_patterns_are_worked_out_once_and_can_be_coloured():
    (a, A), (b, _) = pair(FIRST), pair(SECOND)
    first, again = ((x.T @ (x + b)).add_diagonal(1.0).pattern for x in (a, 2 * a))
    assert first is again
    assert (a + a.T.T).pattern is a.pattern
    normal = (a.T @ a).pattern
    assert_same(sparse_jacobian(lambda x: A.T @ (A @ x), normal)(point(4)), A.T @ A)
    assert pickle.loads(pickle.dumps(first)).num_colors == first.num_colors


def test_results_keep_no_operand_alive():
    a, _ = pair(FIRST)
    gc.disable()
    try:
        b, _ = pair(FIRST | SECOND)
        gone = weakref.ref(b.pattern)
        a + b, b + a, (b @ b.T).T, b.add_diagonal(1.0)
        del b
        assert gone() is None
    finally:
        gc.enable()


def test_no_dense_matrix_is_built():
    size = 300_000  # whose square does not fit in memory
    a = SparseMatrix(torch.ones(size - 1), Sparsity(scipy.sparse.eye_array(size, k=1)))
    assert (a.T @ a - a).add_diagonal(1.0).diagonal().sum() == 2 * size - 1
    column = SparseMatrix(torch.ones(size), Sparsity(torch.ones(size, 1).bool()))
    with pytest.raises(ValueError, match=r"90,000,000,000 terms .* A @ \(B @ v\)"):
        column @ column.T


def test_bad_use():
    (a, A), (many, _), (more, _) = pair(FIRST), pair(FIRST, 2), pair(FIRST, 3)
    for call in (lambda: a + A, lambda: A - a, lambda: a - 1, lambda: A.numpy(force=True) + a):
        with pytest.raises(TypeError, match=r"would be dense; use \.add_diagonal"):
            call()
    for other in (a.to_scipy(), A.detach().to_sparse()):
        for combine in (a.__add__, a.__rsub__, a.__matmul__, a.__rmatmul__):
            with pytest.raises(TypeError, match=r"convert it with SparseMatrix\("):
                combine(other)
    for call in (lambda: a * a, lambda: A * a, lambda: a / A[0]):
        with pytest.raises(TypeError, match="take a scalar"):
            call()
    with pytest.raises(ValueError, match=r"\(3, 4\) and \(4, 3\) cannot be added"):
        a + a.T
    with pytest.raises(ValueError, match=r"\(3, 4\) and \(3, 4\) cannot be multiplied"):
        a @ a
    with pytest.raises(ValueError, match=r"d must .* shape \[\.\.\., 3\].*\(4,\)"):
        a.add_diagonal(point(4))
    for call in (lambda: many + more, lambda: many @ more.T, lambda: many @ point(3, 4, 1)):
        with pytest.raises(ValueError, match=r"leading dims .* do not broadcast"):
            call()
