"""Reductions that a device has no kernel for."""

import pytest
import torch
from torch.testing import assert_close

from functx import segment_reduce
from tests.paths import slow_paths


@pytest.mark.simulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_a_deterministic_or_complex_product(device, dtype):
    from tests.devices import simulated

    def step(x):
        y = segment_reduce(x.requires_grad_(), [0, 2, 0, 2, 2], "prod")
        return y.cpu(), torch.autograd.grad(y, x, torch.ones_like(y))[0].cpu()

    x = torch.randn(5, 2, dtype=dtype)
    torch.use_deterministic_algorithms(not dtype.is_complex)
    try:
        with simulated.observing(simulated.like_cuda), slow_paths() as messages:
            got = step(x.to(device))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(got, step(x))
    assert "go to the CPU" in messages[0]
