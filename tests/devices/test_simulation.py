"""The simulated device must show the faults that it exists to find."""

import copy
import pickle

import pytest
import torch

pytestmark = pytest.mark.simulated


@pytest.fixture
def simulated():
    from tests.devices import simulated

    return simulated


def test_refuses_mixed_devices_and_numpy(device):
    x = torch.ones(2, device=device)
    assert type(x) is torch.Tensor
    with pytest.raises(RuntimeError, match="expected all tensors on"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


def test_draws_from_its_own_generator(device):
    before = torch.get_rng_state()
    assert not torch.equal(torch.rand(5, device=device), torch.rand(5, device=device))
    assert torch.equal(torch.get_rng_state(), before)


def test_counts_traffic(device, simulated):
    with simulated.counting() as counts:
        x = torch.ones(4).to(device)
        x[x > 0].sum().item()
    assert counts == {"uploads": 1, "uploaded bytes": 16, "kernels": 4, "syncs": 2}


def test_lacks_kernels(device, simulated):
    flags = torch.ones(2, dtype=torch.bool, device=device)
    with simulated.observing(simulated.like_mps), pytest.raises(TypeError, match="float64"):
        flags.double()
    with simulated.observing(simulated.like_cuda), pytest.raises(NotImplementedError):
        flags.scatter_reduce(0, flags.long(), flags, "amax")


def test_rounds_products_to_tf32(device, simulated):
    x, one = torch.tensor([[1 + 2**-12], [1 + 2**-10]]).to(device), torch.ones(1, 1).to(device)
    assert (x @ one).tolist() == x.tolist()
    with simulated.tf32():
        assert (x @ one).tolist() == [[1], [1 + 2**-10]]


def test_refuses_a_generator_of_the_cpu(device):
    with pytest.raises(RuntimeError, match="expected a generator on"):
        torch.rand(2, device=device, generator=torch.Generator())


def test_a_hook_s_error_reaches_the_caller(device):
    x = torch.ones(2, device=device, requires_grad=True)
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.sum().backward()


def test_tensors_can_be_copied_and_pickled(device):
    x = torch.ones(2, device=device)
    copies = copy.deepcopy(x), pickle.loads(pickle.dumps(x))
    x += 1
    assert [(y.device, y.tolist()) for y in copies] == [(device, [1, 1])] * 2
