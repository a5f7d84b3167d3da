import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from functx._torch.questions import (
    can_read_graph,
    can_read_values,
    examples_of,
    is_eager,
    may_be_differentiated,
    only_autograd,
)
from functx._torch.wrappers import batch_levels

X = torch.ones(2, 2)


def seen(question, run):
    answers = []
    run(lambda x: answers.append(question(x)) or x.sum())
    return answers[0]


def test_transforms_and_duals_are_more_than_autograd():
    assert only_autograd(X)
    assert not seen(only_autograd, lambda f: vmap(f)(X))
    with forward_ad.dual_level():
        assert not only_autograd(X)


def test_a_batched_backward_pass_is_noticed():
    def run(f):
        x = torch.ones(2, requires_grad=True)
        y = 2 * x
        y.register_hook(lambda cotangent: cotangent + 0 * f(cotangent))
        torch.autograd.grad(y, x, X, is_grads_batched=True)

    assert not seen(only_autograd, run)
    assert seen(may_be_differentiated, run)


def test_derivatives_are_seen_through_vmap_and_foreseen_in_a_trace():
    tracked = X.clone().requires_grad_()
    assert not seen(may_be_differentiated, lambda f: vmap(vmap(f))(X))
    assert seen(may_be_differentiated, lambda f: vmap(vmap(f))(tracked))
    assert seen(may_be_differentiated, lambda f: grad(lambda x: vmap(f)(x).sum())(X))
    assert seen(may_be_differentiated, lambda f: jvp(vmap(f), (X,), (X,)))
    assert seen(may_be_differentiated, lambda f: make_fx(f)(X))
    with torch.no_grad():
        assert not may_be_differentiated(tracked)


def test_make_fx_hides_values_but_not_the_graph():
    assert (can_read_values(X), can_read_graph(), is_eager()) == (True, True, True)
    assert not can_read_values(X.to("meta"))
    answers = seen(lambda x: (can_read_values(x), can_read_graph()), lambda f: make_fx(f)(X))
    assert answers == (False, True)
    assert not torch.compile(can_read_graph, backend="eager", fullgraph=True)()


def test_the_examples_and_levels_of_nested_vmaps():
    def run(f):
        vmap(lambda a: vmap(lambda b: grad(f)(a * b) + f(a))(torch.ones(5, 2)))(torch.ones(3, 2))

    answers = []
    run(lambda x: answers.append((examples_of(x), batch_levels(x))) or x.sum())
    assert answers == [(15, {1, 2}), (3, {1})]
    assert (examples_of(X), batch_levels(X)) == (1, set())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="jacfwd itself fails in inference mode")
def test_an_inference_tensor_is_not_asked_for_its_tangent():
    with torch.inference_mode():
        assert seen(may_be_differentiated, lambda f: torch.func.jacfwd(f)(X + 0))
