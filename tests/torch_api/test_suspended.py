"""In a custom Function's `forward`, the wrappers of outer transforms can be told from new ones."""

import torch
from torch.func import debug_unwrap, grad, vmap
from torch.utils.weak import WeakIdKeyDictionary

from functx._torch.running import running_transforms
from functx._torch.suspended import without_suspended


class Below(torch.autograd.Function):
    @staticmethod
    def forward(call):
        return call()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


def test_only_suspended_wrappers_are_replaced():
    plain = torch.tensor([5.0, 7.0])

    def swapped(x):
        return without_suspended(x, WeakIdKeyDictionary(), lambda _: plain)

    def below(outer):
        assert not running_transforms()
        assert swapped(outer) is plain
        assert grad(lambda own: swapped(own).square().sum())(plain + 1).tolist() == [12, 16]
        assert vmap(swapped)(plain + 1).tolist() == [6, 8]
        return vmap(swapped)(outer)

    _, got = grad(lambda x: (x.sum(), Below.apply(lambda: below(x))), has_aux=True)(torch.ones(2))
    assert debug_unwrap(got).tolist() == [5, 7]
