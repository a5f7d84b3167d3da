import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap
from torch.utils.flop_counter import FlopCounterMode

from functx._core.private_bins import is_observed, may_be_differentiated, only_autograd


def seen(question, run):
    answers = []
    run(lambda x: answers.append(question(x)) or x.sum())
    return answers[0]


def test_a_dispatch_mode_is_noticed():
    assert only_autograd() and not is_observed()
    with FlopCounterMode(display=False):
        assert is_observed() and not only_autograd()


def test_transforms_and_duals_are_more_than_autograd():
    assert not seen(lambda _: only_autograd(), lambda f: vmap(f)(torch.ones(2)))
    with forward_ad.dual_level():
        assert not only_autograd()


def test_derivatives_are_seen_through_vmap():
    x, tracked = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    assert not seen(may_be_differentiated, lambda f: vmap(vmap(f))(x))
    assert seen(may_be_differentiated, lambda f: vmap(vmap(f))(tracked))
    assert seen(may_be_differentiated, lambda f: grad(lambda x: vmap(f)(x).sum())(x))
    assert seen(may_be_differentiated, lambda f: jvp(vmap(f), (x,), (x,)))
    with torch.no_grad():
        assert not may_be_differentiated(tracked)
