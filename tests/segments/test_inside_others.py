"""The backward rules inside the transforms that watch or replay a function."""

import pytest
import torch
import torch.utils.checkpoint
from torch.testing import assert_close

from functx import checkpoint, fold, scale_grad, segment_reduce, segment_softmax, unfold

IDS = torch.arange(9000) % 7
OPERATORS = {
    "sum": lambda x: segment_reduce(x, IDS, "sum", 7),
    "max": lambda x: segment_reduce(x, IDS, "max", 7),
    "prod": lambda x: segment_reduce(1 + x / 100, IDS, "prod"),
    "softmax": lambda x: segment_softmax(x, IDS),
    "fold": lambda x: fold(unfold(x[:9], 0, 3), (9,), 0),
    "scale_grad": lambda x: scale_grad(x, 0.5),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_inside_a_checkpoint(name):
    x = torch.randn(9000, dtype=torch.float64, requires_grad=True)
    gain = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)

    def f(gain):
        return (gain * OPERATORS[name](x)).sin().sum()

    wanted = torch.autograd.grad(f(gain), (x, gain))
    by_torch = torch.utils.checkpoint.checkpoint(f, gain, use_reentrant=False)
    for loss in (checkpoint(f)(gain), by_torch):
        assert_close(torch.autograd.grad(loss, (x, gain)), wanted)
