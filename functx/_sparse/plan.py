"""A colouring, worked out into what evaluation needs: what to seed, and where each entry lands."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from functx._sparse.indices import Indices

# Seeds are kept if they hold at most this many numbers per entry, and so no more than the indices.
_SEEDS_PER_ENTRY = 4

_TENSORS = ("colors", "rows", "columns", "slots", "probe", "weights", "_seeds")
_BY_ID: "WeakValueDictionary[int, Plan]" = WeakValueDictionary()


class Plan:
    """How to get every entry of a pattern from one product per colour.

    The product of a colour is the sum of its rows. For the kind "columns", the matrix that is meant
    here is the transpose.

    Attributes:
        kind: "rows", "columns", or "star" for rows that also use symmetry.
        colors: `[height]`, the colour of each row.
        count: The number of products. An empty pattern takes one too, so that it can be checked.
        width: The length of a row.
        rows: `[nnz]`, each entry's row index.
        columns: `[nnz]`, each entry's column index.
        slots: `[nnz]`, where each entry is found in the flattened `[count, width]` products.
        probe: `[height]`, unequal weights for checking.
        weights: `[width]`, more of them, for the kind "columns".
        memory: What assembly by elements has learnt of the functions that had this pattern.
        handle: Stands for this plan in a compiled graph, through which only tensors pass.
    """

    def __init__(
        self, shape: tuple[int, int], rows: Tensor, columns: Tensor, kind: str, colors: Tensor
    ) -> None:
        self.kind, self.colors = kind, colors
        self.count = int(colors.max()) + 1 if len(colors) else 1
        self.width = shape[0] if kind == "columns" else shape[1]
        self.rows, self.columns = (columns, rows) if kind == "columns" else (rows, columns)
        self.slots = colors[self.rows] * self.width + self.columns
        if kind == "star":
            _, slot, sharers = self.slots.unique(return_inverse=True, return_counts=True)
            mirrored = colors[self.columns] * self.width + self.rows
            self.slots = torch.where(sharers[slot] == 1, self.slots, mirrored)
        sizes = self.entry_colors().bincount(minlength=self.count)
        self._starts: list[int] = [0, *sizes.cumsum(0).tolist()]  # of each colour's entries
        self.probe = uneven(len(colors), colors.device)
        self.weights = uneven(self.width if kind == "columns" else 0, colors.device)
        self.memory: dict[Any, Any] = {}
        self.handle = torch.tensor(id(self), device="cpu")
        _BY_ID[id(self)] = self
        self._seeds = colors.new_zeros(0)
        if self.count * len(colors) <= _SEEDS_PER_ENTRY * len(rows):
            self._seeds = self.seeds(slice(0, self.count + 1), torch.float32)
        self._tensors = Indices(*[getattr(self, name) for name in _TENSORS])

    @staticmethod
    def with_handle(handle: Tensor) -> "Plan":
        """The plan that has this handle."""
        return _BY_ID[int(handle)]

    def on(self, device: torch.device) -> "Plan":
        """What the products need of this plan, on `device`, to which it is sent once."""
        if device.type == "cpu":
            return self
        moved = Plan.__new__(Plan)
        moved.kind, moved.count, moved.width = self.kind, self.count, self.width
        moved._starts = self._starts
        for name, x in zip(_TENSORS, self._tensors.on(device), strict=True):
            setattr(moved, name, x)
        return moved

    def seeds(self, chunk: slice, dtype: torch.dtype) -> Tensor:
        """These rows of `[count + 1, height]`: the seed of each colour, and then the probe."""
        if self._seeds.numel():  # A copy, since a backward pass may write into its cotangent.
            return self._seeds[chunk].to(dtype, copy=True)
        wanted = torch.arange(chunk.start, min(chunk.stop, self.count), device=self.colors.device)
        seeds = (self.colors == wanted[:, None]).to(dtype)
        return torch.cat([seeds, self.probe.to(dtype)[None]]) if chunk.stop > self.count else seeds

    def entries_in(self, chunk: slice) -> slice:
        """Where the entries that a chunk of colours gives are, among all sorted by colour."""
        return slice(self._starts[chunk.start], self._starts[min(chunk.stop, self.count)])

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """Each entry's row and column index in the matrix itself, whatever the kind."""
        return (self.columns, self.rows) if self.kind == "columns" else (self.rows, self.columns)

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
