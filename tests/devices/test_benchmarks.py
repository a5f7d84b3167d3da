"""`make bench` on the device under test."""

import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks import harness
from benchmarks.__main__ import load_cases, rows
from benchmarks.harness import Case, Work, checked_work, measure


@pytest.mark.parametrize("name", [name for name in load_cases() if "small" in name])
def test_a_small_case_runs_and_its_sides_agree(name, device):
    if name.startswith("solve") and device.type == "mps":
        pytest.skip("MPS has no float64")
    work, size = checked_work(harness.CASES[name], 1, device)
    assert work.baselines and size > 0


def test_a_result_on_another_device_is_refused(device):
    with pytest.raises(AssertionError, match="is not on"):
        checked_work(Case("", lambda _: Work(lambda: torch.ones(1))), 1, device)


def test_the_clock_is_read_only_when_the_device_has_finished(device, monkeypatch):
    queued, clock = [], time.perf_counter

    def build(_):
        x = torch.ones(2**18)

        def side():
            queued.append("a kernel")
            return x + x

        return Work(side, {"the same": side})

    def read_clock():
        assert not queued
        return clock()

    monkeypatch.setattr(torch.get_device_module(device), "synchronize", queued.clear)
    monkeypatch.setattr(harness, "time", SimpleNamespace(perf_counter=read_clock))
    monkeypatch.setattr(harness, "time_in_turn", partial(harness.time_in_turn, budget=0, turn=0))
    case = Case("A sum", build)
    figures = measure(case, 1, [1], device)
    assert rows(case, 1, figures)[0].startswith("| A sum | 1× |")
    assert figures["peaks"]["functx"] >= 2**20 or device.type == "mps"
