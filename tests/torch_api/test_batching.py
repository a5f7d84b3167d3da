"""`over_first_dim` is `vmap`."""

import pytest
import torch
from torch.func import jacfwd, jacrev, vmap
from torch.testing import assert_close

from functx._torch.products import over_first_dim


def f(tensors):
    a, b = tensors
    return [a.sin() * b.sum(), torch.ones(2)]


@pytest.mark.parametrize("outer", [lambda g: g, vmap, jacfwd, jacrev])
def test_equals_vmap(outer):
    x = torch.randn(2, 3, 4)
    got = outer(lambda x: over_first_dim(f, [x, x.cos()]))(x)
    assert_close(got, outer(lambda x: vmap(f)([x, x.cos()]))(x))


def test_refuses_draws():
    with pytest.raises(RuntimeError, match="randomness"):
        over_first_dim(lambda _: [torch.rand(1)], [torch.ones(2)])
