"""Reading tiles from a tensor, and blending results into one, a box of tiles at a time."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functx._core.checks import TensorLike
from functx._patches.geometry import Axis
from functx._patches.kernels import extract, pad, widened
from functx._patches.windows import Blend
from functx._torch.questions import may_be_differentiated


class Box(NamedTuple):
    """A block of the grid of tiles: the number of its first tile, and its count, on each axis."""

    firsts: list[int]
    counts: list[int]

    def within(self, axes: Sequence[Axis]) -> list[Axis]:
        """`axes`, which are padded only at the end, cut down to what this box covers."""
        local = []
        for axis, first, count in zip(axes, self.firsts, self.counts, strict=True):
            padded = (count - 1) * axis.step + axis.size
            extent = min(padded, axis.extent - first * axis.step)
            local.append(Axis(axis.dim, extent, axis.size, axis.step, 1, 0, padded - extent))
        return local

    def part_of(self, x: Tensor, local: Sequence[Axis]) -> Tensor:
        """The view of `x` that this box covers."""
        for axis, first in zip(local, self.firsts, strict=True):
            x = x.narrow(axis.dim, first * axis.step, axis.extent)
        return x


def boxes_of(axes: Sequence[Axis], chunk_size: int | None) -> list[Box]:
    """Boxes of at most `chunk_size` tiles. One after another, they list the tiles row by row."""
    if chunk_size is None:
        return [Box([0] * len(axes), [axis.patches for axis in axes])]
    runs, room = [], chunk_size
    for axis in axes[::-1]:
        length = max(min(room, axis.patches), 1)
        runs.append([(at, min(length, axis.patches - at)) for at in range(0, axis.patches, length)])
        room //= axis.patches
    return [
        Box([first for first, _ in block], [count for _, count in block])
        for block in itertools.product(*runs[::-1])
    ]


class Tiles:
    """The tiles of `x`, box by box."""

    def __init__(self, x: Tensor, axes: Sequence[Axis], mode: str, boxes: list[Box]) -> None:
        self.x, self.axes, self.mode, self.boxes = x, axes, mode, boxes
        self.precut: Sequence[Tensor] = ()
        if may_be_differentiated(x):
            # The backward pass of each separate slice of `x` would cost all of `x`.
            tiles = _as_tiles(extract(pad(widened(x), axes, mode), axes), axes).to(x.dtype)
            self.precut = tiles.flatten(0, len(axes) - 1).split(
                [math.prod(b.counts) for b in boxes]
            )

    def chunk(self, number: int) -> Tensor:
        """`[tiles, *tile]`. It is a copy, since the caller's function may write to it."""
        if self.precut:
            return self.precut[number].clone(memory_format=torch.contiguous_format)
        local = self.boxes[number].within(self.axes)
        tiles = _as_tiles(extract(self._padded_part(self.boxes[number], local), local), local)
        return tiles.clone(memory_format=torch.contiguous_format).flatten(0, len(local) - 1)

    def _padded_part(self, box: Box, local: Sequence[Axis]) -> Tensor:
        if self.mode == "constant" or all(axis.after == 0 for axis in local):
            return pad(box.part_of(self.x, local), local, "constant")
        # The padding may copy elements from outside the box.
        dims, front, index = [axis.dim for axis in local], list(range(len(local))), []
        for at, axis in enumerate(local):
            position = torch.arange(axis.padded, device=self.x.device) + box.firsts[at] * axis.step
            source = self.axes[at].source_of(position, self.mode)
            index.append(source.view(-1, *[1] * (len(local) - 1 - at)))
        return self.x.movedim(dims, front)[tuple(index)].movedim(front, dims)


class Canvas:
    """One blended output, whose tiled dims are `dims`. `first` holds its first results."""

    def __init__(
        self,
        first: Tensor,
        axes: Sequence[Axis],
        dims: Sequence[int],
        window: TensorLike | str | None,
        whole: bool,
    ) -> None:
        self.axes = [Axis(dim, *axis[1:]) for dim, axis in zip(dims, axes, strict=True)]
        self.blend, self.dtype = Blend(window, self.axes, first), first.dtype
        # The backward pass of each write in place would cost the whole canvas.
        self.at_once = whole or may_be_differentiated(first)
        self.pending: list[Tensor] = []
        self.total: Tensor | None = None

    def add(self, results: Tensor, box: Box) -> None:
        """Take in the `[tiles, *result]` of one box."""
        if self.at_once:
            self.pending.append(results)
            return
        share = self._share(results, box)
        if self.total is None:
            shape = list(share.shape)
            for axis in self.axes:
                shape[axis.dim] = axis.extent
            self.total = share.new_zeros(shape)
        box.part_of(self.total, box.within(self.axes)).add_(share)

    def finish(self) -> Tensor:
        total = self.total
        if total is None:
            results = torch.cat(self.pending) if len(self.pending) > 1 else self.pending[0]
            total = self._share(results, boxes_of(self.axes, None)[0])
        return total.to(self.dtype).contiguous()

    def _share(self, results: Tensor, box: Box) -> Tensor:
        grid = results.unflatten(0, box.counts)
        in_patches, in_tiles = _layouts(self.axes, grid.ndim)
        return self.blend.share(
            grid.movedim(in_tiles, in_patches), box.within(self.axes), box.firsts
        )


def _as_tiles(patches: Tensor, axes: Sequence[Axis]) -> Tensor:
    return patches.movedim(*_layouts(axes, patches.ndim))


def _layouts(axes: Sequence[Axis], ndim: int) -> tuple[list[int], list[int]]:
    """Where positions and contents lie in the result of `unfold`, and in `[*grid, *tile]`."""
    count, dims = len(axes), [axis.dim for axis in axes]
    return [*dims, *range(ndim - count, ndim)], [*range(count), *[count + d for d in dims]]
