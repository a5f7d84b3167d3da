"""What ravelling assumes of torch's private API."""

import torch

from functx._torch.trees import flatten_and_join


def test_tensors_of_any_layout_are_joined_in_logical_order():
    a = torch.arange(6.0).view(2, 3).requires_grad_()
    flat = flatten_and_join([a.T, torch.tensor(7.0), torch.ones(0, 2)])
    assert flat.tolist() == [0, 3, 1, 4, 2, 5, 7]
    assert torch.equal(torch.autograd.grad(flat, a, flat)[0], a)
