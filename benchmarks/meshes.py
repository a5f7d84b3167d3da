"""Problems that are sums over elements, each with the assembly that one would write by hand."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import grad, jacfwd, jacrev, vmap


class Mesh(NamedTuple):
    """Linear simplices on random points of the unit cube, with the hull as the boundary."""

    cells: Tensor  # [E, d + 1]
    gradients: Tensor  # [E, d + 1, d], of the basis functions
    volumes: Tensor  # [E]
    boundary: Tensor  # [n], boolean


def mesh(nodes: int, dims: int) -> Mesh:
    from scipy.spatial import Delaunay

    points = np.random.default_rng(0).random((nodes, dims))
    triangulation = Delaunay(points)
    corners = np.concatenate([np.ones((nodes, 1)), points], 1)[triangulation.simplices]
    gradients = np.linalg.inv(corners)[:, 1:].transpose(0, 2, 1)
    volumes = np.abs(np.linalg.det(corners)) / np.prod(range(1, dims + 1))
    boundary = np.isin(np.arange(nodes), triangulation.convex_hull)
    arrays = triangulation.simplices.astype("int64"), gradients.astype("f4"), volumes.astype("f4")
    return Mesh(*(torch.tensor(np.ascontiguousarray(x)) for x in (*arrays, boundary)))


def diffusion(u, gradients, volumes):
    """An element's share of `-div((1 + u²) grad u) = 1`, for any leading dims, in torch or JAX."""
    slope = (u[..., None] * gradients).sum(-2)
    flux = (volumes * (1 + u.mean(-1) ** 2))[..., None] * slope
    return (gradients * flux[..., None, :]).sum(-1) - volumes[..., None] / u.shape[-1]


def residual_on(mesh: Mesh) -> Callable[[Tensor], Tensor]:
    def residual(u):
        shares = diffusion(u[mesh.cells], mesh.gradients, mesh.volumes)
        inside = torch.zeros_like(u).index_add(0, mesh.cells.flatten(), shares.flatten())
        return torch.where(mesh.boundary, u, inside)

    return residual


def positions_in(pattern, rows: Tensor, columns: Tensor) -> Tensor:
    """Where each entry is among the pattern's, or `nnz` if it is not."""
    coo = pattern.to_scipy().tocoo()
    known = torch.tensor(coo.row.astype("int64") * pattern.shape[1] + coo.col)
    keys = (rows * pattern.shape[1] + columns).flatten()
    found = torch.searchsorted(known, keys).clamp(max=pattern.nnz - 1)
    return torch.where(known[found] == keys, found, pattern.nnz)


def assembly_on(mesh: Mesh, pattern) -> Callable[[Tensor], Tensor]:
    """The Jacobian's values by hand, with every index worked out beforehand."""
    rows, columns = mesh.cells[:, :, None], mesh.cells[:, None, :]
    targets = positions_in(pattern, torch.where(mesh.boundary[rows], -1, rows), columns)
    fixed = mesh.boundary.nonzero()[:, 0]
    start = torch.zeros(pattern.nnz + 1).index_fill(0, positions_in(pattern, fixed, fixed), 1)

    def assemble(u):
        blocks = vmap(jacrev(diffusion))(u[mesh.cells], mesh.gradients, mesh.volumes)
        return start.index_add(0, targets, blocks.flatten())[:-1]

    return assemble


class Scene(NamedTuple):
    """Bundle adjustment. The unknowns are 9 for each camera, then 3 for each point."""

    x: Tensor
    cameras: int
    camera_of: Tensor  # [observations]
    point_of: Tensor  # [observations]
    pixels: Tensor  # [observations, 2]

    def observed(self, x):
        """The camera `[observations, 9]` and the point `[observations, 3]` of each observation."""
        cameras, points = x[: 9 * self.cameras], x[9 * self.cameras :]
        return cameras.reshape(-1, 9)[self.camera_of], points.reshape(-1, 3)[self.point_of]

    def residual(self, x):
        return reprojection(*self.observed(x), self.pixels)

    def loss(self, x):
        return self.residual(x).square().sum()


def scene(cameras: int, points: int, views: int = 5) -> Scene:
    """Each point is seen by `views` random cameras."""
    camera_of = torch.rand(points, cameras).argsort(1)[:, :views].flatten()
    point_of = torch.arange(points).repeat_interleave(views)
    poses = 0.1 * torch.randn(cameras, 9) + torch.tensor([0.3, 0.3, 0.3, 0, 0, -8, 2, 0, 0])
    x = torch.cat([poses.flatten(), torch.randn(3 * points)])
    return Scene(x, cameras, camera_of, point_of, 0.3 * torch.randn(views * points, 2))


def reprojection(camera, point, pixel, xp=torch):
    """The error of a camera with Rodrigues' rotation and radial distortion. `xp` may be JAX."""
    rotation, shift = camera[..., :3], camera[..., 3:6]
    focus, k1, k2 = camera[..., 6:7], camera[..., 7:8], camera[..., 8:9]
    angle = xp.sqrt((rotation * rotation).sum(-1)[..., None])
    axis, cos = rotation / angle, xp.cos(angle)
    along = (axis * point).sum(-1)[..., None] * axis
    seen = cos * point + xp.sin(angle) * xp.linalg.cross(axis, point) + (1 - cos) * along + shift
    plane = -seen[..., :2] / seen[..., 2:]
    radius = (plane * plane).sum(-1)[..., None]
    return focus * (1 + radius * (k1 + k2 * radius)) * plane - pixel


def _unknowns(scene: Scene) -> Tensor:
    return torch.cat(scene.observed(torch.arange(len(scene.x))), 1)


def jacobian_by_hand(scene: Scene) -> Callable[[Tensor], Tensor]:
    """The blocks of the observations, side by side, are already in row-major order."""
    blocks = vmap(jacrev(reprojection, (0, 1)))
    return lambda x: torch.cat(blocks(*scene.observed(x), scene.pixels), -1).flatten()


def hessian_by_hand(scene: Scene, pattern, outer=jacfwd) -> Callable[[Tensor], Tensor]:
    """A 12×12 block for each observation, from `outer` of the gradient, and one `index_add`."""
    unknowns = _unknowns(scene)
    targets = positions_in(pattern, unknowns[:, :, None], unknowns[:, None, :])
    blocks = vmap(outer(grad(lambda z, pixel: reprojection(z[:9], z[9:], pixel).square().sum())))

    def assemble(x):
        values = blocks(x[unknowns], scene.pixels).flatten()
        return x.new_zeros(pattern.nnz + 1).index_add_(0, targets, values)[:-1]

    return assemble
