"""`dedup` and `unique` away from the CPU."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from functx import dedup, unique
from tests.dedup.operands import operator_counts
from tests.paths import only_fast_paths


@pytest.mark.parametrize("keys_on_device", [False, True])
def test_a_draw_on_the_device_is_refused(device, keys_on_device):
    x = torch.ones(4, 3, device=device if keys_on_device else "cpu")
    with pytest.raises(ValueError, match="draws random numbers"):
        dedup(lambda rows: nn.functional.dropout(rows.to(device)), dim=0)(x)


def test_dropout_inside_cudnn_s_lstm_is_refused():
    """The draw is refused before the kernel is looked up, so any build of torch will do."""

    def lstm(rows):
        sizes, options = (2, 3, 0, 2), (True, 0.5, True, False, [], None)  # dropout, in training
        return torch.ops.aten._cudnn_rnn(rows, [], 4, None, rows, rows, *sizes, *options)[0]

    with pytest.raises(ValueError, match=r"draws random numbers \(aten::_cudnn_rnn"):
        dedup(lstm, dim=0)(torch.ones(4, 1, 3))


def test_keys_and_outputs_may_be_on_different_devices(device):
    x, lengths = torch.randn(2, 3, 1)[[0, 1, 0, 0]].to(device), torch.tensor([3, 2, 3, 1])
    w = torch.ones(1, device=device, requires_grad=True)

    def f(x, lengths):
        assert (x.device, lengths.device.type) == (device, "cpu")
        pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return x.sum(1) * w * lengths[:, None].to(device), lengths * 2

    with only_fast_paths():
        got, wanted = dedup(f, dim=0)(x, lengths), f(x, lengths)
    assert_close(got, wanted)
    assert_close(*[torch.autograd.grad(y.square().sum(), w) for y, _ in (got, wanted)])


@pytest.mark.parametrize("width", [1, 8])
def test_f_may_move_differentiated_values_to_the_device(device, width):
    x = torch.tensor([1.0, 2.0, 1.0], requires_grad=True)
    w = torch.rand(width).to(device).requires_grad_()

    def run(f):
        first = torch.autograd.grad(f(x).sum(), [x, w], create_graph=True)
        return first, torch.autograd.grad(first[0].sum() + first[1].sum().cpu(), [x, w])

    def f(v):
        return (v.to(device)[:, None] * w).sin()

    with only_fast_paths():
        assert_close(run(dedup(f)), run(f))


def test_arrays_go_to_the_device_of_what_they_meet(device):
    layer, rows = nn.Linear(2, 1).to(device), np.ones((4, 2), np.float32)
    assert_close(dedup(layer, dim=0)(rows), layer(torch.ones(4, 2, device=device)))
    x = torch.ones(3, device=device)
    assert_close(dedup(torch.add, (0, 1))(x, [1.0, 1.0, 1.0]), 2 * x)


@pytest.mark.parametrize("equal_nan", [False, True])
@pytest.mark.parametrize("dim", [None, 0])
def test_unique_of_many_ties_equals_the_cpu(device, dim, equal_nan):
    x = torch.tensor([0.0, -0.0, 1.0, torch.nan])[torch.randint(4, (3000, 4))]
    options = {"dim": dim, "equal_nan": equal_nan, "return_index": True, "return_inverse": True}
    got, wanted = unique(x.to(device), **options), unique(x, **options)
    assert_close(got, wanted, check_device=False, equal_nan=True, rtol=0, atol=0)


@pytest.mark.simulated
def test_unique_of_wide_rows_takes_a_few_kernels(device):
    from tests.devices import simulated

    x = torch.eye(300)[torch.randint(300, (1500,))].to(device)
    with simulated.counting() as counts:
        unique(x, dim=0, return_inverse=True)
    assert counts["kernels"] <= 30 and counts["syncs"] <= 4, counts


@pytest.mark.simulated
def test_tf32_takes_no_more_backward_passes(device):
    from tests.devices import simulated

    net = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 64), nn.SiLU(), nn.Linear(64, 256))
    x = torch.rand(5).repeat(4).to(device).requires_grad_()
    with simulated.tf32(), only_fast_paths(), operator_counts() as counts:
        dedup(net.to(device))(x)
    assert counts["aten::mm"] <= 12  # A pass for each column would take 512.


@pytest.mark.simulated
def test_check_allows_for_tf32_and_still_catches_mixing(device):
    from tests.devices import simulated

    net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3)).to(device)
    x = torch.randn(2, 3, 8, 8)[[0, 1, 0, 0]].to(device)

    def by_batch_size(x):  # cuDNN picks a kernel for each shape, and only some of them use TF32.
        if len(x) < 4:
            return net.double()(x.double()).float()
        return net.float()(x)

    with simulated.tf32():
        dedup(by_batch_size, dim=0, check=True)(x)
        with pytest.raises(ValueError, match="differs from f by"):
            dedup(lambda x: net.float()(x - x.mean(0)), dim=0, check=True)(x)
