"""Every public name on the device under test, against the CPU."""

import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import functx
from functx._core.pytree import flatten, tree_map
from tests.devices.jobs import JOBS

each_job = pytest.mark.parametrize("name", JOBS)
MANUAL = (Path(__file__).parents[2] / "docs" / "devices.md").read_text()
SYNCS = {
    name: int(count) if count else None
    for names, count in re.findall(r"^\| (`.*?`) \| (\d*) ?\|", MANUAL, re.MULTILINE)
    for name in re.findall(r"`(\w+)`", names)
}


def built(name, device, size=2):
    torch.manual_seed(0)
    return JOBS[name](device, size)


def assert_equals_the_cpu(name, device, tolerance):
    got, wanted = built(name, device)(), built(name, torch.device("cpu"))()
    assert {x.device for x in flatten(got).leaves} == {device}
    assert_close(tree_map(torch.Tensor.cpu, got), wanted, rtol=tolerance, atol=tolerance)


def test_every_name_has_a_job():
    assert {name.partition("__")[0] for name in JOBS} == set(SYNCS) == {*functx.__all__} - {"plot"}


@each_job
def test_equals_the_cpu(name, device):
    assert_equals_the_cpu(name, device, 1e-4)


@each_job
def test_the_default_device_changes_nothing(name, device):
    """After `torch.set_default_device`, functx's own tensors still follow the arguments."""
    for where in (device, torch.device("cpu")):
        call, wanted = built(name, where), built(name, where)()
        with device:
            got = call()
        assert_close(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.simulated
@pytest.mark.parametrize("backend", ["cuda", "mps"])
@each_job
def test_with_the_kernels_of(backend, name, device):
    from tests.devices import simulated

    with simulated.observing(getattr(simulated, f"like_{backend}")):
        assert_equals_the_cpu(name, device, 1e-4)


@pytest.mark.simulated
@each_job
def test_under_tf32(name, device):
    from tests.devices import simulated

    with simulated.tf32():
        assert_equals_the_cpu(name, device, 32 * 2**-10)


def traffic(name, device, size):
    """What a call costs once its caches are warm."""
    from tests.devices import simulated

    call = built(name, device, size)
    call()
    with simulated.counting() as counts:
        call()
    return counts


@pytest.mark.simulated
@each_job
def test_traffic_does_not_grow_with_the_size(name, device):
    small, large = traffic(name, device, 3), traffic(name, device, 30)
    grown = {kind: (small[kind], large[kind]) for kind in ("syncs", "uploads", "kernels")}
    assert all(after <= before for before, after in grown.values()), grown


@pytest.mark.simulated
@pytest.mark.parametrize("name", [name for name in JOBS if not name.endswith("__exact_types")])
def test_syncs_are_as_the_manual_says(name, device):
    syncs, allowed = traffic(name, device, 3)["syncs"], SYNCS[name.partition("__")[0]]
    assert syncs > 0 if allowed is None else syncs <= allowed


def test_own_operators_stay_out_of_cuda_graphs():
    """They read values, which a captured graph cannot do."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("functx::")]
    operators = [getattr(torch.ops.functx, name.removeprefix("functx::")) for name in names]
    assert operators and all(torch.Tag.cudagraph_unsafe in op.default.tags for op in operators)


def test_plots(device):
    x = torch.rand(3, 3).to(device)
    pattern = functx.jacobian_sparsity(torch.sin)(x)
    for axes in (functx.plot.jacobian(x), functx.plot.coverage(x), functx.plot.sparsity(pattern)):
        assert axes.has_data()
