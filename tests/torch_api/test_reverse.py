"""What a reverse pass of functx's own assumes of torch's private API."""

import torch
from torch.func import grad, jvp
from torch.testing import assert_close

from functx._torch.graph import nodes_below, refuses_backward, results_of
from functx._torch.recording import at_new_level

X = torch.tensor([0.5, 2.0])


def cosine(x):
    def differentiate(source, level):
        assert level == 2
        return torch.autograd.grad(source.sin().sum(), source)[0]

    return at_new_level(differentiate, x)


def test_a_new_level_nests_and_allows_saved_tensor_hooks():
    with torch.autograd.graph.save_on_cpu():
        assert_close(jvp(cosine, (X,), (X,)), (X.cos(), -X.sin() * X))
    with torch.no_grad():
        assert grad(lambda x: (x * cosine(x)).sum())(X).equal(X.cos())


def test_nodes_show_the_types_of_their_cotangents():
    y = X.clone().requires_grad_().half().sin().double()
    dtypes = [[r.dtype for r in results_of(node)] for node in nodes_below([y.grad_fn])]
    assert dtypes == [[torch.float64], [torch.float16], [torch.float16], [torch.float32]]


def test_once_differentiable_leaves_a_node_that_refuses():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, cotangent):
            return 2 * cotangent

    x = X.clone().requires_grad_()
    y = Double.apply(x)
    assert not refuses_backward(y.grad_fn)
    assert refuses_backward(torch.autograd.grad(y, x, x, create_graph=True)[0].grad_fn)
