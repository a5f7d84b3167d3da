"""Bundle adjustment by Levenberg-Marquardt: cameras and points from noisy pixels.

Needs the `sparse` extra.
"""

import torch

from functx import jacobian_sparsity, ravel_pytree, sparse_jacobian

CAMERAS, POINTS, VIEWS, NOISE = 12, 600, 5, 0.5

torch.manual_seed(0)
camera_of = torch.rand(POINTS, CAMERAS).argsort()[:, :VIEWS].flatten()  # for each observation
point_of = torch.arange(POINTS).repeat_interleave(VIEWS)


def project(scene):
    """The pixels. A camera is a rotation's Gibbs vector, a shift and a focal length."""
    g, shift, focal = scene["cameras"][camera_of].split([3, 3, 1], 1)
    p = scene["points"][point_of]
    turn = g.cross(p + g.cross(p, dim=1), dim=1)
    seen = p + 2 * turn / (1 + g.square().sum(1, keepdim=True)) + shift
    return focal * seen[:, :2] / seen[:, 2:]


def scattered(centre, spread, count):
    return torch.tensor(centre) + torch.tensor(spread) * torch.randn(count, len(centre)).double()


truth = {
    "cameras": scattered([0, 0, 0, 0, 0, 8, 800], [0.4, 0.4, 0.4, 0.5, 0.5, 0.5, 50], CAMERAS),
    "points": scattered([0, 0, 0], [1, 1, 1], POINTS),
}
pixels = project(truth) + NOISE * torch.randn(len(point_of), 2)
x, scene_of = ravel_pytree(truth)
x = x + 0.05 * torch.randn_like(x) * x.abs().clamp(min=1)  # a poor first guess


def residual(x):
    return (project(scene_of(x)) - pixels).flatten()


def error(x):
    return residual(x).square().mean().sqrt()


jacobian = sparse_jacobian(residual, jacobian_sparsity(residual)(x))
damping = 1e-2
print(f"{len(x):,} unknowns, {len(pixels):,} observations, {error(x):.1f} pixels off")
for step in range(1, 31):
    J = jacobian(x)
    normal = J.T @ J  # Its pattern is worked out in the first step only.
    trial = x - normal.add_diagonal(damping * normal.diagonal()).solve(J.T @ residual(x))
    gain = error(x) - error(trial)
    x, damping = (trial, damping / 10) if gain > 0 else (x, damping * 10)
    print(f"  step {step}: {error(x):.4f} pixels")
    if 0 < gain < 1e-4:
        break

# What is left is the share of the noise that the unknowns, less 7 for the frame, cannot absorb.
expected = NOISE * (1 - (len(x) - 7) / pixels.numel()) ** 0.5
torch.testing.assert_close(error(x).item(), expected, rtol=0.04, atol=0)
