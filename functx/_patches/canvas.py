"""Blending what a function returns for each window into one result."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from functx._core.checks import TensorLike
from functx._patches.geometry import Axis
from functx._patches.padding import crop, pad
from functx._patches.resolution import Resolution
from functx._patches.tiling import Box, Run, layouts
from functx._patches.windows import Blend
from functx._torch.questions import may_be_differentiated

_SLAB = 2**16  # the total weights that are held at a time


class Canvas:
    """One output, whose tiled dims are `dims`. `first` holds its first results.

    Attributes:
        axes: The tiles, at the resolution of the output.
        extents: Those of the result. Unless tiles are padded, the last window decides each.
        pending: The results that have yet to be blended, by block and chunk.
    """

    def __init__(
        self,
        first: Tensor,
        axes: Sequence[Axis],
        dims: Sequence[int],
        along: Sequence[Resolution],
        window: TensorLike | str | None,
        padded: bool,
        chunks: int,
    ) -> None:
        self.along, self.chunks, self.dtype, self.padded = along, chunks, first.dtype, padded
        self.axes = [
            Axis(dim, r.of(axis.padded), r.of(axis.size), r.of(axis.step), 1, 0, 0)
            for dim, axis, r in zip(dims, axes, along, strict=True)
        ]
        self.extents = [
            r.of(axis.extent) if padded else -1 for axis, r in zip(axes, along, strict=True)
        ]
        self.blend = Blend(window, self.axes, first)
        # The backward pass of each write in place would cost the whole canvas.
        factors = [first] if self.blend.weights is None else [first, self.blend.weights]
        self.at_once = chunks == 1 or any(may_be_differentiated(x) for x in factors)
        self.pending: dict[int, dict[int, tuple[Tensor, Box]]] = {}
        self.sums: Tensor | None = None

    def add(self, results: Tensor, box: Box, block: int, chunk: int) -> None:
        """Take in the `[windows, *result]` of one chunk."""
        self._note_extents(results, box)
        self.pending.setdefault(block, {})[chunk] = results, box
        if self.at_once or any(extent < 0 for extent in self.extents):
            return
        for held in self.pending.values():
            for part in held.values():
                sums, margins = self._summed(*part)
                if self.sums is None:
                    self.sums = pad(sums, margins, "constant")
                else:
                    crop(self.sums, margins).add_(sums)
        self.pending = {}

    def finish(self, blocks: Sequence[Box]) -> Tensor:
        """The weighted mean of all that was added."""
        if self.sums is not None:
            slabs = min(self.chunks, math.prod(self.extents) // _SLAB + 1)
            self.blend.divide_in_place(self.sums, slabs)
            return self.sums.to(self.dtype).contiguous()
        for block, held in self.pending.items():
            parts = [held[chunk][0] for chunk in range(len(held))]
            results = torch.cat(parts) if len(parts) > 1 else parts[0]
            sums = pad(*self._summed(results, blocks[block]), "constant")
            self.sums = sums if self.sums is None else self.sums + sums
        assert self.sums is not None
        return self.blend.mean(self.sums).to(self.dtype).contiguous()

    def _note_extents(self, results: Tensor, box: Box) -> None:
        for at, (axis, run) in enumerate(zip(self.axes, box, strict=True)):
            if not self.padded and run.first + run.windows * run.tiles == axis.patches:
                last = self._origin(at, run) + (run.windows - 1) * axis.step
                extent = last + results.shape[1 + axis.dim]
                if self.extents[at] >= 0 and self.extents[at] != extent:
                    raise ValueError(
                        f"the last tiles along dim {axis.dim} must give results of one extent, but "
                        f"f ends them at {self.extents[at]} and at {extent}"
                    )
                self.extents[at] = extent

    def _origin(self, at: int, run: Run) -> int:
        """Where the result of the first window of `run` starts."""
        return self.along[at].of(run.start + self.along[at].dropped)

    def _summed(self, results: Tensor, box: Box) -> tuple[Tensor, list[Axis]]:
        """The weighted sum of the `results` of `box`, and its margins in the whole."""
        local, margins = [], []
        for at, (axis, run) in enumerate(zip(self.axes, box, strict=True)):
            start = run.first * axis.step
            halo = start - self._origin(at, run)
            size = (run.tiles - 1) * axis.step + axis.size
            size = min(size, results.shape[1 + axis.dim] - halo)
            results = results.narrow(1 + axis.dim, halo, size)
            length = (run.windows - 1) * axis.step + size
            inside = min(length, self.extents[at] - start)
            local.append(Axis(axis.dim, inside, size, axis.step, 1, 0, length - inside))
            after = self.extents[at] - start - inside
            margins.append(Axis(axis.dim, inside, 1, 1, 1, start, after))
        grid = torch.unflatten(results, 0, [run.windows for run in box])
        in_patches, in_windows = layouts(local, grid.ndim)
        patches = grid.movedim(in_windows, in_patches)
        return self.blend.summed(patches, local, [run.tiles for run in box]), margins
