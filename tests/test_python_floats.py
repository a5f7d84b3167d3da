"""A list of Python floats keeps its digits wherever it meets float64."""

import torch
from torch.func import grad

from functx import bincount, ntk, per_sample_jacrev, scale_grad, segment_reduce, sparse_jacobian

ONE = torch.ones(1, dtype=torch.float64)


def test_lists_are_not_rounded_to_float32_on_the_way():
    assert bincount([0], [0.1], dtype=torch.float64).item() == 0.1
    assert segment_reduce([0.1], [0], dtype=torch.float64).item() == 0.1
    assert segment_reduce([ONE[0], 0.1], [0, 1])[1].item() == 0.1
    assert grad(lambda x: scale_grad(x, [0.1]).sum())(ONE).item() == 0.1
    assert per_sample_jacrev(torch.mul)(ONE, [0.1]).item() == 0.1
    assert ntk(torch.mul)(ONE, [0.1], against=([0.3],)).item() == 0.1 * 0.3
    assert (sparse_jacobian(torch.clone)(ONE) @ [0.1]).item() == 0.1


def test_lists_otherwise_have_the_default_types():
    assert bincount([0], [0.1]).dtype == torch.float32
    assert per_sample_jacrev(lambda w, i: w.gather(0, i[None]))(ONE, [0]).item() == 1
