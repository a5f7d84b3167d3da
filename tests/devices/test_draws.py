"""Draws on a device that has a generator of its own."""

import torch
from torch.testing import assert_close

from functx._effects.draws import Draws


def test_draws_repeat_on_the_device(device):
    draws, results = Draws(), []
    for _ in range(2):
        with draws.repeating() as made:
            results.append([torch.rand(9).to(device), torch.rand(9, device=device)])
        results.append(torch.rand(9, device=device))
    assert [draw.device.type for draw in made] == ["cpu", torch.device(device).type]
    assert_close(results[0], results[2])
    assert not torch.equal(results[1], results[3])
