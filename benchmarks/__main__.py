"""Run the benchmarks, each size of each in a process of its own, and print a Markdown table."""

import argparse
import ctypes
import importlib
import json
import os
import pkgutil
import resource
import subprocess
import sys
import traceback
from typing import Any

import torch

import benchmarks
from benchmarks.harness import CASES, Case, checked_work, measure

HEADER = (
    "| Work | Size | functx | Peak (÷ result) | Against | Its time | Its peak | 1 thread "
    "| {} threads | Target |\n|---|--:|--:|--:|---|--:|--:|--:|--:|---|"
)


def rows(case: Case, scale: int, figures: dict[str, Any]) -> list[str]:
    """One table row for each baseline."""
    one, *rest = figures["seconds"].values()
    peaks = figures["peaks"]
    title = (case.title if scale == 1 else "") + (f" ({note})" if (note := figures["note"]) else "")
    share = f" ({peaks['functx'] / size:,.2f})" if (size := figures["result_bytes"]) > 2**20 else ""
    own = [title, f"{scale}×", duration(one["functx"]), megabytes(peaks.get("functx")) + share]
    baselines = [label for label in one if label != "functx"]
    table = []
    for label in baselines:
        ratios = [f"{times[label] / times['functx']:,.2f}×" for times in (one, *rest)]
        judged = scale == 1 and label == (case.against or min(baselines, key=one.get))
        verdict = verdict_on(case, one, peaks, label) if judged else ""
        theirs = [label, duration(one[label]), megabytes(peaks.get(label))]
        table.append([*own, *theirs, *[*ratios, ""][:2], verdict])
        own = [""] * 4
    return ["| " + " | ".join(row) + " |" for row in table or [own + [""] * 6]]


def verdict_on(case: Case, seconds: dict[str, float], peaks: dict[str, int], label: str) -> str:
    """Each target of `case`, and whether functx meets it against the baseline `label`."""
    targets = {}
    if case.target:
        targets[f"{case.target:.3g}×"] = seconds[label] / seconds["functx"] >= case.target
    if case.memory_target:
        met = peaks["functx"] <= case.memory_target * peaks[label]
        targets[f"{case.memory_target:.3g}× the memory"] = met
    return "; ".join(f"{text}, {'met' if met else '**missed**'}" for text, met in targets.items())


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def megabytes(count: int | None) -> str:
    return "" if count is None else f"{count / 1e6:,.1f} MB"


def limit_memory() -> None:
    """Make a baseline that outgrows the machine raise, rather than swap or be killed."""
    if sys.platform == "linux":
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        if soft == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (int(0.8 * total), hard))


def forbid_huge_pages() -> None:
    """Have Linux give this process and its children no transparent huge pages."""
    if sys.platform == "linux":
        set_thp_disable = 41
        if ctypes.CDLL(None).prctl(set_thp_disable, *map(ctypes.c_ulong, (1, 0, 0, 0))):
            sys.exit("this kernel cannot switch huge pages off")


def load_cases() -> list[str]:
    """Fill `CASES`, and give its names."""
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if module.name.startswith("bench_"):
            importlib.import_module(f"benchmarks.{module.name}")
    return list(CASES)


def device_named(name: str) -> torch.device:
    """One of torch's, or `sim`, on which the cases can be checked without a GPU."""
    if name.partition(":")[0] == "sim":
        importlib.import_module("tests.devices.simulated")
    return torch.device(name)


def check(names: list[str], device: torch.device) -> int:
    """Run each side of these cases once, and count the cases that raise or disagree."""
    failures = 0
    for name in names:
        try:
            checked_work(CASES[name], 1, device)
        except Exception:
            failures += 1
            print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
        else:
            print(f"{name} runs", flush=True)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="run the cases whose names contain one of these")
    parser.add_argument("--quick", action="store_true", help="base size and one thread only")
    parser.add_argument("--scale", type=int, help="run only this multiple of the base size")
    parser.add_argument("--device", default="cpu", type=device_named, help="cuda, mps or sim")
    parser.add_argument("--check", action="store_true", help="run each side once, and time nothing")
    parser.add_argument("--no-huge-pages", action="store_true", help="as on macOS or Windows")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    load_cases()
    cores = os.cpu_count() or 1

    if options.child:
        if options.device.type == "cpu":  # CUDA reserves far more address space than it uses.
            limit_memory()
        threads = [1] if options.quick else [1, cores]
        print(json.dumps(measure(CASES[options.names[0]], options.scale, threads, options.device)))
        return 0

    chosen = [name for name in CASES if any(part in name for part in options.names or [""])]
    if not chosen:
        parser.error(f"no case matches {options.names}; there are: {', '.join(CASES)}")
    if options.check:
        return 1 if check(chosen, options.device) else 0
    if options.no_huge_pages:
        forbid_huge_pages()
    print(HEADER.format(cores), flush=True)
    failures = 0
    for name in chosen:
        scales = [options.scale] if options.scale else [1] if options.quick else CASES[name].scales
        for scale in scales:
            command = [sys.executable, "-m", "benchmarks", name, "--child", f"--scale={scale}"]
            child = subprocess.run(
                command + [f"--device={options.device}"] + ["--quick"] * options.quick,
                env=os.environ | CASES[name].environment,
                capture_output=True,
                text=True,
            )
            if child.returncode:
                failures += 1
                print(f"{name} failed at {scale}×:\n{child.stderr}", file=sys.stderr)
            else:
                figures = json.loads(child.stdout.splitlines()[-1])
                print(*rows(CASES[name], scale, figures), sep="\n", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
