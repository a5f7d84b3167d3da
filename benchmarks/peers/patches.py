"""Patches, forward and backward, against unfoldNd.

Each library works in its own layout: functx in `[B, C, *positions, *contents]`, and unfoldNd in
`[B, C * contents, positions]`.
"""

import torch
from torch import Tensor

from benchmarks.bench_segments import with_gradient
from benchmarks.peers.contest import COMPILED, FUNCTX, Entries, Entry, compiled, contest
from functx import fold, unfold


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
