"""The referee of the benchmarks against the peers, which needs none of them."""

import importlib

import pytest
import torch

from benchmarks.peers import contest
from benchmarks.peers.__main__ import TOPICS, row, verdict
from benchmarks.peers.contest import CONTESTS, FUNCTX, Entry, hold


def test_only_entries_that_run_and_agree_are_timed(monkeypatch):
    monkeypatch.setattr(contest, "SECONDS_PER_TURN", 0.001)
    x, total = torch.arange(3.0), torch.zeros(3)
    outcome = hold(
        {
            FUNCTX: lambda: Entry(lambda: x),
            "reversed": lambda: Entry(lambda: x.flip(0), lambda y: y.flip(0), compiles=True),
            "wrong": lambda: Entry(lambda: x + 0.01),
            "right once": lambda: Entry(lambda: total.add_(x)),
            "missing": lambda: importlib.import_module("no_such_peer"),
        }
    )
    assert list(outcome.seconds) == [FUNCTX, "reversed"]
    assert list(outcome.first_call) == ["reversed"]
    assert list(outcome.disagrees) == ["wrong", "right once"]
    assert "No module named 'no_such_peer'" in " ".join(row("missing", outcome))


def test_peak_memory_is_printed_where_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(contest, "SECONDS_PER_TURN", 0.001)
    entries = {FUNCTX: lambda: Entry(lambda: torch.ones(500_000).sum())}
    assert "peak 2.0 MB" in row(FUNCTX, hold(entries, memory=True))[0]
    assert "peak" not in row(FUNCTX, hold(entries))[0]


@pytest.mark.parametrize(
    ("theirs", "wanted"), [(4, "2.0× faster"), (2.1, "level"), (1, "**2.0× slower**")]
)
def test_verdicts(theirs, wanted):
    assert verdict(2, theirs) == wanted


def test_each_topic_loads_without_its_peers():
    for topic in TOPICS:
        importlib.import_module(f"benchmarks.peers.{topic}")
    assert {entry.topic for entry in CONTESTS.values()} == set(TOPICS)
