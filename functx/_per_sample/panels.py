"""Assembling a kernel from tiles, with the Jacobians of only two runs of samples in memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from functx._core.chunking import chunked, chunks
from functx._core.modes import full_precision
from functx._core.pytree import Flat
from functx._per_sample.blocks import Block, cat, form, stacked, tensors_of
from functx._per_sample.contraction import inner_products, mirrored
from functx._per_sample.inputs import Batch, check_fits
from functx._per_sample.job import Job, Outputs, widest
from functx._per_sample.passes import Passes
from functx._per_sample.squares import with_cancellation_marked

# Each panel of rows differentiates the columns again, so small chunks are gathered up to this.
_PANEL_BYTES = 2**27


class Panel(NamedTuple):
    """The Jacobians of consecutive samples."""

    blocks: list[Block]
    outputs: Outputs
    start: int
    stop: int


class Assembly:
    """The kernel of `rows` against the batches in `columns`, of which `rows` may be one."""

    def __init__(self, job: Job, params: Flat, rows: Batch, columns: list[Batch], trace: bool):
        self.job, self.params, self.rows, self.trace = job, params, rows, trace
        self.columns = [part for part in columns if part.size] or columns[:1]
        self.width = sum([part.size for part in columns])
        self.device = params.leaves[0].device
        self.outputs: list[Outputs] = []  # of the rows, then of the columns

    def run(self, progress: bool) -> Tensor:
        strips: list[Tensor] = []
        with chunked(self.rows.size, self.job.chunk_size, progress, self.job.name) as pieces:
            for panel in self._panels(self.rows, pieces):
                strips.append(self._strip(panel, strips))
                del panel
        result = cat(strips, 0)
        if self.trace:
            return result.reshape(self.rows.size, self.width)
        left, right = (outputs.shapes[0] for outputs in self.outputs)
        return result.reshape(self.rows.size, *left, self.width, *right)

    def _strip(self, panel: Panel, above: list[Tensor]) -> Tensor:
        """The rows of `panel`, given all the rows before them."""
        tiles, offset = [], 0
        for part in self.columns:
            pieces = chunks(part.size, self.job.chunk_size)
            if part is self.rows:  # Left of the diagonal, the tiles mirror ones that are done.
                place = slice(offset + panel.start, offset + panel.stop)
                tiles += mirrored(above, place)
                tiles.append(self._tile(panel, panel))
                pieces = [piece for piece in pieces if piece.stop > panel.stop]
            for other in self._panels(part, pieces):
                tiles.append(self._tile(panel, other))
                del other
            offset += part.size
        return cat(tiles, 2)

    def _tile(self, a: Panel, b: Panel) -> Tensor:
        if len(self.outputs) == 1:
            self.outputs.append(b.outputs)
        wanted, got = self.outputs[0 if self.trace else 1].shapes[0], b.outputs.shapes[0]
        if got != wanted:
            raise ValueError(
                f"f has outputs of shape {wanted} for some samples and {got} for others; "
                "pad the samples, or pass a mask that selects equally many entries for each"
            )
        dtype = torch.promote_types(*[x.outputs.dtype(self.params.leaves) for x in (a, b)])
        with full_precision(self.device):
            result = inner_products(a.blocks, b.blocks, self.trace, widest(self.params.leaves))
        if result is None:
            shape = [n for x in (a, b) for n in (x.stop - x.start, self._rows_of(x.outputs))]
            return torch.zeros(shape, dtype=dtype, device=self.device)
        return result.to(dtype)

    def _rows_of(self, outputs: Outputs) -> int:
        return 1 if self.trace else outputs.rows

    def _panels(self, batch: Batch, pieces: Iterable[slice]) -> Iterator[Panel]:
        waiting: list[Panel] = []
        held, passes = 0, Passes(self.job, self.params, batch, self._admit)
        for piece in pieces:
            blocks, outputs, _ = passes(piece)
            with full_precision(self.device):
                blocks = with_cancellation_marked(blocks)
            if waiting and [form(b) for b in blocks] != [form(b) for b in waiting[0].blocks]:
                held = 0
                yield _joined(waiting)
            waiting.append(Panel(blocks, outputs, piece.start, piece.stop))
            held += sum([x.numel() * x.element_size() for x in tensors_of(blocks)])
            del blocks
            if held >= _PANEL_BYTES or piece.stop == batch.size:
                held = 0
                yield _joined(waiting)

    def _admit(self, outputs: Outputs) -> None:
        if not self.outputs:
            self.outputs.append(outputs)
        shape = [self.rows.size, self._rows_of(self.outputs[0]), self.width, self._rows_of(outputs)]
        check_fits(
            shape,
            outputs.dtype(self.params.leaves),
            [*self.params.leaves, *self.rows.leaves],
            "the kernel",
            "pass trace=True, a mask, fewer samples in against, or a group to share the rows",
        )


def _joined(waiting: list[Panel]) -> Panel:
    """The panels as one. They are taken out of `waiting`, and freed as they are copied."""
    panels = [waiting.pop(0) for _ in range(len(waiting))]
    if len(panels) == 1:
        return panels[0]
    sizes = [panel.stop - panel.start for panel in panels]
    count = len(panels[0].blocks)
    blocks = [stacked([panel.blocks.pop(0) for panel in panels], sizes) for _ in range(count)]
    return Panel(blocks, panels[0].outputs, panels[0].start, panels[-1].stop)
