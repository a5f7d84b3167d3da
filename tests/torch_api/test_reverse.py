"""What a reverse pass of functx's own assumes of torch's private API."""

import torch
from torch.func import grad, jvp
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from functx._torch.graph import is_custom, nodes_below, refuses_backward, results_of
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
    assert is_custom(y.grad_fn) and not refuses_backward(y.grad_fn)
    assert refuses_backward(torch.autograd.grad(y, x, x, create_graph=True)[0].grad_fn)


def test_torch_s_own_nodes_are_known_by_their_names():
    x = X.clone().requires_grad_()
    y = torch.zeros(2).copy_(x)
    y[:1] = x[1:].sin()
    assert not any(is_custom(n) or refuses_backward(n) for n in nodes_below([y.grad_fn]))


def test_other_nodes_that_would_refuse():
    x = X.clone().requires_grad_()
    overwritten = x.exp()
    overwritten.detach().add_(1)
    reentrant = checkpoint(torch.sin, x, use_reentrant=True)
    assert all(refuses_backward(y.grad_fn) for y in (overwritten, reentrant, x.heaviside(x)))
    for f in (torch.igamma, torch.igammac, torch.nextafter, torch.special.zeta):
        assert refuses_backward(f(x, X).grad_fn)
    assert not refuses_backward(torch.igamma(X, x).grad_fn)


def test_compiled_code_refuses_once_it_may_overwrite_what_it_saved():
    torch.compiler.reset()
    f = torch.compile(lambda x: (x.softmax(0) * x).softmax(0).sin(), backend="aot_eager")
    x = X.clone().requires_grad_()
    y = f(x)
    assert not refuses_backward(y.grad_fn)
    y.sum().backward()
    y = f(x)
    assert refuses_backward(y.grad_fn)
