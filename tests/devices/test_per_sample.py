"""The per-sample transforms with parameters on a device."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from functx import ntk, params_of, per_sample_jacrev, per_sample_norms


def test_lists_and_arrays_go_to_the_parameters(device):
    w, x = torch.randn(3, 2), torch.randn(4, 2)
    norms = per_sample_norms(lambda w, x, scale: w @ x * scale)
    got = norms(w.to(device), x.numpy(), scale=[1.0, 2.0, 3.0, 4.0])
    assert got.device == w.to(device).device
    assert_close(got.cpu(), norms(w, x, torch.arange(1.0, 5)))


@pytest.mark.filterwarnings("ignore:.* ran the samples one at a time")
@pytest.mark.parametrize("reads_a_value", [False, True])
def test_draws_and_branches(device, reads_a_value):
    def f(w, x):
        return F.dropout(w * (x.item() if reads_a_value else x if x > 0 else x * 1)).sum()

    w, x = torch.ones(64, device=device), torch.tensor([1.0, -1.0, 1.0], device=device)
    J = per_sample_jacrev(f, randomness="same", chunk_size=2)(w, x)
    assert_close(J.cpu(), (x[:, None] * J[0]).cpu())
    with pytest.raises(ValueError, match="draws random numbers"):
        per_sample_jacrev(f)(w, x)


def test_state_advances_once(device):
    module = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    nn.init.normal_(module.parametrizations.weight.original)
    start, x = {k: v.clone() for k, v in module.state_dict().items()}, torch.randn(4, 4)
    wanted = per_sample_norms(module)(params_of(module), x)
    module.load_state_dict(start)
    got = per_sample_norms(module.to(device), chunk_size=1)(params_of(module), x.to(device))
    assert_close(got.cpu(), wanted)


def test_ranks_gather_on_the_device_of_the_parameters(device, tmp_path):
    """NCCL gathers objects on the current device, which is the first for a rank that sets none."""
    w, x = torch.randn(3).to(device), torch.randn(4, 3).to(device)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        with mock.patch("torch.accelerator.device_index") as made_current:
            kernel = ntk(torch.dot, group=dist.group.WORLD)(w, x)
    finally:
        dist.destroy_process_group()
    made_current.assert_called_with(device.index)
    made_current.return_value.__enter__.assert_called()
    assert_close(kernel, x @ x.T)
