"""Under the autocast of the device, which is another switch than that of the CPU."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad
from torch.testing import assert_close

from functx import checkpoint, clipped_grad, dedup, masked_jacrev, ntk, params_of, ravel_pytree

ROUNDING = {"rtol": 2**-7, "atol": 2**-7}


@pytest.fixture
def narrow(device):
    return lambda: torch.autocast(device.type, torch.float16)


@pytest.fixture
def net(device):
    return nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256)).to(device)


@pytest.fixture
def x(device):
    return torch.randn(4, 64)[[0, 1, 2, 3, 0, 0]].to(device)


def test_checkpoint_runs_again_under_it(narrow, net, x):
    def loss(x, block):
        with narrow():
            y = block(x)
        assert y.dtype == torch.float16
        return y.float().square().sum()

    assert_close(grad(loss)(x, checkpoint(net)), grad(loss)(x, net), rtol=0, atol=0)


def test_dedup_and_masks_keep_its_type(narrow, net, x):
    with narrow():
        assert_close(dedup(net, dim=0, check=True)(x), net(x), **ROUNDING)
        rows = masked_jacrev(net, [3, 9])(x[0])
        wanted = torch.autograd.functional.jacobian(lambda x: net(x)[[3, 9]], x[0])
    assert_close(rows, wanted, **ROUNDING)


def test_factors_are_multiplied_outside_it(narrow, net, x):
    """The squared norms are far beyond the range of float16."""

    def loss(params, x):
        with narrow():
            return 100 * functional_call(net, params, x).float().square().sum()

    params = params_of(net)
    J = torch.stack([ravel_pytree(grad(loss)(params, row))[0] for row in x])
    with narrow():
        kernel, clipped = ntk(loss)(params, x), clipped_grad(loss, 1.0)(params, x)
    assert_close(kernel / kernel.max(), J @ J.T / kernel.max(), **ROUNDING)
    assert_close(clipped.norms, J.norm(dim=1), **ROUNDING)
