"""The weights with which overlapping patches are blended."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from functx._core.checks import TensorLike, as_tensor, describe
from functx._core.chunking import chunks
from functx._core.guards import checked
from functx._core.memory import check_fits
from functx._patches.geometry import Axis
from functx._patches.kernels import overlap_add
from functx._patches.numbers import as_real, factor_dtype
from functx._patches.padding import crop, take

_NAMED = ("hann", "gaussian")


def check_window(window: TensorLike | str | None, *allowed: Sequence[int]) -> None:
    """Refuse an unknown name, or weights that have none of the `allowed` shapes."""
    if isinstance(window, str):
        if window not in _NAMED:
            raise ValueError(f"window must be one of {_NAMED} or a tensor, got {window!r}")
    elif window is not None:
        weights = as_tensor(window, "window")
        if not any(list(weights.shape) == list(sizes) for sizes in allowed):
            raise ValueError(
                f"window must have the shape {tuple(allowed[0])} of a patch, got "
                f"{describe(weights)}; give each element of a patch one weight"
            )


def weights_of(window: TensorLike | str | None, axes: Sequence[Axis], like: Tensor) -> Tensor:
    """The weights of one patch, as a factor for `like`."""
    if _is_given(window):
        weights = as_real(window, "window", like)
        bad = ~(weights.isfinite() & (weights >= 0))
        message = "window must hold finite weights of at least 0, got {value}"
        return _resampled(checked(weights, bad, weights, message), axes)
    sizes = [axis.size for axis in axes]
    needed = math.prod(sizes) * factor_dtype(like).itemsize
    check_fits(needed, like.device, "the weights of a patch", "use a smaller size")
    weights = torch.ones(sizes, dtype=factor_dtype(like), device=like.device)
    for at, size in enumerate(sizes if window else []):
        weights = weights * _profile(window, size, like).view(size, *[1] * (len(axes) - 1 - at))
    return weights


def divided(sums: Tensor, total: Tensor, window: TensorLike | str | None) -> Tensor:
    """`sums / total`, or 0 where there is no weight."""
    bare = total == 0
    mean = sums / total.masked_fill(bare, 1)
    return mean.masked_fill(bare, 0) if _is_given(window) else mean  # 0 × inf may be in the sum.


def _is_given(window: TensorLike | str | None) -> bool:
    """Whether the weights are the caller's, and so may be 0."""
    return not (window is None or isinstance(window, str))


class Blend:
    """Takes the weighted mean of overlapping patches, for all of them or for a box of them.

    Attributes:
        weights: Shaped like a patch, or None where they make no difference.
        tables: The factors of each element's total weight, with the axes that each one spans. A
            named window is an outer product, and so is its total.
    """

    def __init__(self, window: TensorLike | str | None, axes: Sequence[Axis], like: Tensor) -> None:
        self.axes, self.window = axes, window
        self.weights: Tensor | None = None
        if _is_given(window):
            self.weights = weights_of(window, axes, like)
            self.tables = [(list(range(len(axes))), _table(self.weights, axes))]
        elif any(axis.overlap > 1 for axis in axes):
            self.weights = weights_of(window, axes, like)
            self.tables = [
                ([at], _table(_profile(window, axis.size, like), [axis]))
                for at, axis in enumerate(axes)
            ]

    def summed(self, patches: Tensor, box: Sequence[Axis], merged: Sequence[int] = ()) -> Tensor:
        """The weighted sum of the `patches` of a `box`.

        Along each axis, one of them may stand for `merged` patches that agree where they overlap.
        """
        weights = self.weights
        if weights is not None and (self.window is not None or any(n > 1 for n in merged)):
            for d, count in enumerate(merged):
                weights = _added_up(weights, d, self.axes[d], count) if count > 1 else weights
                weights = weights.narrow(d, 0, box[d].size)
            patches = patches * weights
        return crop(overlap_add(patches, box), box)

    def mean(self, sums: Tensor) -> Tensor:
        """The weighted `sums` of all patches, over their total weights."""
        return sums if self.weights is None else divided(sums, self._total(sums, 0), self.window)

    def divide_in_place(self, sums: Tensor, slabs: int) -> None:
        """`mean`, holding only the total weights of one of `slabs` slabs at a time."""
        dim, extent = self.axes[0].dim, sums.shape[self.axes[0].dim]
        for rows in [] if self.weights is None else chunks(extent, extent // slabs + 1):
            slab = sums.narrow(dim, rows.start, rows.stop - rows.start)
            total = self._total(slab, rows.start)
            if _is_given(self.window):
                slab.masked_fill_(total == 0, 0)
                total = total.masked_fill(total == 0, 1)
            slab.div_(total)

    def _total(self, sums: Tensor, skipped: int) -> Tensor:
        """The total weights of `sums`, which lack the first `skipped` along the first axis."""
        total = torch.ones((), dtype=factor_dtype(sums), device=sums.device)
        for spanned, table in self.tables:
            for d, at in enumerate(spanned):
                axis = self.axes[at]
                start = axis.before + (0 if at else skipped)
                position = torch.arange(start, start + sums.shape[axis.dim], device=sums.device)
                table = take(table, d, _in_table(position, axis))
            table = table[(...,) + (None,) * (sums.ndim - len(spanned))]
            dims = [self.axes[at].dim for at in spanned]
            total = total * table.movedim(list(range(len(spanned))), dims)
        return total


def _profile(name: str | None, size: int, like: Tensor) -> Tensor:
    # Sampled at the centres of the elements, so that no weight is 0.
    at = (torch.arange(size, dtype=factor_dtype(like), device=like.device) + 0.5 - size / 2) / size
    if name is None:
        return torch.ones_like(at)
    return (math.pi * at).cos().square() if name == "hann" else (-32 * at.square()).exp()


def _resampled(weights: Tensor, axes: Sequence[Axis]) -> Tensor:
    """`weights` at the size of a patch: each element takes the weight at its centre."""
    for d, axis in enumerate(axes):
        if weights.shape[d] != axis.size:
            centres = 2 * torch.arange(axis.size, device=weights.device) + 1
            weights = take(weights, d, centres * weights.shape[d] // (2 * axis.size))
    return weights


# Away from both ends of an axis, the total weight repeats with every step. So a table of the total
# over `overlap` patches, enough to reach that state, serves an axis of any length.


def _table(weights: Tensor, axes: Sequence[Axis]) -> Tensor:
    for d, axis in enumerate(axes):
        weights = _added_up(weights, d, axis, axis.overlap)
    return weights


def _added_up(weights: Tensor, d: int, axis: Axis, count: int) -> Tensor:
    """The total of `count` copies of `weights` that are a step apart along their dim `d`."""
    extent = count * axis.step + axis.span - 1
    copies = weights.unsqueeze(-1).transpose(d, -1)
    copies = copies.expand([count if at == d else -1 for at in range(copies.ndim)])
    return overlap_add(copies, [Axis(d, extent, axis.size, axis.step, axis.dilation, 0, 0)])


def _in_table(position: Tensor, axis: Axis) -> Tensor:
    # Not `position // step`: the compiler then leaves the last, partial step of a row unwritten.
    skipped = position - position % axis.step - (axis.overlap - 1) * axis.step
    return position - skipped.clamp(0, (axis.patches - axis.overlap) * axis.step)
