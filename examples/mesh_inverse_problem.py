"""Nonlinear diffusion on an unstructured mesh, and its conductivity recovered from the solution.

The equation is -∇·(k (1 + u²) ∇u) = 8 on the unit disc, with u = 0 on the rim, in linear finite
elements. Only the residual is written by hand. Needs the `sparse` extra.
"""

import torch
from scipy.spatial import Delaunay

from functx import custom_root, jacobian_sparsity, sparse_jacobian

# The mesh: a sunflower of nodes inside a ring, joined into triangles.
steps, ring = torch.arange(1200).double(), torch.arange(110).double() * 2 * torch.pi / 110
inner = torch.polar(0.97 * ((steps + 0.5) / len(steps)).sqrt(), 2.39996 * steps)
nodes = torch.view_as_real(torch.cat([inner, (1j * ring).exp()]))
on_rim = torch.arange(len(nodes)) >= len(inner)
triangles = torch.from_numpy(Delaunay(nodes).simplices).long()

corners = torch.nn.functional.pad(nodes[triangles], (0, 1), value=1)  # [triangles, 3, 3]
areas, gradients = corners.det().abs() / 2, corners.inverse()[:, :2]  # of the hat functions
stiffness = areas[:, None, None] * gradients.mT @ gradients

# log k is a sum of nine bumps, whose heights are the unknown coefficients.
centres = torch.cartesian_prod(*[torch.linspace(-0.5, 0.5, 3).double()] * 2)
bumps = (-10 * torch.cdist(nodes[triangles].mean(1), centres) ** 2).exp()


def residual(u, heights):
    local = u[triangles]
    conductivity = (bumps @ heights).exp() * (1 + local.mean(1) ** 2)
    flux = conductivity[:, None] * (stiffness * local[:, None]).sum(2) - 8 * areas[:, None] / 3
    balance = torch.zeros_like(u).index_add(0, triangles.flatten(), flux.flatten())
    return torch.where(on_rim, u, balance)


zero = torch.zeros(len(nodes), dtype=torch.float64)
truth = torch.tensor([0.0, 0.3, 0.8, -0.2, 0, 0.4, -0.7, -0.3, 0], dtype=torch.float64)
pattern = jacobian_sparsity(residual)(zero, truth)
jacobian = sparse_jacobian(residual, pattern)


def newton(u, heights):
    for _ in range(20):
        step = jacobian(u, heights).solve(residual(u, heights))
        u = u - step
        if step.abs().max() < 1e-6:  # The error that is left is about its square.
            return u
    raise RuntimeError("Newton's method did not converge")


solution = custom_root(residual, newton, pattern=pattern)
measured = solution(zero, truth)
print(f"{len(triangles):,} triangles, {pattern}, u peaks at {measured.max():.3f}")

# The gradient through the solution agrees with finite differences.
assert torch.autograd.gradcheck(
    lambda heights: solution(measured, heights), truth.clone().requires_grad_(), fast_mode=True
)

heights, u = torch.zeros(9, dtype=torch.float64, requires_grad=True), zero
optimizer = torch.optim.SGD([heights], lr=80, momentum=0.82)
for step in range(81):
    u = solution(u, heights)  # from the last solution, which gets no gradient
    loss = (u - measured).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: misfit {loss:.1e}, heights off by {(heights - truth).abs().max():.4f}")
torch.testing.assert_close(heights, truth, rtol=0, atol=0.01)
