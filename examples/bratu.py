"""Newton's method on the Bratu equation, -Δu = λ exp(u), on the unit square with u = 0 around it.

On a 256×256 grid the dense Jacobian would take 34 GB. Needs the `sparse` extra.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import least_squares

from functx import jacobian_sparsity, sparse_jacobian

LAMBDA = 6.0


def residual(u):
    edged = F.pad(u, (1, 1, 1, 1))
    around = edged[:-2, 1:-1] + edged[2:, 1:-1] + edged[1:-1, :-2] + edged[1:-1, 2:]
    return 4 * u - around - LAMBDA * u.exp() / (len(u) + 1) ** 2


def newton(side):
    u = torch.zeros(side, side, dtype=torch.float64)
    pattern = jacobian_sparsity(residual)(u)
    jacobian = sparse_jacobian(residual, pattern)
    print(pattern)
    for step in range(1, 7):
        u -= jacobian(u).solve(residual(u).flatten()).view(side, side)
        print(f"  step {step}: largest residual {residual(u).abs().max():.1e}")
        if residual(u).abs().max() < 1e-13:
            return u, jacobian
    raise AssertionError("Newton's method did not converge")


u, _ = newton(256)
print(f"the solution peaks at {u.max():.4f}")

# On a grid small enough for the dense Jacobian, the two agree, and so does SciPy's own solver.
u, jacobian = newton(16)
torch.testing.assert_close(jacobian(u).to_dense(), torch.func.jacrev(residual)(u).view(256, 256))
fit = least_squares(
    lambda x: residual(torch.from_numpy(x).view(16, 16)).flatten().numpy(),
    np.zeros(256),
    jac=lambda x: jacobian(torch.from_numpy(x).view(16, 16)).to_scipy(),
    gtol=1e-12,
)
print(
    f"least_squares: {fit.njev} Jacobians, {abs(fit.x - u.flatten().numpy()).max():.1e} from Newton"
)
torch.testing.assert_close(torch.from_numpy(fit.x), u.flatten())
