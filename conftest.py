"""Settings shared by the tests and the docstring examples."""

import importlib
import os
import sys
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "functx",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("functx")
torch.set_num_threads(1)
os.environ["MPLBACKEND"] = "Agg"


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cuda, mps, or sim for a simulated device")


def pytest_configure(config):
    if config.getoption("device") == "sim":
        importlib.import_module("tests.devices.simulated")


def pytest_ignore_collect(collection_path, config):
    """`tests/devices/` compares a device with the CPU. `test_simulated.py` runs it in CI."""
    if collection_path.parts[-2:] == ("tests", "devices") and config.getoption("device") == "cpu":
        return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and item.config.getoption("device") != "sim":
        pytest.skip("watches the operators of the simulated device")


@pytest.fixture(autouse=True)
def device(request):
    """The device under test, on which every test outside `tests/devices/` makes its tensors."""
    chosen = torch.empty(0, device=request.config.getoption("device")).device
    explicit = chosen.type == "cpu" or request.path.parent.name == "devices"
    with nullcontext() if explicit else chosen:
        yield chosen


@pytest.fixture(autouse=True, scope="session")
def _torch_in_docstrings(doctest_namespace):
    doctest_namespace["torch"] = torch


@pytest.fixture(autouse=True)
def _seeded_and_left_clean():
    torch.manual_seed(0)
    yield
    left_on = torch.is_grad_enabled()
    torch.set_grad_enabled(True)
    assert left_on, "the test left grad mode off"


@pytest.fixture(autouse=True)
def _figures_closed():
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")
