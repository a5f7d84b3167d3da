"""A colouring, worked out into what evaluation needs: what to seed, and where each entry lands."""

import torch
from torch import Tensor

# Seeds are kept if they hold at most this many numbers per entry, and so no more than the indices.
_SEEDS_PER_ENTRY = 4


class Plan:
    """How to get every entry of a pattern from one product per colour.

    A *line* is what is seeded: a column for the kind "columns", otherwise a row. The product of a
    colour is the sum of its lines, and an entry's *place* is its position along its line.

    Attributes:
        kind: "rows", "columns", or "star" for rows that also use symmetry.
        colors: `[lines]`, the colour of each line.
        count: The number of products. An empty pattern takes one too, so that it can be checked.
        width: The length of a line.
        lines: `[nnz]`, each entry's line.
        places: `[nnz]`, each entry's place.
        slots: `[nnz]`, where each entry is found in the flattened `[count, width]` products.
        starts: For each colour, and one more, how many entries have a lower colour.
        probe: `[lines]`, unequal weights for checking.
        seeds: `[count + 1, lines]`, each colour's seed and then the probe, or None if too large.
    """

    def __init__(
        self, shape: tuple[int, int], rows: Tensor, columns: Tensor, kind: str, colors: Tensor
    ) -> None:
        self.kind, self.colors = kind, colors
        self.count = int(colors.max()) + 1 if len(colors) else 1
        self.width = shape[0] if kind == "columns" else shape[1]
        self.lines, self.places = (columns, rows) if kind == "columns" else (rows, columns)
        self.slots = colors[self.lines] * self.width + self.places
        if kind == "star":
            _, slot, sharers = self.slots.unique(return_inverse=True, return_counts=True)
            mirrored = colors[self.places] * self.width + self.lines
            self.slots = torch.where(sharers[slot] == 1, self.slots, mirrored)
        sizes = self.entry_colors().bincount(minlength=self.count)
        self.starts: list[int] = [0, *sizes.cumsum(0).tolist()]
        self.probe = uneven(len(colors), colors.device)
        self.seeds = None
        if self.count * len(colors) <= _SEEDS_PER_ENTRY * len(rows):
            self.seeds = self.build_seeds(slice(0, self.count + 1), colors.device)

    def build_seeds(self, piece: slice, device: torch.device) -> Tensor:
        """These rows of `seeds`, in float32."""
        wanted = torch.arange(piece.start, min(piece.stop, self.count), device=device)
        seeds = (self.colors.to(device) == wanted[:, None]).float()
        return torch.cat([seeds, self.probe.to(device)[None]]) if piece.stop > self.count else seeds

    def entry_colors(self) -> Tensor:
        """`[nnz]`, the colour of the product from which each entry is read."""
        return self.slots // max(self.width, 1)


def uneven(size: int, device: torch.device) -> Tensor:
    """Scattered float32 weights between 1 and 2 in size, of both signs.

    They are hashed, not drawn: `vmap` forbids drawing, and the user's generator must not advance.
    """
    state = torch.arange(1, size + 1, device=device)
    for _ in range(3):
        state = (state ^ (state >> 13)) * 1_597_334_677 % 2**31
    centred = state.float() / 2**30 - 1
    return torch.where(centred < 0, centred - 1, centred + 1)
