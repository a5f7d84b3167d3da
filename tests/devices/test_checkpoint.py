"""`checkpoint` where dropout is one fused kernel, on a generator of the device's own."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close

from functx import checkpoint


def by_backward(f):
    return lambda x: torch.autograd.grad(f(x := x.clone().requires_grad_()), x)


@pytest.mark.parametrize(
    "transform", [by_backward, grad, jacrev, lambda f: vmap(grad(f), randomness="same")]
)
def test_the_second_run_drops_the_same_units(device, transform):
    kept = []

    def f(x):
        y = F.dropout(x)
        kept.append(torch.func.debug_unwrap(y).detach().cpu() != 0)
        return y.sin().sum()

    transform(checkpoint(f))(torch.ones(3, 50, device=device))
    assert len(kept) == 2
    assert_close(*kept)


def test_a_backward_pass_inside_f(device):
    """The device's own thread would make its nodes in the first run, but not in the second."""

    def f(x):
        return (x * grad(lambda y: y.sin().exp().sum())(x)).sum()

    x = torch.randn(3).to(device)
    assert_close(by_backward(checkpoint(f))(x), by_backward(f)(x))
