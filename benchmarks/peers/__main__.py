"""Check that functx and its peers agree, time them on the same cores, and print Markdown tables."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from importlib import metadata

import torch

from benchmarks.__main__ import duration, megabytes
from benchmarks.harness import KEEP_MEMORY
from benchmarks.peers.contest import COMPILED, CONTESTS, FUNCTX, Outcome, hold

TOPICS = {
    "control": "Control flow",
    "masked": "Masked Jacobians",
    "per_sample": "Per-sample Jacobians",
    "sparse": "Sparse Jacobians",
    "segments": "Bins and segments",
    "patches": "Patches",
    "trees": "Trees",
}
PACKAGES = "torch jax asdex torchjd opacus backpack-for-pytorch torch-geometric unfoldNd"
PACKAGES += " monai optree"
HEADER = """\
| Work | Library | Time | First call | functx is | Compiled, it is |
|---|---|--:|--:|---|---|"""


def row(label: str, outcome: Outcome) -> list[str]:
    """The cells after the library's name."""
    if label in outcome.cannot_run:
        return ["cannot run", "", outcome.cannot_run[label], ""]
    if label in outcome.disagrees:
        return ["**disagrees**", "", outcome.disagrees[label], ""]
    first_call = duration(outcome.first_call[label]) if label in outcome.first_call else ""
    verdicts = [
        verdict(outcome.seconds[ours], outcome.seconds[label])
        if ours in outcome.seconds and not label.startswith(FUNCTX)
        else ""
        for ours in (FUNCTX, COMPILED)
    ]
    peak = f", peak {megabytes(outcome.peaks[label])}" if label in outcome.peaks else ""
    return [duration(outcome.seconds[label]) + peak, first_call, *verdicts]


def verdict(ours: float, theirs: float) -> str:
    """Differences under a tenth are noise."""
    if theirs >= 1.1 * ours:
        return f"{theirs / ours:,.1f}× faster"
    return f"**{ours / theirs:,.1f}× slower**" if ours >= 1.1 * theirs else "level"


def print_table(names: list[str], with_compiler: bool) -> int:
    """Hold these contests in this process. Returns 1 if any answers differed."""
    status = 0
    print(HEADER, flush=True)
    for name in names:
        torch.manual_seed(0)
        torch.compiler.reset()
        entries = {
            label: make
            for label, make in CONTESTS[name].build().items()
            if with_compiler or not label.endswith(", compiled")
        }
        outcome = hold(entries, CONTESTS[name].memory)
        status |= bool(outcome.disagrees)
        for label in entries:
            title = CONTESTS[name].title if label == FUNCTX else ""
            print("| " + " | ".join([title, label, *row(label, outcome)]) + " |", flush=True)
    return status


def version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} (not installed)"


def keep_to_cores(count: int | None) -> int:
    """Confine this process and its children to `count` cores, and return how many they have.

    A thread count would not do: XLA ignores torch's, and sizes its pool by the affinity.
    """
    if not hasattr(os, "sched_setaffinity"):
        if count:
            sys.exit("--cores needs CPU affinity, which this system lacks; leave it out")
        return os.cpu_count() or 1
    cores = sorted(os.sched_getaffinity(0))
    if count is not None and not 1 <= count <= len(cores):
        sys.exit(f"--cores must be from 1 to {len(cores)}, got {count}")
    os.sched_setaffinity(0, cores[:count])
    return len(cores[:count])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("names", nargs="*", help="topics, or parts of the names of cases")
    parser.add_argument("--cores", type=int, help="how many cores to use (default: all)")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for topic in TOPICS:
        importlib.import_module(f"benchmarks.peers.{topic}")
    if options.child:
        return print_table(options.names, with_compiler=not options.quick)

    chosen = [
        name
        for name, contest in CONTESTS.items()
        if any(part in name or part == contest.topic for part in options.names or [""])
    ]
    if not chosen:
        parser.error(f"no case matches {options.names}; there are: {', '.join(CONTESTS)}")
    cores = keep_to_cores(options.cores)
    print(f"Cores: {cores}. Versions: {', '.join(map(version, PACKAGES.split()))}.")
    failures = 0
    with tempfile.TemporaryDirectory() as cache:  # Empty, so that a first call really compiles.
        env = {**KEEP_MEMORY, "TORCHINDUCTOR_CACHE_DIR": cache, **os.environ}
        env["JAX_PLATFORMS"] = "cpu"
        env |= dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(cores))
        for topic, heading in TOPICS.items():
            if names := [name for name in chosen if CONTESTS[name].topic == topic]:
                print(f"\n## {heading}\n", flush=True)
                command = [sys.executable, "-m", "benchmarks.peers", "--child", *names]
                child = subprocess.run(command + ["--quick"] * options.quick, env=env)
                if child.returncode:
                    failures += 1
                    print(f"{topic} failed with status {child.returncode}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
