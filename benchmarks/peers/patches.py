"""Patches against unfoldNd, forward and backward, and a tiled network against MONAI.

Each library works in its own layout: functx in `[B, C, *positions, *contents]`, and unfoldNd in
`[B, C * contents, positions]`.
"""

import torch
from torch import Tensor, nn

from benchmarks.bench_segments import with_gradient
from benchmarks.peers.contest import COMPILED, FUNCTX, Entries, Entry, compiled, contest
from functx import fold, patchwise, unfold


def as_columns(patches: Tensor) -> Tensor:
    """From functx's layout to unfoldNd's."""
    count = (patches.ndim - 2) // 2
    return patches.flatten(2, 1 + count).flatten(3).mT.flatten(1, 2).contiguous()


def unfolding(x: Tensor, size: int, step: int) -> Entries:
    def ours(x):
        return unfold(x, tuple(range(2, x.ndim)), size, step).contiguous()

    cotangent = torch.randn_like(ours(x))

    def enter(f):
        return Entry(with_gradient(f, x, cotangent), lambda out: (as_columns(out[0]), out[1]))

    def with_unfoldnd():
        from unfoldNd import unfoldNd

        columns = as_columns(cotangent)
        return Entry(with_gradient(lambda x: unfoldNd(x, size, stride=step), x, columns))

    return {
        FUNCTX: lambda: enter(ours),
        COMPILED: lambda: compiled(ours, enter),
        "unfoldNd": with_unfoldnd,
    }


def folding(shape: tuple[int, ...], size: int, step: int) -> Entries:
    dims, cotangent = tuple(range(2, len(shape))), torch.randn(shape)
    patches = torch.randn(unfold(cotangent, dims, size, step).shape)

    def ours(patches):
        return fold(patches, shape, dims, step)

    def enter(f):
        # The gradient is made contiguous, as unfoldNd's is, so that a view does not pass for it.
        side = with_gradient(f, patches, cotangent)
        return Entry(
            lambda: [x.contiguous() for x in side()], lambda out: (out[0], as_columns(out[1]))
        )

    def with_unfoldnd():
        from unfoldNd import foldNd

        columns = as_columns(patches)
        return Entry(
            with_gradient(lambda x: foldNd(x, shape[2:], size, stride=step), columns, cotangent)
        )

    return {
        FUNCTX: lambda: enter(ours),
        COMPILED: lambda: compiled(ours, enter),
        "unfoldNd": with_unfoldnd,
    }


@contest("`unfold`, made contiguous: 4×16×128×128, 5×5 at step 2")
def unfold_images() -> Entries:
    return unfolding(torch.randn(4, 16, 128, 128), 5, 2)


@contest("`unfold`, made contiguous: 2×4×40×40×40, 3×3×3")
def unfold_volumes() -> Entries:
    return unfolding(torch.randn(2, 4, 40, 40, 40), 3, 1)


@contest("`fold` of the same")
def fold_volumes() -> Entries:
    return folding((2, 4, 40, 40, 40), 3, 1)


class UNet(nn.Module):
    """One level down, so a stride of 2 and a reach of under 6."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.Conv3d(1, width, 3, padding=1), nn.ReLU())
        self.below = nn.Sequential(
            nn.MaxPool3d(2),
            nn.Conv3d(width, 2 * width, 3, padding=1),
            nn.ReLU(),
            nn.ConvTranspose3d(2 * width, width, 2, 2),
        )
        self.leave = nn.Conv3d(2 * width, 2, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        return self.leave(torch.cat([x, self.below(x)], 1))


def tiling(shape: tuple[int, ...], size: int = 32, halo: int = 6, batch: int = 4) -> Entries:
    """Windows of one extent and step. MONAI is exact with next to no weight on the halo."""
    network, volume = UNet().requires_grad_(False), torch.randn(1, 1, *shape)
    tiled = patchwise(network, (2, 3, 4), size, size, halo=halo, chunk_size=batch)
    extent = size + 2 * halo

    def with_monai():
        from monai.inferers import sliding_window_inference

        line = torch.full((extent,), 1e-7).index_fill(0, torch.arange(halo, halo + size), 1)
        weights = line[:, None, None] * line[:, None] * line
        overlap = 1 - (size + 0.5) / extent  # MONAI rounds its step down.
        options = {"overlap": overlap, "roi_weight_map": weights}
        return Entry(
            lambda: sliding_window_inference(volume, [extent] * 3, batch, network, **options)
        )

    return {FUNCTX: lambda: Entry(lambda: tiled(volume)), "MONAI": with_monai}


@contest("3-D U-Net on 96×96×64, in windows of 44 at step 32, 4 at a time", memory=True)
def tiled_unet() -> Entries:
    return tiling((96, 96, 64))


@contest("The same on 108×76×76, which MONAI's windows fit exactly", memory=True)
def tiled_unet_exact_fit() -> Entries:
    return tiling((108, 76, 76))
