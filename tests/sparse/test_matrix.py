"""`SparseMatrix`: conversions, products and travel through transforms."""

import pickle

import numpy as np
import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

from functx import SparseMatrix, Sparsity, ravel_pytree
from tests.sparse.oracles import point

MASK = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]]).bool()


def pair(*lead):
    dense = point(*lead, 3, 4) * MASK
    return SparseMatrix(dense[..., MASK], Sparsity(MASK)), dense


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # torch 2.11, even when told
@pytest.mark.parametrize("lead", [(), (2,), (2, 3)])
def test_conversions(lead):
    matrix, dense = pair(*lead)
    assert matrix.shape == dense.shape
    assert_close(matrix.to_dense(), dense)
    assert matrix.to_sparse_csr().layout == torch.sparse_csr
    assert_close(matrix.to_sparse_csr().to_dense(), dense)
    assert_close(pickle.loads(pickle.dumps(matrix)).to_dense(), dense)


def test_scipy_gets_a_copy():
    matrix, dense = pair()
    matrix.values.requires_grad_()
    converted = matrix.to_scipy()
    assert_close(torch.tensor(converted.toarray()), dense)
    converted.data[:], converted.indices[:] = 0, 0
    assert_close(matrix.to_dense(), dense)
    assert SparseMatrix(matrix.values.bfloat16(), matrix.pattern).to_scipy().dtype == np.float32


@pytest.mark.parametrize("lead", [(), (2,), (5, 1)])
@pytest.mark.parametrize("shape", [(4,), (4, 2), (2, 4, 4), (4, 0)])
def test_products_broadcast_as_matmul_does(lead, shape):
    matrix, dense = pair(*lead)
    right = point(*shape)
    left = right[:3] if right.ndim == 1 else right.mT[..., :3]
    assert_close(matrix @ right, dense @ right)
    assert_close(left @ matrix, left @ dense)
    assert_close(matrix @ right.numpy(force=True), dense @ right)
    assert_close(left.numpy(force=True) @ matrix, left @ dense)


def test_long_sums_of_bfloat16():
    row = SparseMatrix(torch.ones(600).bfloat16(), Sparsity(torch.ones(1, 600).bool()))
    assert_close(row @ torch.ones(600).bfloat16(), torch.tensor([600]).bfloat16())
    gradient = grad(lambda v: (v @ row).sum())(torch.ones(1).bfloat16())
    assert_close(gradient, torch.tensor([600]).bfloat16())


def test_it_is_a_pytree():
    (matrix, dense), v = pair(2), point(4)
    assert_close(vmap(lambda m: m @ v)(matrix), dense @ v)
    gradient = grad(lambda m: (m @ v).sum())(matrix)
    assert_close(gradient.to_dense(), (v * MASK).expand(2, 3, 4))
    tangent, dense_tangent = pair(2)
    assert_close(jvp(lambda m: m @ v, (matrix,), (tangent,))[1], dense_tangent @ v)
    flat, restore = ravel_pytree({"a": matrix})
    assert list(restore.slices) == ["a.values"]
    assert_close(restore(flat)["a"].to_dense(), dense)


def test_bad_use():
    matrix, _ = pair()
    with pytest.raises(ValueError, match=r"values must have shape \[\.\.\., 5\].*\(5, 2\)"):
        SparseMatrix(point(5, 2), matrix.pattern)
    with pytest.raises(TypeError, match="pattern must be a Sparsity"):
        SparseMatrix(matrix.values, MASK)
    with pytest.raises(ValueError, match=r"operand of @ must have shape \[4\].*\(5,\)"):
        matrix @ point(5)
    with pytest.raises(ValueError, match=r"operand of @ must have shape \[3\]"):
        point(3, 4) @ matrix
    with pytest.raises(ValueError, match=r"SciPy holds one matrix.*\(2, 3, 4\)"):
        pair(2)[0].to_scipy()
    for convert in (SparseMatrix.to_scipy, SparseMatrix.to_sparse_csr):
        with pytest.raises(ValueError, match="cannot run inside vmap"):
            vmap(convert)(pair(2)[0])
