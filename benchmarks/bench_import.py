"""What importing functx adds to importing torch."""

import compileall
import statistics
import subprocess
import sys

import functx
from benchmarks.harness import Work, case

PROGRAM = """
import time, torch
start = time.perf_counter()
import functx
print(time.perf_counter() - start)
"""


def run(program: str) -> str:
    return subprocess.run(
        [sys.executable, "-c", program], check=True, capture_output=True, text=True
    ).stdout


@case("Starting Python and importing functx", scales=(1,))
def start_up(scale: int) -> Work:
    compileall.compile_dir(functx.__path__[0], quiet=1)  # as installing does
    added = statistics.median(float(run(PROGRAM)) for _ in range(5))
    return Work(
        lambda: run(PROGRAM),
        {"`import torch` alone": lambda: run("import torch")},
        tolerance=None,
        note=f"`import functx` adds {added * 1e3:.0f} ms; the target is under 100",
    )
