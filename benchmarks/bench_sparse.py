"""Sparse Jacobians and Hessians."""

import math

import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

from benchmarks import meshes
from benchmarks.harness import Work, case
from functx import hessian_sparsity, jacobian_sparsity, sparse_hessian, sparse_jacobian

DENSE, BY_HAND = "the dense matrix", "products coloured by hand"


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


def colored_by_hand(product, colors, pattern):
    """The side that knows a colouring: a product for each colour and a gather, unchecked."""
    seeds = F.one_hot(colors).movedim(-1, 0).float()
    rows, columns = (torch.tensor(index).long() for index in pattern.to_scipy().tocoo().coords)
    at = colors.flatten()[columns] * pattern.shape[0] + rows
    return lambda: vmap(product)(seeds).flatten()[at]


@case("Sparse Jacobian: Bratu residual on 64×64, pattern known, checked", target=100, against=DENSE)
def sparse_bratu(scale: int) -> Work:
    u = grid(64, scale)
    pattern = jacobian_sparsity(bratu)(u)
    jacobian = sparse_jacobian(bratu, pattern)
    baselines = {DENSE: entries_of(lambda: jacrev(bratu)(u), pattern)} if scale == 1 else {}
    colors = (torch.arange(len(u))[:, None] + 2 * torch.arange(len(u))) % 5
    baselines[BY_HAND] = colored_by_hand(lambda v: jvp(bratu, (u,), (v,))[1], colors, pattern)
    return Work(lambda: jacobian(u).values, baselines, note=f"{pattern.num_colors} colours")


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
    baselines = {DENSE: entries_of(lambda: hessian(rosenbrock)(x), pattern)} if scale == 1 else {}
    if known:
        colors, gradient = torch.arange(len(x)) % 3, grad(rosenbrock)
        baselines[BY_HAND] = colored_by_hand(lambda v: vjp(gradient, x)[1](v)[0], colors, pattern)
    return Work(lambda: sparse(x).values, baselines, note=f"{pattern.num_colors} colours")


@case(
    "Sparse Hessian: chained Rosenbrock of 2,000, pattern known, checked", target=20, against=DENSE
)
def sparse_rosenbrock(scale: int) -> Work:
    return rosenbrock_hessian(scale, known=True)


@case("The same, with the pattern detected on each call")
def sparse_rosenbrock_detected(scale: int) -> Work:
    return rosenbrock_hessian(scale, known=False)


def on_simplices(nodes: int, dims: int) -> Work:
    mesh, u = meshes.mesh(nodes, dims), torch.rand(nodes)
    residual = meshes.residual_on(mesh)
    pattern = jacobian_sparsity(residual)(u)
    jacobian, by_hand = sparse_jacobian(residual, pattern), meshes.assembly_on(mesh, pattern)
    return Work(
        lambda: jacobian(u).values,
        {"`vmap(jacrev(element))` and `index_add`": lambda: by_hand(u)},
        note=f"{pattern.num_colors} colours",
    )


@case("Sparse Jacobian: diffusion on 10,000 nodes of triangles, checked", target=1 / 2)
def sparse_triangles(scale: int) -> Work:
    return on_simplices(10_000 * scale, 2)


@case("The same on 3,000 nodes of tetrahedra", target=1 / 2)
def sparse_tetrahedra(scale: int) -> Work:
    return on_simplices(3_000 * scale, 3)


@case("Sparse Jacobian: bundle adjustment, 30 cameras and 1,000 points, checked", target=1 / 2)
def sparse_bundle_jacobian(scale: int) -> Work:
    scene = meshes.scene(30, 1_000 * scale)
    pattern = jacobian_sparsity(scene.residual)(scene.x)
    jacobian, by_hand = sparse_jacobian(scene.residual, pattern), meshes.jacobian_by_hand(scene)
    return Work(
        lambda: jacobian(scene.x).values,
        {"blocks per observation": lambda: by_hand(scene.x)},
        note=f"{pattern.num_colors} colours",
    )


@case("The Hessian of the same", target=1 / 2)
def sparse_bundle_hessian(scale: int) -> Work:
    scene = meshes.scene(30, 1_000 * scale)
    pattern = hessian_sparsity(scene.loss)(scene.x)
    sparse = sparse_hessian(scene.loss, pattern)
    forward, reverse = (meshes.hessian_by_hand(scene, pattern, outer) for outer in (jacfwd, jacrev))
    baselines = {
        "blocks by `jacfwd(grad)`, assembled": lambda: forward(scene.x),
        "blocks by `jacrev(grad)`, assembled": lambda: reverse(scene.x),
    }
    return Work(lambda: sparse(scene.x).values, baselines, note=f"{pattern.num_colors} colours")
