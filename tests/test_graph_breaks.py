"""A graph break inside `f` must not part a transform's backward pass from its forward pass."""

import pytest
import torch
from torch.testing import assert_close

import functx as fx

X, DIAGONAL = torch.tensor([0.5, -1.0, 2.0]), fx.Sparsity(torch.eye(3, dtype=torch.bool))


def f(x):
    y = x.sin()
    torch.compiler.disable(print)(end="")
    return y * x


def total(x):
    return f(x).sum()


KERNEL = fx.ntk(lambda p, scale: total(p * scale))
CALLS = {
    "checkpoint": torch.func.grad(fx.checkpoint(total)),
    "masked_jacfwd": fx.masked_jacfwd(f, [0, 2]),
    "masked_jacrev": fx.masked_jacrev(f, [0, 2]),
    "ntk": lambda x: KERNEL(x, X),
    "sparse_hessian": lambda x: fx.sparse_hessian(total, DIAGONAL, check=False)(x).values,
    "sparse_jacobian": lambda x: fx.sparse_jacobian(f, DIAGONAL, check=False)(x).values,
}


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("name", CALLS)
def test_equals_the_eager_call(name):
    torch.compiler.reset()
    x = X.clone().requires_grad_()
    assert_close(torch.compile(CALLS[name], backend="aot_eager")(x), CALLS[name](x))


@pytest.mark.parametrize("transform", [fx.transformable, fx.vmap])
def test_one_function_s_break_leaves_others_compiled(transform):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def broken(x):
        torch._dynamo.graph_break()
        return x.sin()

    torch.compiler.reset()
    torch.compile(transform(broken), backend=backend)(torch.ones(2))
    for _ in range(2):
        torch.compile(transform(torch.cos), backend=backend)(torch.ones(2))
    assert len(graphs) == 1
