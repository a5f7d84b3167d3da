"""In a custom Function's `forward`, no transform runs, and those that start count from 1 again."""

import torch
from torch.func import grad, vmap

from functx._torch.running import running_transforms
from functx._torch.substituting import level_of


class Below(torch.autograd.Function):
    @staticmethod
    def forward(call):
        return call()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


def test_outer_wrappers_keep_their_levels_and_new_ones_start_again():
    def below(outer):
        assert not running_transforms()
        assert level_of(outer) == 2
        return vmap(lambda own: own * level_of(own))(torch.ones(1))

    def f(x):
        return x * Below.apply(lambda: below(x)).sum()

    assert grad(grad(lambda x: f(x) * x))(torch.ones(())) == 2
