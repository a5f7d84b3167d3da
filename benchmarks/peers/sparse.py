"""Sparse Jacobians and Hessians, against asdex."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks import meshes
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


def on_simplices(nodes: int, dims: int) -> Entries:
    mesh = meshes.mesh(nodes, dims)

    def residual_in_jax(u):
        import jax.numpy as jnp

        cells, gradients, volumes, boundary = (x.numpy() for x in mesh)
        shares = meshes.diffusion(u[cells], jnp.asarray(gradients), jnp.asarray(volumes))
        return jnp.where(boundary, u, jnp.zeros_like(u).at[cells].add(shares))

    return evaluation("jacobian", meshes.residual_on(mesh), residual_in_jax, torch.rand(nodes))


@contest("Jacobian, pattern known: diffusion on 10,000 nodes of triangles")
def sparse_triangles() -> Entries:
    return on_simplices(10_000, 2)


@contest("The same on 3,000 nodes of tetrahedra")
def sparse_tetrahedra() -> Entries:
    return on_simplices(3_000, 3)


def errors_in_jax(scene: meshes.Scene) -> Callable:
    arrays = meshes.Scene(*(x.numpy() if isinstance(x, Tensor) else x for x in scene))

    def errors(x):
        import jax.numpy as jnp

        return meshes.reprojection(*arrays.observed(x), arrays.pixels, jnp).ravel()

    return errors


@contest("Jacobian, pattern known: bundle adjustment, 30 cameras and 1,000 points")
def sparse_bundle_jacobian() -> Entries:
    scene = meshes.scene(30, 1_000)
    return evaluation("jacobian", scene.residual, errors_in_jax(scene), scene.x)


@contest("The Hessian of the same")
def sparse_bundle_hessian() -> Entries:
    scene = meshes.scene(30, 1_000)
    errors = errors_in_jax(scene)
    return evaluation("hessian", scene.loss, lambda x: (errors(x) ** 2).sum(), scene.x)
