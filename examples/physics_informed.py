"""Gauss-Newton on a physics-informed network with a LayerNorm, for -Δu = 2π² sin(πx) sin(πy).

The residual holds second derivatives of the network, so its Jacobian in the parameters is a third
derivative through the LayerNorm. `torch.func` gets that wrong, and says nothing.
"""

import math

import torch
from torch import nn
from torch.func import functional_call, hessian, jacrev, vmap

from functx import params_of, per_sample_jacrev, ravel_pytree, transformable, unravel

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(2, 12), nn.LayerNorm(12), nn.Tanh(), nn.Linear(12, 1)).double()
params = params_of(net)
start = ravel_pytree(params)[0]
points = torch.rand(150, 2, dtype=torch.float64)


def solution(x):
    return (math.pi * x).sin().prod(-1)


def u(params, x):
    """Zero on the edge of the unit square."""
    bump = x * (1 - x)
    return bump[0] * bump[1] * functional_call(net, params, x)[0]


def residual(params, x):
    return hessian(u, 1)(params, x).trace() + 2 * math.pi**2 * solution(x)


def torch_residuals(flat):
    return vmap(residual, (None, 0))(unravel(flat, params), points)


# Even the Laplacian is a second derivative, so it too needs `transformable`.
residuals = transformable(torch_residuals)


def functx_jacobian(flat):
    return per_sample_jacrev(residual, flat=True)(unravel(flat, params), points)


def gauss_newton(residuals, jacobian, steps=25):
    """Levenberg-Marquardt. Returns the largest error of `u` after each step."""
    flat, r, damping, errors = start, residuals(start), 1.0, []
    for _ in range(steps):
        J = jacobian(flat)
        for _ in range(8):
            trial = flat - torch.linalg.solve(J.T @ J + damping * torch.eye(len(flat)), J.T @ r)
            if (new := residuals(trial)).norm() < r.norm():
                flat, r, damping = trial, new, damping / 5
                break
            damping *= 4
        found = vmap(u, (None, 0))(unravel(flat, params), points)
        errors.append(float((found - solution(points)).abs().max()))
    return errors


direction, h = torch.randn_like(start), 1e-6
by_differences = (residuals(start + h * direction) - residuals(start - h * direction)) / (2 * h)
jacobians = {"torch.func": jacrev(torch_residuals), "functx": functx_jacobian}
off = {}
print("finite differences:", by_differences[:3].numpy().round(4))
for name, jacobian in jacobians.items():
    along = jacobian(start) @ direction
    off[name] = (along - by_differences).norm() / by_differences.norm()
    print(f"{name:>18}: {along[:3].numpy().round(4)}, off by {off[name]:.1e} of the whole")

errors = {
    "torch.func": gauss_newton(torch_residuals, jacobians["torch.func"]),
    "functx": gauss_newton(residuals, functx_jacobian),
}
for name, history in errors.items():
    print(f"with {name}, u is within {history[-1]:.1e} of the solution")
assert off["functx"] < 1e-7
assert errors["functx"][-1] < 1e-2
