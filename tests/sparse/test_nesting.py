"""With a given pattern, or one detected on each call, the transforms obey the laws."""

import pytest
import torch
from torch.func import grad, jacrev

from functx import (
    SparseMatrix,
    Sparsity,
    hessian_sparsity,
    jacobian_sparsity,
    sparse_hessian,
    sparse_jacobian,
)
from tests.nesting import (
    assert_autograd,
    assert_compiles,
    assert_each_argument,
    assert_generates_code,
    assert_lawful,
    assert_nests,
    assert_stays_on_meta,
)
from tests.sparse.oracles import point


def chain(x, p):
    return (p * x[1:]).sin() * x[:-1]


def fit(x, p):
    """Every output reads `x[0]`, so columns take fewer colours than rows."""
    return (p * x[1:]).sin() * x[0]


def arrowhead(x, p):
    return fit(x, p).sum()


def sides(f, **options):
    """The sparse transform of `f` and its plain spelling, both of which return dense matrices."""
    if f is arrowhead:
        sparse, plain, detect = sparse_hessian, jacrev(grad(f)), hessian_sparsity
    else:
        sparse, plain, detect = sparse_jacobian, jacrev(f), jacobian_sparsity
    options.setdefault("pattern", detect(f)(point(5), point(4)))
    transformed = sparse(f, **options)
    return lambda x, p: transformed(x, p).to_dense(), plain, point(5), point(4)


@pytest.mark.parametrize(("f", "kind"), [(chain, "rows"), (fit, "columns"), (arrowhead, "star")])
def test_lawful(f, kind):
    purpose, detect = (
        ("hessian", hessian_sparsity) if kind == "star" else ("jacobian", jacobian_sparsity)
    )
    assert detect(f)(point(5), point(4))._plan_for(purpose).kind == kind
    assert_lawful(*sides(f), fullgraph=True)


@pytest.mark.parametrize("f", [chain, fit, arrowhead])
def test_chunks_nest(f):
    assert_nests(*sides(f, chunk_size=1), depth=1)
    assert_compiles(*sides(f, chunk_size=2), fullgraph=True)


@pytest.mark.parametrize("f", [chain, arrowhead])
def test_detection_nests(f):
    compared = sides(f, pattern=None)
    assert_nests(*compared, depth=2)
    assert_each_argument(*compared)
    assert_autograd(*compared)
    assert_compiles(*compared)


def test_generates_code():
    assert_generates_code(*sides(chain), fullgraph=True)


def test_products_are_lawful():
    mask = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0]]).bool()
    pattern = Sparsity(mask)

    def products(matrix, v, w):
        return matrix @ v[:, 0], matrix @ v, w[0] @ matrix, w @ matrix

    def sparse(values, v, w):
        return products(SparseMatrix(values, pattern), v, w)

    def plain(values, v, w):
        return products(values[mask.flatten().cumsum(0) - 1].view(3, 4) * mask, v, w)

    args = point(5), point(4, 2), point(2, 3)
    assert_lawful(sparse, plain, *args)
    assert_stays_on_meta(sparse, *args)


def test_graph_break_in_f():
    def f(x):
        y = x[:-1].sin()
        print(end="")
        return x[1:] * y

    x = torch.randn(4)
    jacobian = sparse_jacobian(f, jacobian_sparsity(f)(x))
    torch.compiler.reset()
    got = torch.compile(lambda x: jacobian(x).to_dense(), backend="aot_eager")(x)
    torch.testing.assert_close(got, torch.func.jacrev(f)(x))
