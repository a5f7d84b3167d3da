"""Describing a benchmark, and measuring its sides in turn."""

import gc
import json
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

Side = Callable[[], Any]

# With glibc's defaults, whether a large buffer costs page faults depends on what was freed before,
# and that alone moves a time threefold. These make it keep all memory, as a tuned allocator does.
KEEP_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}


@dataclass
class Work:
    """One job at one size. Every side returns the same tree of tensors.

    Attributes:
        functx: The job, done with functx.
        baselines: The job done in other ways, by label. Leave out any that would not fit in memory.
        tolerance: The allowed difference from a baseline, relative to its largest entry, or None
            where the baselines do another job, such as a smaller one.
        note: Something to print beside the figures.
        profile_baselines: Whether to take the baselines' peaks. The profiler cannot hold the
            events of one that loops over millions of elements.
        profile: Whether to take any peak.
    """

    functx: Side
    baselines: dict[str, Side] = field(default_factory=dict)
    tolerance: float | None = 1e-4
    note: str = ""
    profile_baselines: bool = True
    profile: bool = True


@dataclass
class Case:
    """A benchmark.

    Attributes:
        title: The job at its base size.
        build: Makes the `Work` at a multiple of the base size.
        target: The speed-up wanted on one thread at the base size.
        memory_target: The largest peak wanted at the base size, as a multiple of the baseline's.
        against: The baseline that the targets refer to. By default it is the fastest.
        scales: The multiples of the base size to run.
        environment: Variables to set for the process in which all sides run.
    """

    title: str
    build: Callable[[int], Work]
    target: float | None = None
    memory_target: float | None = None
    against: str | None = None
    scales: tuple[int, ...] = (1, 10)
    environment: dict[str, str] = field(default_factory=dict)


CASES: dict[str, Case] = {}


def case(title: str, **options: Any) -> Callable[[Callable[[int], Work]], Callable[[int], Work]]:
    """Register a function from scale to `Work` as a benchmark, under the function's name."""

    def register(build: Callable[[int], Work]) -> Callable[[int], Work]:
        CASES[build.__name__] = Case(title, build, **options)
        return build

    return register


def pretrained(kind: Any, name: str, **options: Any) -> torch.nn.Module:
    """A transformers model on the default device, loaded as for the CPU so that it is the same."""
    device = torch.get_default_device()
    with torch.device("cpu"):
        return kind.from_pretrained(name, **options).to(device)


def tensors_of(tree: Any) -> list[torch.Tensor]:
    """The tensors in a side's result."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    return [x for item in tree for x in tensors_of(item)] if isinstance(tree, list | tuple) else []


def check_agreement(got: Any, wanted: Any, tolerance: float, label: str) -> None:
    """Raise unless two sides computed the same thing."""
    assert tensors_of(wanted), f"{label} returned nothing to compare"
    for a, b in zip(tensors_of(got), tensors_of(wanted), strict=True):
        assert a.shape == b.shape, f"{label} has shape {b.shape}, and functx {a.shape}"
        blocks = [x.detach().flatten().split(2**22) for x in (a, b)]  # to spare memory
        largest = max(float(block.nan_to_num(0, 0, 0).abs().max()) for block in blocks[1])
        atol = tolerance * largest if b.is_floating_point() or b.is_complex() else 0
        for x, y in zip(*blocks, strict=True):
            torch.testing.assert_close(
                x, y, rtol=0, atol=atol, check_dtype=False, msg=lambda m: f"{label}: {m}"
            )


def synchronized(side: Side, device: torch.device) -> Side:
    """`side`, returning only when `device` has finished, so that a clock around it sees all."""
    if device.type == "cpu":
        return side

    def finished() -> Any:
        result = side()
        torch.get_device_module(device).synchronize()
        return result

    return finished


def time_in_turn(sides: dict[str, Side], budget: float = 4, turn: float = 0.2) -> dict[str, float]:
    """Median seconds of each side, over at least three rounds and about `budget` seconds.

    In a round each side is called for `turn` seconds, or once if it takes longer. A lone call would
    be charged for handing the other side's memory back to the system. The caller has already run
    each side once, to warm it.
    """
    times: dict[str, list[float]] = {label: [] for label in sides}
    deadline = time.perf_counter() + budget
    rounds = 0
    while rounds < 3 or time.perf_counter() < deadline:
        for label, side in sides.items():
            spent = 0.0
            while True:
                start = time.perf_counter()
                side()
                times[label].append(time.perf_counter() - start)
                spent += times[label][-1]
                if spent >= turn:
                    break
        rounds += 1
    return {label: statistics.median(values) for label, values in times.items()}


def peak_bytes(side: Side) -> int:
    """The peak of torch's allocations during one call, plus the peak of Python's and NumPy's.

    The profiler counts those on the CPU, CUDA and XPU together, and does not see those on MPS.
    """
    gc.collect()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(
        activities=activities, profile_memory=True, acc_events=True
    ) as profile:
        tracemalloc.start()
        side()
        outside_torch = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        profile.export_chrome_trace(str(trace))
        events = [
            e for e in json.loads(trace.read_text())["traceEvents"] if e["name"] == "[memory]"
        ]
    changes = [event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"])]
    return max(accumulate(changes, initial=0)) + outside_torch


def checked_work(case: Case, scale: int, device: torch.device) -> tuple[Work, int]:
    """The work on `device`, once each side has run and they agree, and the size of its result."""
    torch.manual_seed(0)
    with device:
        work = case.build(scale)
    result = work.functx()
    devices = {x.device.type for x in tensors_of(result)}
    assert devices <= {device.type}, f"a part of the result is not on {device}"
    for label, side in work.baselines.items():
        wanted = side()
        if work.tolerance is not None:
            check_agreement(result, wanted, work.tolerance, label)
        del wanted
    return work, sum(x.nbytes for x in tensors_of(result))


def measure(case: Case, scale: int, threads: list[int], device: torch.device) -> dict[str, Any]:
    """Check that the sides agree, then take their times and peak memory."""
    torch.set_num_threads(threads[0])
    work, result_bytes = checked_work(case, scale, device)
    sides = {"functx": work.functx, **work.baselines}
    sides = {label: synchronized(side, device) for label, side in sides.items()}
    synchronized(lambda: None, device)()  # The first timing must not wait for the check.
    seconds = {}
    for count in threads:
        torch.set_num_threads(count)
        seconds[count] = time_in_turn(sides)
    torch.set_num_threads(threads[0])
    profiled = sides if work.profile_baselines else {"functx": sides["functx"]}
    peaks = {label: peak_bytes(side) for label, side in profiled.items() if work.profile}
    return {"seconds": seconds, "peaks": peaks, "result_bytes": result_bytes, "note": work.note}
