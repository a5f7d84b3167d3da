"""Which windows of its input `patchwise` runs a function on, and in which chunks.

Tile `i` of a dim is `[i * step, i * step + size)`. Its window has `halo` more on both sides, as far
as there is an input. The tiles near an end share one window. With a size and step of 8 and a halo
of 2, a dim of 35 has:

    window    [0, 10)   [6, 18)   [14, 26)   [22, 35)
    tiles     [0, 8)    [8, 16)   [16, 24)   [24, 32) and [32, 35)
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from functx._core.memory import check_fits
from functx._patches.geometry import Axis
from functx._patches.kernels import extract
from functx._patches.padding import pad, widened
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


def runs_along(axis: Axis, halo: int, valid: bool, slack: int) -> list[Run]:
    """The windows along one dim. The last stops at the end, which `valid` pads by `halo`.

    A remainder of at most `slack` elements gets no window of its own, which would be mostly halo.
    """
    step, window, tiles = axis.step, axis.size + 2 * halo, axis.patches
    head = 0 if valid or halo == 0 else halo // step + 1  # the tiles whose window starts at 0
    last = max((axis.extent - axis.size - slack + step - 1) // step, 0)
    if last < head:
        return [Run(0, axis.extent, 1, 0, tiles)]
    runs = [Run(0, (head - 1) * step + axis.size + halo, 1, 0, head)] if head else []
    start, end = last * step - halo, axis.extent + (halo if valid else 0)
    if end - start == window and last == tiles - 1:
        return [*runs, Run(head * step - halo, window, tiles - head, head)]
    if last > head:
        runs.append(Run(head * step - halo, window, last - head, head))
    return [*runs, Run(start, end - start, 1, last, tiles - last)]


def windows_in(box: Box) -> int:
    return math.prod([run.windows for run in box])


def chunks_of(block: Box, axes: Sequence[Axis], chunk_size: int | None, usual: int) -> list[Box]:
    """Boxes that list the windows of `block` in order.

    Each holds at most `chunk_size` windows, and fewer if they have over the `usual` elements.
    """
    if chunk_size is None:
        return [block]
    room = chunk_size * usual // max(math.prod([run.extent for run in block]), usual)
    parts = []
    for (start, extent, windows, first, tiles), axis in zip(block[::-1], axes[::-1], strict=True):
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
    """The windows of `x`, for `blocks` of like windows that are each divided into `chunks`."""

    def __init__(
        self, x: Tensor, axes: Sequence[Axis], mode: str, blocks: list[Box], chunks: list[list[Box]]
    ) -> None:
        self.x, self.axes, self.mode, self.chunks = x, axes, mode, chunks
        self.precut: list[Sequence[Tensor]] = []
        at_once = may_be_differentiated(x)  # The backward pass of each slice would cost all of `x`.
        held = [_elements(x, axes, box) for box in (blocks if at_once else [c[0] for c in chunks])]
        needed = (sum(held) if at_once else max(held)) * x.element_size()
        fix = "use a larger step" + ("" if at_once else " or smaller chunks")
        check_fits(needed, x.device, "the tiles that are held at once", fix, [x])
        if at_once:
            wide = widened(x)
            for block, boxes in zip(blocks, chunks, strict=True):
                windows = _cut(wide, axes, mode, block).to(x.dtype).flatten(0, len(axes) - 1)
                self.precut.append(windows.split([windows_in(box) for box in boxes]))

    def read(self, block: int, chunk: int) -> Tensor:
        """`[windows, *window]`. It is a copy, since the caller's function may write to it."""
        if self.precut:
            return self.precut[block][chunk].clone(memory_format=torch.contiguous_format)
        grid = _cut(self.x, self.axes, self.mode, self.chunks[block][chunk])
        return grid.clone(memory_format=torch.contiguous_format).flatten(0, len(self.axes) - 1)


def _elements(x: Tensor, axes: Sequence[Axis], box: Box) -> int:
    shape = list(x.shape)
    for axis, run in zip(axes, box, strict=True):
        shape[axis.dim] = run.windows * run.extent
    return math.prod(shape)


def _cut(x: Tensor, axes: Sequence[Axis], mode: str, box: Box) -> Tensor:
    """`[*grid, *window]`."""
    local = []
    for axis, run in zip(axes, box, strict=True):
        length = (run.windows - 1) * axis.step + run.extent
        before, after = max(-run.start, 0), max(run.start + length - axis.extent, 0)
        inside = length - before - after
        local.append(Axis(axis.dim, inside, run.extent, axis.step, 1, before, after))
    if mode == "constant" or all(axis.padded == axis.extent for axis in local):
        for axis, run in zip(local, box, strict=True):
            x = x.narrow(axis.dim, run.start + axis.before, axis.extent)
        x = pad(x, local, "constant")
    else:  # The padding may copy elements from outside the box.
        dims, front, index = [axis.dim for axis in local], list(range(len(local))), []
        for at, axis in enumerate(local):
            position = torch.arange(axis.padded, device=x.device) + box[at].start
            index.append(axes[at].source_of(position, mode).view(-1, *[1] * (len(local) - 1 - at)))
        x = x.movedim(dims, front)[tuple(index)].movedim(front, dims)
    return extract(x, local).movedim(*layouts(local, x.ndim + len(local)))


def layouts(axes: Sequence[Axis], ndim: int) -> tuple[list[int], list[int]]:
    """Where positions and contents lie in the result of `unfold`, and in `[*grid, *window]`."""
    count, dims = len(axes), [axis.dim for axis in axes]
    return [*dims, *range(ndim - count, ndim)], [*range(count), *[count + d for d in dims]]
