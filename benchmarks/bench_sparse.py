"""Sparse Jacobians and Hessians."""

import math

import torch
import torch.nn.functional as F
from torch.func import hessian, jacrev

from benchmarks.harness import Work, case
from functx import hessian_sparsity, jacobian_sparsity, sparse_hessian, sparse_jacobian


def bratu(u):
    edged = F.pad(u, (1, 1, 1, 1))
    around = edged[:-2, 1:-1] + edged[2:, 1:-1] + edged[1:-1, :-2] + edged[1:-1, 2:]
    return 4 * u - around - 6 * u.exp() / (len(u) + 1) ** 2


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def grid(side: int, scale: int):
    side = round(side * math.sqrt(scale))
    return torch.rand(side, side)


def entries_of(dense, pattern):
    """The side that takes the pattern's entries from the dense matrix, a negligible extra."""
    rows, columns = pattern.to_dense().nonzero().T
    return lambda: dense().view(pattern.shape)[rows, columns]


@case("Sparse Jacobian: Bratu residual on 64×64, pattern known, checked", target=100)
def sparse_bratu(scale: int) -> Work:
    u = grid(64, scale)
    pattern = jacobian_sparsity(bratu)(u)
    jacobian = sparse_jacobian(bratu, pattern)
    dense = {"dense `jacrev`": entries_of(lambda: jacrev(bratu)(u), pattern)} if scale == 1 else {}
    return Work(lambda: jacobian(u).values, dense, note=f"{pattern.num_colors} colours")


@case("Detection and colouring: Bratu residual on 316×316", target=1 / 20)
def sparse_detection(scale: int) -> Work:
    large, small = grid(316, scale), grid(100, scale)
    detect = jacobian_sparsity(bratu)
    smaller = {"the same on a tenth of the points": lambda: detect(small)}
    note = f"{detect(large).num_colors} colours"
    return Work(lambda: detect(large), smaller, tolerance=None, note=note)


def rosenbrock_hessian(scale: int, known: bool) -> Work:
    x = torch.rand(2000 * scale)
    pattern = hessian_sparsity(rosenbrock)(x)
    sparse = sparse_hessian(rosenbrock, pattern if known else None)
    dense = {}
    if scale == 1:
        dense["dense `hessian`"] = entries_of(lambda: hessian(rosenbrock)(x), pattern)
    return Work(lambda: sparse(x).values, dense, note=f"{pattern.num_colors} colours")


@case("Sparse Hessian: chained Rosenbrock of 2,000, pattern known, checked", target=20)
def sparse_rosenbrock(scale: int) -> Work:
    return rosenbrock_hessian(scale, known=True)


@case("The same, with the pattern detected on each call")
def sparse_rosenbrock_detected(scale: int) -> Work:
    return rosenbrock_hessian(scale, known=False)
