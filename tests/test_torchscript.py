"""`torch.jit.trace` records real values, so a path that they chose would stay in its graph."""

from functools import partial

import pytest
import torch
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from functx import dedup, fold, per_sample_norms, unfold
from tests.segments.test_reduce import SMOOTH, pair, randn

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"),
    pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore:`torch.jit.trace"),
]


def assert_same_with_jacobian(f, oracle, x):
    assert_close((f(x), jacobian(f, x)), (oracle(x), jacobian(oracle, x)), equal_nan=True)


@pytest.mark.parametrize("reduce", [*SMOOTH, "softmax"])
def test_segments_of_other_lengths_and_values(reduce):
    f, oracle = pair(reduce, 4)
    traced = torch.jit.trace(lambda x, ids: f(x, ids), (randn(9), torch.arange(9) % 4))
    ids, x = torch.tensor([3, 0, 3, 3, 3, 3, 0, 3, 3]), randn(9) + 1000 * (reduce != "prod")
    assert_same_with_jacobian(lambda x: traced(x, ids), partial(oracle, ids=ids), x)


@pytest.mark.parametrize(
    ("f", "oracle"),
    [
        (dedup(torch.sin), torch.sin),
        (lambda x: unfold(x, 0, 3, 2), lambda x: x.unfold(0, 3, 2)),
        (lambda x: fold(unfold(x, 0, 3, 2), (9,), 0, 2, reduce="mean"), torch.clone),
    ],
)
def test_other_values(f, oracle):
    traced = torch.jit.trace(lambda x: f(x), torch.ones(9, dtype=torch.float64))
    assert_same_with_jacobian(traced, oracle, randn(9))


def test_per_sample_passes_are_refused():
    norms = per_sample_norms(lambda w, x: (w @ x).sin())
    with pytest.raises(RuntimeError, match=r"use torch\.compile"):
        torch.jit.trace(lambda w, x: norms(w, x), (randn(3, 3), randn(4, 3)))
