"""What `checkpoint` assumes of the tensors that autograd saves."""

import threading

import pytest
import torch
from torch.func import grad, vjp

from functx._torch.graph import nodes_so_far
from functx._torch.recording import Recorded
from functx._torch.saved import is_last_pass, release_saved, saved_since, watch_hooks


class Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, None)
        return x.clone()


def test_saved_tensors_are_listed_in_order_and_can_be_packed():
    x = torch.ones(2, requires_grad=True).exp()
    count = nodes_so_far()
    y = Keep.apply(x.sin())[torch.tensor([1])]
    saved = saved_since(count, [y], [])
    assert [(own.name, own.at) for own in saved] == [
        ("self", None),
        ("tensors", 0),
        ("tensors", 1),
        ("indices", 0),
    ]
    assert [own.content is None for own in saved] == [False, False, True, False]
    assert torch.equal(saved[1].unpack(), x.sin())
    assert not saved[0].is_packed
    saved[0].handle.register_hooks(lambda _: "packed", lambda _: torch.zeros(2))
    assert (saved[0].is_packed, saved[0].content) == (True, "packed")
    assert torch.equal(saved[0].unpack(), torch.zeros(2))


def test_unpacking_notices_a_write():
    x, count = torch.ones(2, requires_grad=True), nodes_so_far()
    (own,) = saved_since(count, [x.exp().add_(1)], [x])
    with pytest.raises(RuntimeError, match="inplace"):
        own.unpack()


def test_only_the_pass_that_ends_grad_is_the_last():
    seen, thread = [], threading.get_ident()

    def f(x):
        (y := x * 2).register_hook(lambda _: seen.append(is_last_pass(thread)))
        torch.autograd.grad(y.sin(), x, create_graph=True)
        Recorded(y, [], x, y).vjp(y)
        return y.cos()

    grad(f)(x := torch.ones(()))
    vjp(f, x)[1](x)
    assert seen == [False, False, True, False, False, False]
    assert not is_last_pass(thread)


def test_a_function_s_tensors_can_be_released():
    x = torch.ones(2, requires_grad=True)

    class Square(Keep):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

    release_saved((y := Square.apply(x)).grad_fn)
    assert [own.content for own in saved_since(0, [y], [x])] == [None]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("had_one", [False, True])
def test_a_watched_tensor_tells_of_its_hook_which_acts_as_ever(in_place, had_one):
    def job(watch):
        y = (x := torch.ones(2, requires_grad=True)) * 2
        if had_one:
            y.register_hook(lambda g: g + 1)
        is_hooked = watch(y)
        assert not is_hooked()
        (y.mul_(3) if in_place else y).register_hook(lambda g: g * g)
        loss = (5 * y).sum()
        del y
        return torch.autograd.grad(loss, x)[0].tolist(), is_hooked()

    assert job(watch_hooks) == (job(lambda _: bool)[0], not in_place)
