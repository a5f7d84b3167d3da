"""Fit the rates of a predator-prey model through an ODE solver with adaptive steps.

Each initial state accepts and rejects steps in an order of its own, and `while_loop` and `cond`
keep them in one batch. The observations come from SciPy's solver. Needs the `sparse` extra.
"""

import numpy as np
import torch
from scipy.integrate import solve_ivp
from torch.func import grad, jacrev, vmap

from functx import cond, scan, while_loop

TIMES = torch.tensor([0.0, 0.5, 1.0, 1.5], dtype=torch.float64)
TOLERANCE = 1e-4


def field(y, rates):
    prey, predators = y
    return prey * (rates[0] - rates[1] * predators), predators * (rates[2] * prey - rates[3])


def advance(y, span, rates):
    """The state after `span`, by Bogacki and Shampine's pair of orders three and two."""

    def slope(y):
        return torch.stack(field(y, rates))

    def attempt(y, left, step):
        step = torch.minimum(step, left)
        first = slope(y)
        second = slope(y + step / 2 * first)
        third = slope(y + 3 / 4 * step * second)
        proposal = y + step / 9 * (2 * first + 3 * second + 4 * third)
        gap = step / 72 * (-5 * first + 6 * second + 8 * third - 9 * slope(proposal))
        error = gap.detach().abs().max() / TOLERANCE  # Step sizes need no derivative.
        y, left = cond(error <= 1, lambda: (proposal, left - step), lambda: (y, left))
        return y, left, step * (0.9 * error ** (-1 / 3)).clamp(0.2, 5)

    return while_loop(lambda y, left, step: left > 0, attempt, (y, span, span / 8))[0]


def trajectory(rates, start):
    return scan(lambda y, span: (advance(y, span, rates),) * 2, start, TIMES.diff())[1]


def by_scipy(rates, start):
    options = {"t_eval": TIMES[1:].numpy(), "args": (rates.numpy(),), "rtol": 1e-11, "atol": 1e-11}
    found = solve_ivp(lambda _, y, rates: field(y, rates), (0, 1.5), start.numpy(), **options)
    return torch.from_numpy(found.y.T)


torch.manual_seed(0)
true_rates = torch.tensor([1.1, 0.7, 0.5, 0.9], dtype=torch.float64)
starts = 0.5 + 2 * torch.rand(16, 2, dtype=torch.float64)
observed = torch.stack([by_scipy(true_rates, start) for start in starts])


def residuals(rates):
    gaps = (vmap(trajectory, (None, 0))(rates, starts) - observed).flatten()
    return gaps, gaps


# Reverse mode through the loop agrees with differences of SciPy's solutions.
rates = torch.full((4,), 0.8, dtype=torch.float64)
slopes = vmap(grad(lambda rates, start: trajectory(rates, start).sum()), (None, 0))(rates, starts)
nudges = 1e-5 * torch.eye(4, dtype=torch.float64)
differences = [by_scipy(rates + h, starts[0]) - by_scipy(rates - h, starts[0]) for h in nudges]
np.testing.assert_allclose(slopes[0], [d.sum() / 2e-5 for d in differences], atol=5e-3)

for iteration in range(5):  # Gauss-Newton
    jacobian, gaps = jacrev(residuals, has_aux=True)(rates)
    rates = rates - torch.linalg.lstsq(jacobian, gaps[:, None]).solution[:, 0]
    print(f"step {iteration}: largest gap {gaps.abs().max():.1e}, rates {rates.numpy().round(4)}")
torch.testing.assert_close(rates, true_rates, rtol=0, atol=1e-3)
