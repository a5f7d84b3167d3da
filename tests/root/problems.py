"""A small nonlinear system, solvers for it, and the plain spelling: Newton's method, unrolled."""

import numpy as np
import scipy.optimize
import scipy.sparse.linalg
import torch
from torch.func import jacrev

from functx import Sparsity

X0 = torch.zeros(3, dtype=torch.float64)
A = torch.tensor([0.3, -0.5, 0.8], dtype=torch.float64)
EYE = torch.eye(3, dtype=torch.float64)


def residual(x, a):
    """Its Jacobian is not symmetric, and depends on both arguments."""
    return 3 * x + x.sin() + a * x.roll(1) - a.exp()


def newton(x, a):
    for _ in range(7):
        step = torch.linalg.solve(jacrev(residual)(x.double(), a.double()), residual(x, a).double())
        x = x - step.to(x.dtype)
    return x


def fsolve(x0, a):
    a = a.double()

    def f(x):
        return residual(a.new_tensor(x), a).numpy(force=True)

    x = scipy.optimize.root(f, x0.double().numpy(force=True), tol=1e-14).x
    return x - np.linalg.solve(jacobian(a.new_tensor(x), a).numpy(force=True), f(x))


def jacobian(x, a):
    return EYE * (3 + x.cos()) + EYE.roll(-1, 1) * a[:, None]


def unrolled(x0, a):
    """From a constant near the root, each step doubles the digits and the orders that are exact."""
    x = x0.detach() * 0
    for done in range(7):
        at = a if done >= 4 else a.detach()
        x = x - torch.linalg.inv(jacobian(x, at)) @ residual(x, at)
    return x


def gmres(matvec, b):
    def product(v):
        return matvec(v).numpy(force=True)

    rhs, rtol = b.numpy(force=True), 10 * torch.finfo(b.dtype).eps
    operator = scipy.sparse.linalg.LinearOperator((len(b),) * 2, product, dtype=rhs.dtype)
    return scipy.sparse.linalg.gmres(operator, rhs, rtol=rtol)[0]


def by_columns(matvec, b):
    return torch.linalg.solve(torch.vmap(matvec)(torch.ones_like(b).diag()).T, b)


SYSTEMS = {
    "dense": {},
    "sparse": {"pattern": Sparsity((EYE + EYE.roll(-1, 1)).bool())},
    "matrix-free": {"solve": by_columns},
}
