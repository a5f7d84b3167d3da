"""The seeds that a pattern keeps, and reading entries off their products."""

import pytest
import torch
from torch.func import jacrev
from torch.testing import assert_close

from functx import jacobian_sparsity, sparse_jacobian
from tests.sparse.oracles import point


def banded(x):
    return x.sin() * x.roll(1)


def cornered(x):
    """One dense block takes many colours for few entries."""
    return torch.cat([x[:10].softmax(0), x[10:].sin()])


@pytest.mark.parametrize("chunk_size", [None, 1, 2])
@pytest.mark.parametrize("f", [banded, cornered, lambda x: x * x[0]])
def test_chunks_of_seeds_that_are_kept_or_built(f, chunk_size):
    x = point(100)
    assert_close(sparse_jacobian(f, chunk_size=chunk_size)(x).to_dense(), jacrev(f)(x))


class Doubled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return 2 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent.mul_(2)


def test_a_backward_pass_cannot_spoil_the_seeds():
    jacobian = sparse_jacobian(Doubled.apply, torch.eye(3, dtype=torch.bool), check=False)
    for _ in range(2):
        assert jacobian(torch.ones(3)).values.tolist() == [2, 2, 2]


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("f", [banded, torch.sum, torch.zeros_like, lambda x: x.flip(0)[1:]])
def test_compiled_products_are_read_in_any_layout(f, chunk_size):
    x = point(6)
    jacobian = sparse_jacobian(f, jacobian_sparsity(f)(x), chunk_size=chunk_size)
    torch.compiler.reset()
    matrix = torch.compile(jacobian, backend="aot_eager", fullgraph=True)(x)
    assert_close(matrix.to_dense(), jacrev(f)(x).reshape(-1, 6))


def test_columns_compile_in_float32():
    def f(x):
        return x.sin() * x[0]

    x = torch.randn(6)
    jacobian = sparse_jacobian(f, jacobian_sparsity(f)(x))
    torch.compiler.reset()
    matrix = torch.compile(jacobian, backend="aot_eager", fullgraph=True)(x)
    assert_close(matrix.to_dense(), jacrev(f)(x))


def test_compiles_for_values_on_another_device():
    jacobian = sparse_jacobian(banded, jacobian_sparsity(banded)(point(6)))
    torch.compiler.reset()
    values = torch.compile(jacobian, backend="aot_eager", fullgraph=True)(
        point(6).to("meta")
    ).values
    assert (values.is_meta, values.shape) == (True, (12,))
