"""A colouring, worked out into what evaluation needs: what to seed, and where each entry lands."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from functx._sparse.elements.kept import Layouts
from functx._sparse.fingerprint import Fingerprint

# Seeds are kept if they hold at most this many numbers per entry, and so no more than the indices.
_SEEDS_PER_ENTRY = 4


@dataclass(eq=False)
class Plan:
    """How to get every entry of a pattern from one product per colour.

    The product of a colour is the sum of its rows. For the kind "columns", the matrix that is meant
    here is the transpose.
    """

    kind: str  # "rows", "columns", or "star" for rows that also use symmetry
    count: int  # of products. An empty pattern takes one too, so that it can be checked.
    width: int  # of a row
    colors: Tensor  # [height], of each row
    rows: Tensor  # [nnz], each entry's row index
    columns: Tensor  # [nnz], each entry's column index
    slots: Tensor  # [nnz], where each entry is found in the flattened [count, width] products
    starts: list[int]  # [count + 1], where each colour's entries start once `slots` are sorted
    probe: Tensor  # [height], unequal weights for checking
    weights: Tensor  # [width], more of them, for the kind "columns"
    layouts: Layouts  # for assembly by elements
    all_seeds: Tensor | None = None
    probe_at_slots: Tensor | None = None  # [count, width], the weight of the row that fills each
    audited: list[Fingerprint] = field(default_factory=list)  # the runs that it was last right for
    # The families whose last run took elements that left nothing to audit.
    unwatched: set[Hashable] = field(default_factory=set)
    asymmetric: set[Hashable] = field(default_factory=set)  # the families that "star" does not fit
    rounds_badly: bool = False  # whether a probe has disagreed with right values
    # For each family of functions that has taken these colours rather than elements, the reason.
    declined: dict[Hashable, str] = field(default_factory=dict)

    def to(self, device: str) -> "Plan":
        """A copy on `device`."""
        moved = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]

    def seeds(self, chunk: slice, dtype: torch.dtype) -> Tensor:
        """These rows of `[count + 1, height]`: the seed of each colour, and then the probe."""
        if self.all_seeds is not None:  # A copy, as a backward pass may write into its cotangent.
            return self.all_seeds[chunk].to(dtype, copy=True)
        wanted = torch.arange(chunk.start, min(chunk.stop, self.count), device=self.colors.device)
        seeds = (self.colors == wanted[:, None]).to(dtype)
        return torch.cat([seeds, self.probe.to(dtype)[None]]) if chunk.stop > self.count else seeds


def planned(
    shape: tuple[int, int], rows: Tensor, columns: Tensor, kind: str, colors: Tensor
) -> Plan:
    """The plan of the pattern with these row and column indices, for a colouring of this kind."""
    (height, width), layouts = shape, Layouts(rows, columns)
    if kind == "columns":
        height, width, rows, columns = width, height, columns, rows
    count = int(colors.max()) + 1 if height else 1
    slots = colors[rows] * width + columns
    if kind == "star":  # An entry that shares its slot is alone in that of its mirror image.
        _, slot, sharers = slots.unique(return_inverse=True, return_counts=True)
        slots = torch.where(sharers[slot] == 1, slots, colors[columns] * width + rows)
    starts = [0, *(slots // max(width, 1)).bincount(minlength=count).cumsum(0).tolist()]
    probe, weights = (uneven(n, rows.device) for n in (height, width * (kind == "columns")))
    plan = Plan(kind, count, width, colors, rows, columns, slots, starts, probe, weights, layouts)
    if count * height <= _SEEDS_PER_ENTRY * len(rows):
        plan.all_seeds = plan.seeds(slice(0, count + 1), torch.float32)
    if kind != "star" and count * width <= _SEEDS_PER_ENTRY * len(rows):
        empty = probe.new_zeros(count * width)
        plan.probe_at_slots = empty.scatter_(0, slots, probe[rows]).view(count, width)
    return plan


def uneven(size: int, device: torch.device) -> Tensor:
    """Scattered float32 weights between 1 and 2 in size, of both signs.

    They are hashed, not drawn: `vmap` forbids drawing, and the user's generator must not advance.
    """
    state = torch.arange(1, size + 1, device=device)
    for _ in range(3):
        state = (state ^ (state >> 13)) * 1_597_334_677 % 2**31
    centred = state.float() / 2**30 - 1
    return torch.where(centred < 0, centred - 1, centred + 1)
