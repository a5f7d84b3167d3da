"""Settings shared by the tests and the docstring examples."""

import gc
import importlib
import os
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.devices.skips import reason_to_skip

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
# Each core has a worker of its own, so the processes that tests start need no threads either.
os.environ |= {"MPLBACKEND": "Agg", "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
# Inductor would try each instruction set in a new process, and glibc fault in each large buffer.
os.environ |= {"TORCHINDUCTOR_VEC_ISA_OK": "1", "TORCH_DYNAMO_RUN_GC_AFTER_COMPILE": "0"}
os.environ |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**29)}
gc.set_threshold(100_000, 20, 100)  # A full collection walks millions of imported objects.

# These print tensors, are about the CPU, or move their tensors to `--device` themselves.
ON_THE_CPU = (
    "functx/",
    "tests/effects/",
    "tests/core/test_memory.py",
    "tests/devices/",
    "tests/sparse/test_coloring.py",
    "tests/sparse/test_pattern.py",
    "tests/test_docs.py",
    "tests/test_examples.py",
    "tests/test_plot.py",
    "tests/test_stored.py",
    "tests/torch_api/",
)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cuda, mps, or sim for a simulated device")


def pytest_configure(config):
    if config.getoption("device") == "sim":
        importlib.import_module("tests.devices.simulated")


def pytest_ignore_collect(collection_path, config):
    """`tests/devices/` compares a device with the CPU. `test_simulated.py` runs it in CI."""
    if collection_path.parts[-2:] == ("tests", "devices") and config.getoption("device") == "cpu":
        return True


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and item.config.getoption("device") != "sim":
        pytest.skip("watches the operators of the simulated device")
    if reason := reason_to_skip(item.nodeid, device_for(item.path, item.config)):
        pytest.skip(reason)


def with_room(run):
    """CPython maps and unmaps a block of its stack whenever a call crosses the end of the last one.

    The compiler's deep calls do that all the time. A huge frame makes a block that they all fit in.
    """
    run()


with_room.__code__ = with_room.__code__.replace(co_stacksize=2**17)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    item.runtest = partial(with_room, item.runtest)
    try:
        return (yield)
    except RuntimeError as error:
        if type(error).__name__ == "InductorError" and device_for(item.path, item.config) == "sim":
            pytest.skip("Inductor generates no code for the simulated device")
        raise


def device_for(path, config):
    """The device on which the tests of the file `path` make their tensors."""
    name = path.relative_to(config.rootpath).as_posix()
    return "cpu" if name.startswith(ON_THE_CPU) else config.getoption("device")


def default_device(path, config):
    device = device_for(path, config)
    return nullcontext() if device == "cpu" else torch.device(device)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    with default_device(collector.path, collector.config):  # for the constants of a test module
        return (yield)


@pytest.fixture(autouse=True)
def device(request):
    """The device under test."""
    with default_device(request.path, request.config):
        yield torch.empty(0, device=request.config.getoption("device")).device


@pytest.fixture(autouse=True, scope="session")
def _torch_in_docstrings(doctest_namespace):
    doctest_namespace["torch"] = torch


@pytest.fixture(autouse=True)
def _seeded_and_left_clean(device):
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(0)
    yield
    left_on = torch.is_grad_enabled()
    torch.set_grad_enabled(True)
    assert left_on, "the test left grad mode off"


@pytest.fixture(autouse=True)
def _figures_closed():
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")
