"""A mask on a wide last layer costs what it selects."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from functx import ntk, per_sample_jacrev, per_sample_norms

WORDS, FEATURES = 600, 16
HEADS = {
    "own": lambda p, ids: F.linear(p["table"][ids].tanh(), p["head"], p["bias"]),
    "tied": lambda p, ids: F.linear(p["table"][ids].tanh(), p["table"]).sigmoid() * p["bias"],
    "frozen": lambda p, ids: F.linear(p["table"][ids].tanh(), FIXED),
    "alone": lambda p, ids: F.linear(FIXED[ids], p["head"]),
    "of a vector": lambda p, ids: (p["head"] @ p["table"][ids].sum(0))[None],
}
FIXED = torch.linspace(0, 999, WORDS * FEATURES).sin().view(WORDS, FEATURES).double()


@pytest.mark.parametrize("rows", [[7], [7, -1, 7]])
@pytest.mark.parametrize("name", HEADS)
def test_pruned(name, rows):
    shapes = {"table": (WORDS, FEATURES), "head": (WORDS, FEATURES), "bias": (WORDS,)}
    params = {key: torch.randn(shape).double().requires_grad_() for key, shape in shapes.items()}
    f, batch, mask = HEADS[name], torch.randint(WORDS, (3, 5)), (-1, rows)

    def gradient(y):
        found = torch.autograd.grad(y, [*params.values()], None, True, materialize_grads=True)
        return torch.cat([g.flatten() for g in found])

    J = torch.stack([torch.stack([gradient(y) for y in f(params, ids)[mask]]) for ids in batch])
    assert_close(per_sample_jacrev(f, mask, flat=True)(params, batch), J)
    assert_close(ntk(f, mask, trace=True)(params, batch), torch.einsum("aop,bop->ab", J, J))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        assert_close(per_sample_norms(f, mask)(params, batch), J.norm(dim=-1))
    forward = 2 * len(batch) * f(params, batch[0]).numel() * FEATURES
    assert counter.get_total_flops() < 1.5 * forward
