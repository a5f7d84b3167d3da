"""Assembling a kernel from tiles, with the Jacobians of only two runs of samples in memory.

A *panel* is the Jacobian of some consecutive samples, and a tile is `panel.gram(other_panel)`.
"""

import math
from collections.abc import Callable

from torch import Tensor

from functx._per_sample.blocks import cat
from functx._per_sample.gram import mirrored
from functx._per_sample.inputs import Batch
from functx._per_sample.jacobian import SampleJacobian, bytes_of, concatenated
from functx._per_sample.job import Outputs
from functx._per_sample.routes import Call, Piece, order_of

# Each panel of rows differentiates the columns again, so small chunks are gathered up to this.
_PANEL_BYTES = 2**27


def kernel_in_panels(call: Call, rows: Batch, columns: list[Batch], trace: bool) -> Tensor:
    """The kernel of `rows` against the batches in `columns`, of which `rows` may be one."""
    width = sum([part.size for part in columns])
    columns = [part for part in columns if part.size] or columns[:1]
    call.held = max(rows.size, width, 1)
    strips: list[Tensor] = []  # each [B, O, B', O']
    shapes: list[tuple[int, ...]] = []  # of the outputs of the rows, then of the columns

    def check(outputs: Outputs) -> None:
        ours = math.prod(shapes[0]) if shapes else outputs.rows
        shape = [rows.size, width] if trace else [rows.size, ours, width, outputs.rows]
        fix = "pass trace=True, a mask, fewer samples in against, or a group to share the rows"
        call.check_fits(shape, outputs, rows, "the kernel", fix)

    def add_strip(panel: SampleJacobian, start: int) -> None:
        stop, tiles, offset = start + panel.shape[0], [], 0
        shapes[:1] = [tuple(panel.shape[1:-1])]

        def add_tile(other: SampleJacobian, _: int) -> None:
            shapes.append(tuple(other.shape[1:-1]))
            if shapes[-1] != shapes[1]:
                raise ValueError(
                    f"f has outputs of shape {shapes[1]} for some samples and {shapes[-1]} for "
                    "others; pad the samples, or pass a mask that selects equally many for each"
                )
            sizes = [1, 1] if trace else [math.prod(shape) for shape in shapes[:2]]
            tile = panel.gram(other, trace=trace)
            tiles.append(tile.reshape(panel.shape[0], sizes[0], other.shape[0], sizes[1]))

        for part in columns:
            if part is not rows:
                _for_each_panel(call, part, add_tile, check, progress=False)
            else:  # Left of the diagonal, the tiles mirror ones that are done.
                tiles += mirrored(strips, slice(offset + start, offset + stop))
                add_tile(panel, start)
                if stop < rows.size:
                    _for_each_panel(call, rows.part(slice(stop, None)), add_tile, check, False)
            offset += part.size
        strips.append(cat(tiles, 2))

    _for_each_panel(call, rows, add_strip, check, progress=True)
    shape = (rows.size, width) if trace else (rows.size, *shapes[0], width, *shapes[1])
    return cat(strips).reshape(shape)


def _for_each_panel(
    call: Call,
    batch: Batch,
    visit: Callable[[SampleJacobian, int], None],
    check: Callable[[Outputs], None],
    progress: bool,
) -> None:
    """Call `visit` with each panel of `batch`, and the position of its first sample."""
    waiting: list[Piece] = []
    start = stop = held = 0

    def gather(piece: Piece) -> None:
        nonlocal start, stop, held
        waiting.append(piece)
        stop, held = stop + piece.jacobian.shape[0], held + bytes_of(piece.jacobian)
        ends_a_chunk = call.chunk_size is not None and stop % call.chunk_size == 0
        if stop == batch.size or (ends_a_chunk and held >= _PANEL_BYTES):
            order = order_of([x.rows for x in waiting])
            panel = concatenated([x.jacobian for x in waiting], order)
            waiting.clear()
            visit(panel, start)
            start, held = stop, 0

    call.map(gather, batch, check, progress)
