"""What autograd's nodes show of their operations."""

import pytest
import torch

from functx._torch.graph import argument_of, results_of
from functx._torch.hooks import has_traced_hook, hooks_so_far, stopping_at


def tracked(*shape):
    return torch.ones(shape, dtype=torch.float64, requires_grad=True)


def test_results():
    node = tracked(2, 5).split([1, 4], 1)[0].grad_fn
    described = [(tuple(r.shape), r.dtype, r.device.type) for r in results_of(node)]
    assert described == [((2, 1), torch.float64, "cpu"), ((2, 4), torch.float64, "cpu")]


def test_arguments():
    assert argument_of(tracked(2, 3).sum((-1, 0)).grad_fn, "dim") == (-1, 0)
    assert argument_of(tracked(2, 3).sum().grad_fn, "dim") is None
    assert argument_of(tracked(5)[-3:].grad_fn, "start") == -3
    joined = torch.cat([torch.ones(2, 1), tracked(2, 3)], -1)
    assert argument_of(joined.grad_fn, "shapes") == ((2, 1), (2, 3))
    assert argument_of(torch.cat([tracked(2)]).grad_fn, "shapes") == ((2,),)


def test_hooks_are_counted():
    y = tracked(2).sin()
    for register in (y.register_hook, y.grad_fn.register_hook, y.grad_fn.register_prehook):
        before = hooks_so_far()
        register(print)
        assert hooks_so_far() > before


def test_a_backward_pass_can_be_stopped():
    x = tracked(1)
    inner = 2 * x
    y, before = 3 * inner + x, hooks_so_far()
    with stopping_at([inner.grad_fn]):
        assert torch.autograd.grad(y, [inner, x], retain_graph=True) == (3, 1)
    assert torch.autograd.grad(y, x) == (7,)
    assert hooks_so_far() == before


@pytest.mark.skipif(torch.__version__ < "2.13", reason="a hook becomes a custom Function")
def test_a_hook_shows_in_a_graph_that_is_being_traced():
    def f(x):
        y, before = x.sin(), has_traced_hook()
        y.register_hook(lambda cotangent: 2 * cotangent)
        return y, before, has_traced_hook()

    torch.compiler.reset()
    _, *found = torch.compile(f, backend="eager", fullgraph=True)(tracked(2))
    assert found == [False, True]
