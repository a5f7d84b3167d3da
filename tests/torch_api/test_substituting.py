"""What handing a function other tensors assumes of torch's private API."""

import torch
from torch.func import grad, jvp, vmap
from torch.overrides import TorchFunctionMode

from functx._torch.calls import Calls, function_modes, under_only, unseen
from functx._torch.functions import apply_function, without_own_tangent
from functx._torch.running import running_transforms
from functx._torch.settings import with_subclasses
from functx._torch.substituting import (
    ENDED,
    address_of,
    are_of_vmap,
    batched_by_all,
    batched_like,
    level_of,
    unwrappings,
    without_transforms,
)
from functx._torch.wrappers import is_recorded
from tests.checkpoint.models import Cube


class Listing(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_modes_see_a_custom_function_under_a_transform_and_can_be_hidden_from():
    x = torch.ones(2)
    with Listing() as outer, Listing() as inner:
        assert function_modes() == [outer, inner]
        vmap(Cube.apply)(x)
        with under_only([other := Listing()]):
            assert function_modes() == [other]
        assert function_modes() == [outer, inner]
        with unseen():
            x.cos()
    assert apply_function in inner.seen
    assert torch.Tensor.cos not in inner.seen


def test_a_question_is_put_about_the_substitute():
    x = torch.ones(1)
    with Calls(lambda func, *_: func(torch.ones(1, requires_grad=True)), substitutes=True):
        assert is_recorded(x)


def test_an_address_is_a_tensor_s_own():
    x = torch.ones(4)
    assert address_of(x.contiguous()) == address_of(x) != address_of(x[:])


def test_wrappers_come_off_and_go_on():
    x = torch.arange(6.0).view(2, 3)
    twice = 2 * x

    def f(y):
        layers = unwrappings(y)
        assert [level_of(layer) for layer in layers] == [2, 1, -1]
        assert (are_of_vmap(layers[:2]), are_of_vmap(layers[1:2])) == (False, True)
        assert unwrappings(batched_by_all())[-1].shape == (3, 0)
        return (y * batched_like(layers, twice)).sum()

    assert torch.equal(vmap(grad(f), 1, 1)(x), 2 * x)


def test_a_wrapper_outlives_its_transform():
    kept = []
    grad(lambda x: kept.append(x) or x)(torch.ones(()))
    assert [level_of(x) for x in unwrappings(kept[0])] == [ENDED, -1]


def test_transforms_can_be_suspended():
    def draw(x):
        with without_transforms():
            assert not running_transforms()
            noise = vmap(torch.sin)(torch.rand(1))
        return x + 0 * noise

    vmap(draw)(torch.ones(2, 1))
    (y := (x := torch.ones(1, requires_grad=True)) * 2).register_hook(draw)
    torch.autograd.grad(y, x, torch.ones(2, 1), is_grads_batched=True)


def test_only_the_innermost_tangent_is_dropped_under_a_vmap():
    x = torch.ones(2)

    def inner(x):
        y, tangent = jvp(vmap(without_own_tangent), (x,), (x,))
        assert not tangent.any()
        return y

    assert torch.equal(jvp(inner, (x,), (3 * x,))[1], 3 * x)


def test_a_backward_pass_from_a_subclass_can_be_made_to_heed_subclasses():
    class Tagged(torch.Tensor):
        pass

    def hook(_):
        kinds.append(type(tagged.sin()))
        with with_subclasses():
            kinds.append(type(tagged.sin()))

    kinds, tagged = [], torch.ones(2).as_subclass(Tagged)
    (y := torch.ones((), requires_grad=True).sin()).register_hook(hook)
    y.as_subclass(Tagged).backward()
    assert kinds == [torch.Tensor, Tagged]
