"""Sparse Jacobians and Hessians, against asdex."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks.bench_sparse import bratu, rosenbrock
from benchmarks.peers.contest import (
    COMPILED,
    FUNCTX,
    Entries,
    Entry,
    compiled,
    contest,
    jitted,
    to_jax,
)
from functx import (
    SparseMatrix,
    hessian_sparsity,
    jacobian_sparsity,
    sparse_hessian,
    sparse_jacobian,
)


def bratu_in_jax(flat):
    import jax.numpy as jnp

    side = round(len(flat) ** 0.5)
    u = flat.reshape(side, side)
    edged = jnp.pad(u, 1)
    around = edged[:-2, 1:-1] + edged[2:, 1:-1] + edged[1:-1, :-2] + edged[1:-1, 2:]
    return (4 * u - around - 6 * jnp.exp(u) / (side + 1) ** 2).ravel()


KINDS = {
    "jacobian": (jacobian_sparsity, sparse_jacobian),
    "hessian": (hessian_sparsity, sparse_hessian),
}


def in_order(rows, columns, *values) -> list[Tensor]:
    """The coordinates of a matrix's entries and any values, row by row."""
    arrays = [np.asarray(x) for x in (rows, columns, *values)]
    order = np.lexsort((arrays[1], arrays[0]))
    return [torch.from_numpy(x[order]) for x in arrays]


def entries_of(matrix: SparseMatrix) -> list[Tensor]:
    coo = matrix.to_scipy().tocoo()
    return in_order(coo.row, coo.col, coo.data)


def evaluation(kind: str, f: Callable, f_in_jax: Callable, x: Tensor) -> Entries:
    """The values, where each library has found its own pattern and colouring beforehand."""
    detect, transform = KINDS[kind]
    pattern = detect(f)(x)
    unchecked = transform(f, pattern, check=False)  # asdex does not check the pattern either.

    def enter(matrix_at):
        return Entry(lambda: matrix_at(x), entries_of)

    def with_asdex():
        import asdex

        coloring = getattr(asdex, f"{kind}_coloring")(f_in_jax, to_jax(x.flatten()))
        return jitted(
            getattr(asdex, f"{kind}_from_coloring")(f_in_jax, coloring),
            x.flatten(),
            answer=lambda matrix: in_order(*matrix.indices.T, matrix.data),
        )

    return {
        FUNCTX: lambda: enter(unchecked),
        "functx, `check=True`": lambda: enter(transform(f, pattern)),
        COMPILED: lambda: compiled(unchecked, enter),
        "asdex, jitted": with_asdex,
    }


def detection(kind: str, f: Callable, f_in_jax: Callable, x: Tensor) -> Entries:
    """The pattern and its colouring."""
    detect, transform = KINDS[kind]

    def ours():
        pattern = detect(f)(x)
        return pattern, pattern.num_colors

    def with_asdex():
        import asdex

        color, flat = getattr(asdex, f"{kind}_coloring"), to_jax(x.flatten())
        return Entry(
            lambda: color(f_in_jax, flat),
            lambda colored: in_order(colored.sparsity.rows, colored.sparsity.cols),
            compiles=True,  # Its colouring is Numba's.
        )

    return {
        FUNCTX: lambda: Entry(ours, lambda found: entries_of(transform(f, found[0])(x))[:2]),
        "asdex": with_asdex,
    }


@contest("Detection and colouring: Bratu residual on 100×100")
def detect_bratu() -> Entries:
    return detection("jacobian", bratu, bratu_in_jax, torch.rand(100, 100))


@contest("Detection and colouring: Hessian of chained Rosenbrock, 2,000 variables")
def detect_rosenbrock() -> Entries:
    return detection("hessian", rosenbrock, rosenbrock, torch.rand(2000))


@contest("Jacobian, pattern known: Bratu residual on 64×64")
def sparse_bratu_small() -> Entries:
    return evaluation("jacobian", bratu, bratu_in_jax, torch.rand(64, 64))


@contest("The same on 316×316")
def sparse_bratu_large() -> Entries:
    return evaluation("jacobian", bratu, bratu_in_jax, torch.rand(316, 316))


@contest("Hessian, pattern known: chained Rosenbrock, 2,000 variables")
def sparse_rosenbrock() -> Entries:
    return evaluation("hessian", rosenbrock, rosenbrock, torch.rand(2000))
