"""Run `tests/devices/` on the simulated device, in a process of its own."""

import subprocess
import sys
from pathlib import Path


def test_on_a_simulated_device():
    command = [sys.executable, "-m", "pytest", "--quiet", "--device=sim", "tests/devices"]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
