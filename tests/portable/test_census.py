"""A part of the census. `make census` runs all of it."""

import subprocess
import sys
from pathlib import Path

import torch

from tests.portable.stacks import Curve, faults, is_kink, true_derivatives


def test_a_seeded_share_of_the_trials():
    # In a process of its own, because importing OpInfo changes torch's global settings.
    options = ["--samples", "1", "--operators", "40", "--share", "0.4"]
    command = [sys.executable, "-m", "tests.portable.census", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 wrong, 0 raise" in done.stdout


def test_a_wrong_second_derivative_is_found():
    def right_to_first_order(x):
        return x.detach().sin() + x.detach().cos() * (x - x.detach())

    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    f = Curve(right_to_first_order, [x])
    wrong = {stack for _, stack, _ in faults(f, true_derivatives(f))}
    assert {"aa", "rr", "vfr", "rff"} <= wrong
    assert not {"r", "f", "vr", "nvr"} & wrong


def test_only_a_kink_excuses_differences():
    x = torch.zeros(2, 3, dtype=torch.float64, requires_grad=True)
    assert is_kink(Curve(lambda x: x / x.count_nonzero().clamp(min=1), [x]))
    assert not is_kink(Curve(lambda x: x.detach().exp(), [x]))
