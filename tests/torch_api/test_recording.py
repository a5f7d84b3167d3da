"""`record` is `torch.func.vjp`."""

import pytest
import torch
from torch.func import grad, vjp, vmap
from torch.testing import assert_close

from functx._torch.recording import record
from functx._torch.running import running_transforms


def f(x):
    return x.sin() * x.sum(), [x.exp()]


def ours(x):
    recorded = record(f, x)
    return recorded.y + recorded.aux[0] + recorded.vjp(x)


def theirs(x):
    y, pull, aux = vjp(f, x, has_aux=True)
    return y + aux[0] + pull(x)[0]


@pytest.mark.parametrize(
    "outer", [lambda g: g, vmap, torch.func.jacfwd, lambda g: grad(lambda x: g(x).sum())]
)
def test_equals_vjp(outer):
    x = torch.randn(2, 3)
    assert_close(outer(ours)(x), outer(theirs)(x))


def test_it_is_one_level_that_ends_with_the_call():
    x, kinds = torch.ones(2), []
    recorded = record(lambda x: kinds.extend(t.kind for t in running_transforms()) or f(x), x)
    assert (kinds, running_transforms()) == (["Grad"], [])
    assert not (x.requires_grad or recorded.y.requires_grad or recorded.aux[0].requires_grad)
    assert recorded.end.grad_fn is not None
