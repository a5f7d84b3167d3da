"""The weights with which overlapping patches are blended."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from functx._core.checks import TensorLike, as_tensor, describe
from functx._core.guards import checked
from functx._patches.geometry import Axis
from functx._patches.kernels import crop, overlap_add, take
from functx._patches.numbers import as_real, factor_dtype

_NAMED = ("hann", "gaussian")


def check_window(window: TensorLike | str | None, sizes: Sequence[int]) -> None:
    """Refuse an unknown name, or weights that are not shaped like a patch."""
    if isinstance(window, str):
        if window not in _NAMED:
            raise ValueError(f"window must be one of {_NAMED} or a tensor, got {window!r}")
    elif window is not None and list((weights := as_tensor(window, "window")).shape) != list(sizes):
        raise ValueError(
            f"window must have the shape {tuple(sizes)} of a patch, got {describe(weights)}; "
            "give each element of a patch one weight"
        )


class Blend:
    """Takes the weighted mean of overlapping patches, for all of them or for a box of them.

    Attributes:
        weights: Shaped like a patch, or None where all are 1.
        may_vanish: Whether the weights are the caller's, and so may be 0.
        tables: The factors of each element's total weight, with the axes that each one spans. A
            named window is an outer product, and so is its total.
    """

    def __init__(self, window: TensorLike | str | None, axes: Sequence[Axis], like: Tensor) -> None:
        self.axes, self.may_vanish = axes, not (window is None or isinstance(window, str))
        if not self.may_vanish:
            self.tables, weights = [], torch.ones((), dtype=factor_dtype(like), device=like.device)
            for at, axis in enumerate(axes):
                profile = _profile(window, axis.size, like)
                self.tables.append(([at], _table(profile, [axis])))
                weights = weights[..., None] * profile
            self.weights = None if window is None else weights
        else:
            weights = as_real(window, "window", like)
            bad = ~(weights.isfinite() & (weights >= 0))
            message = "window must hold finite weights of at least 0, got {value}"
            self.weights = checked(weights, bad, weights, message)
            self.tables = [(list(range(len(axes))), _table(self.weights, axes))]

    def share(self, patches: Tensor, box: Sequence[Axis], firsts: Sequence[int]) -> Tensor:
        """What the `patches` of a `box`, whose first are numbered `firsts`, add to the mean."""
        x = crop(overlap_add(patches if self.weights is None else patches * self.weights, box), box)
        total = torch.ones((), dtype=factor_dtype(x), device=x.device)
        for spanned, table in self.tables:
            for d, at in enumerate(spanned):
                start = firsts[at] * box[at].step + box[at].before
                position = torch.arange(start, start + box[at].extent, device=x.device)
                table = take(table, d, _in_table(position, self.axes[at]))
            table = table[(...,) + (None,) * (x.ndim - len(spanned))]
            total = total * table.movedim(list(range(len(spanned))), [box[a].dim for a in spanned])
        bare = total == 0
        x = x / total.masked_fill(bare, 1)
        return x.masked_fill(bare, 0) if self.may_vanish else x


def _profile(name: str | None, size: int, like: Tensor) -> Tensor:
    # Sampled at the centres of the elements, so that no weight is 0.
    at = (torch.arange(size, dtype=factor_dtype(like), device=like.device) + 0.5 - size / 2) / size
    if name is None:
        return torch.ones_like(at)
    return (math.pi * at).cos().square() if name == "hann" else (-32 * at.square()).exp()


# Away from both ends of an axis, the total weight repeats with every step. So a table of the total
# over `overlap` patches, enough to reach that state, serves an axis of any length.


def _table(weights: Tensor, axes: Sequence[Axis]) -> Tensor:
    for d, axis in enumerate(axes):
        count = axis.overlap
        extent = count * axis.step + axis.span - 1
        copies = weights.unsqueeze(-1).transpose(d, -1)
        copies = copies.expand([count if at == d else -1 for at in range(copies.ndim)])
        weights = overlap_add(copies, [Axis(d, extent, axis.size, axis.step, axis.dilation, 0, 0)])
    return weights


def _in_table(position: Tensor, axis: Axis) -> Tensor:
    # Not `position // step`: the compiler then leaves the last, partial step of a row unwritten.
    skipped = position - position % axis.step - (axis.overlap - 1) * axis.step
    return position - skipped.clamp(0, (axis.patches - axis.overlap) * axis.step)
