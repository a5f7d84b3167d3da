"""Which windows of its input `patchwise` runs a function on, and in which chunks.

Tile `i` of a dim is `[i * step, i * step + size)`. Its window has `halo` more on both sides. Unless
padding stands in for what lies outside, the tiles near an end share one window. With a size and
step of 8 and a halo of 2, a dim of 34 has:

    window    [0, 12)   [6, 18)   [14, 26)   [22, 34)
    tiles     [0, 8)    [8, 16)   [16, 24)   [24, 32) and [32, 34)
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from functx._core.memory import check_fits
from functx._patches.geometry import Axis
from functx._patches.kernels import extract, pad, widened
from functx._torch.questions import may_be_differentiated


class Run(NamedTuple):
    """`windows` windows of one `extent` along a dim, a step apart, each holding `tiles` tiles."""

    start: int  # of the first window, which is negative in the padding
    extent: int
    windows: int
    first: int  # the number of the first tile
    tiles: int = 1


# A run for each tiled dim. It stands for the grid of their windows, row by row.
Box: TypeAlias = Sequence[Run]


class Piece(NamedTuple):
    """A box that fits in a chunk, and the number of the larger box that it was cut from."""

    block: int
    box: Box


def padded_runs(axis: Axis) -> list[Run]:
    """Each tile is its own window, and the last may reach into the padding."""
    return [Run(0, axis.size, axis.patches, 0)]


def halo_runs(axis: Axis, halo: int, valid: bool, shortest: int) -> list[Run]:
    """The windows along one dim. The last stops at the end, which `valid` pads by `halo`.

    The last window is longer than the others if it would otherwise own under `shortest` elements.
    """
    step, window, tiles = axis.step, axis.size + 2 * halo, axis.patches
    if valid or halo == 0:
        last = tiles - 1
        if last > 0 and axis.extent - last * step < shortest:
            last -= 1
        runs = [Run(-halo, window, last, 0)]
    elif axis.extent <= window:
        return [Run(0, axis.extent, 1, 0, tiles)]
    else:
        head, last = halo // step + 1, (axis.extent - window + halo + step - 1) // step
        runs = [Run(0, window, 1, 0, head), Run(head * step - halo, window, last - head, head)]
    start, end = last * step - halo, axis.extent + (halo if valid else 0)
    runs.append(Run(start, end - start, 1, last, tiles - last))
    return [run for run in runs if run.windows > 0]


def windows_in(box: Box) -> int:
    return math.prod([run.windows for run in box])


def plan(
    runs: Sequence[Sequence[Run]], axes: Sequence[Axis], chunk_size: int | None
) -> tuple[list[Box], list[list[Piece]]]:
    """The blocks that `runs` span, and chunks of at most `chunk_size` windows of one shape."""
    alike = [
        [along] if along[0].extent == along[-1].extent else [along[:-1], along[-1:]]
        for along in runs
    ]
    blocks: list[Box] = []
    chunks: list[list[Piece]] = []
    for group in itertools.product(*alike):
        filled = 0
        for block in itertools.product(*group):
            for box in _split(block, axes, chunk_size):
                if filled == 0 or (chunk_size and filled + windows_in(box) > chunk_size):
                    chunks.append([])
                    filled = 0
                chunks[-1].append(Piece(len(blocks), box))
                filled += windows_in(box)
            blocks.append(block)
    if len(alike) < sum([len(groups) for groups in alike]):
        # The last window decides the extents of the result, so it runs early.
        chunks = [chunks[0], chunks[-1], *chunks[1:-1]]
    return blocks, chunks


def _split(block: Box, axes: Sequence[Axis], chunk_size: int | None) -> list[Box]:
    """Boxes of at most `chunk_size` windows, which list those of `block` in order."""
    if chunk_size is None:
        return [block]
    parts, room = [], chunk_size
    for run, axis in zip(block[::-1], axes[::-1], strict=True):
        start, extent, windows, first, tiles = run
        length = max(min(room, windows), 1)
        parts.append(
            [
                Run(start + at * axis.step, extent, min(length, windows - at), first + at, tiles)
                for at in range(0, windows, length)
            ]
        )
        room //= windows
    return list(itertools.product(*parts[::-1]))


class Windows:
    """The windows of `x`, chunk by chunk."""

    def __init__(
        self,
        x: Tensor,
        axes: Sequence[Axis],
        mode: str,
        blocks: Sequence[Box],
        chunks: Sequence[Sequence[Piece]],
    ) -> None:
        self.x, self.axes, self.mode = x, axes, mode
        self.precut: list[list[Tensor]] = []
        if may_be_differentiated(x):  # The backward pass of each slice would cost all of `x`.
            counts: list[list[int]] = [[] for _ in blocks]
            for chunk in chunks:
                for block, box in chunk:
                    counts[block].append(windows_in(box))
            wide = widened(x)
            for box, sizes in zip(blocks, counts, strict=True):
                windows = self._cut(wide, box).to(x.dtype).flatten(0, len(axes) - 1)
                self.precut.append(list(windows.split(sizes))[::-1])

    def read(self, chunk: Sequence[Piece]) -> Tensor:
        """`[windows, *window]`. It is a copy, since the caller's function may write to it."""
        parts = [
            self.precut[block].pop() if self.precut else self._cut(self.x, box)
            for block, box in chunk
        ]
        if len(parts) == 1:
            parts = [parts[0].clone(memory_format=torch.contiguous_format)]
        parts = [part.flatten(0, part.ndim - self.x.ndim - 1) for part in parts]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _cut(self, x: Tensor, box: Box) -> Tensor:
        """`[*grid, *window]`."""
        local, shape = [], list(x.shape)
        for axis, run in zip(self.axes, box, strict=True):
            length = (run.windows - 1) * axis.step + run.extent
            before, after = max(-run.start, 0), max(run.start + length - axis.extent, 0)
            inside = length - before - after
            local.append(Axis(axis.dim, inside, run.extent, axis.step, 1, before, after))
            shape[axis.dim] = run.windows * run.extent
        needed, fix = math.prod(shape) * x.element_size(), "use a larger step or smaller chunks"
        check_fits(needed, x.device, "the tiles that are held at once", fix, [x])
        patches = extract(self._padded_part(x, box, local), local)
        return patches.movedim(*layouts(local, patches.ndim))

    def _padded_part(self, x: Tensor, box: Box, local: Sequence[Axis]) -> Tensor:
        if self.mode == "constant" or all(axis.padded == axis.extent for axis in local):
            for axis, run in zip(local, box, strict=True):
                x = x.narrow(axis.dim, run.start + axis.before, axis.extent)
            return pad(x, local, "constant")
        # The padding may copy elements from outside the box.
        dims, front, index = [axis.dim for axis in local], list(range(len(local))), []
        for at, axis in enumerate(local):
            position = torch.arange(axis.padded, device=x.device) + box[at].start
            source = self.axes[at].source_of(position, self.mode)
            index.append(source.view(-1, *[1] * (len(local) - 1 - at)))
        return x.movedim(dims, front)[tuple(index)].movedim(front, dims)


def layouts(axes: Sequence[Axis], ndim: int) -> tuple[list[int], list[int]]:
    """Where positions and contents lie in the result of `unfold`, and in `[*grid, *window]`."""
    count, dims = len(axes), [axis.dim for axis in axes]
    return [*dims, *range(ndim - count, ndim)], [*range(count), *[count + d for d in dims]]
