"""Functions of one sample in ordinary Python, which `torch.func.vmap` cannot run."""

import torch
from torch import Tensor

END = 4.0  # the time to which `rk45` integrates

# Fehlberg's pair: the stages, the weights of order five, and those less the weights of order four.
STAGES = (
    (1 / 4,),
    (3 / 32, 9 / 32),
    (1932 / 2197, -7200 / 2197, 7296 / 2197),
    (439 / 216, -8, 3680 / 513, -845 / 4104),
    (-8 / 27, 2, -3544 / 2565, 1859 / 4104, -11 / 40),
)
FIFTH = (16 / 135, 0, 6656 / 12825, 28561 / 56430, -9 / 50, 2 / 55)
GAP = (1 / 360, 0, -128 / 4275, -2197 / 75240, 1 / 50, 2 / 55)


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def radicands(count: int) -> Tensor:
    """Over four decades, so that Newton's method takes some ten different numbers of steps."""
    return 10 ** (0.5 + 4 * torch.rand(count, dtype=torch.float64))


def newton(a: Tensor) -> Tensor:
    root = a
    while (root * root - a).abs() > 1e-10 * a:
        root = (root + a / root) / 2
    return root


def oscillators(count: int) -> Tensor:
    """The position, the velocity and the damping of Van der Pol oscillators."""
    return 0.5 + torch.rand(count, 3, dtype=torch.float64) * torch.tensor([2, 2, 4])


def trial_step(state: Tensor, step: Tensor, damping: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The next state, its error over the tolerance, and the step to try next."""
    slopes: list[Tensor] = []

    def increment(weights: tuple[float, ...]) -> Tensor:
        return step * sum(w * slope for w, slope in zip(weights, slopes, strict=True) if w)

    for weights in ((), *STAGES):
        y = state + increment(weights) if weights else state
        slopes.append(torch.stack([y[1], damping * (1 - y[0] * y[0]) * y[1] - y[0]]))
    error = (increment(GAP) ** 2).sum(0) ** 0.5 / 1e-3
    return state + increment(FIFTH), error, step * (0.9 * error**-0.2).clamp(0.2, 5.0)


def rk45(oscillator: Tensor) -> Tensor:
    """Nearly every sample accepts and rejects its steps in an order of its own."""
    state, time, step = oscillator[:2], oscillator.new_zeros(()), oscillator.new_full((), 0.1)
    while time < END - 1e-9:
        step = torch.minimum(step, END - time)
        proposal, error, next_step = trial_step(state, step, oscillator[2])
        if error <= 1:
            state, time = proposal, time + step
        step = next_step
    return state


def piecewise(x: Tensor) -> Tensor:
    if x < -1:
        return (-x).log()
    return (1 - x * x).sqrt() if x < 1 else (x - 1).sqrt()


def rotation(angle: Tensor) -> Tensor:
    cos, sin = angle.cos(), angle.sin()
    return torch.tensor([[cos, -sin], [sin, cos]]) * angle


def filled(v: Tensor) -> Tensor:
    table = torch.zeros(3, 3, dtype=v.dtype, device=v.device)
    for row in range(3):
        for column in range(3):
            table[row, column] = v[row] * v[column] + row
    return table
