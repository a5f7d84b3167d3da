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

    def share(
        self, patches: Tensor, box: Sequence[Axis], firsts: Sequence[int], merged: Sequence[int]
    ) -> Tensor:
        """What the `patches` of a `box`, whose first are numbered `firsts`, add to the mean.

        Along each axis, one of `patches` may stand for `merged` that agree where they overlap.
        """
        if self.weights is None:
            return crop(overlap_add(patches, box), box)
        if self.window is not None or any(count > 1 for count in merged):
            weights = self.weights
            for d, axis in enumerate(self.axes):
                weights = _added_up(weights, d, axis, merged[d]) if merged[d] > 1 else weights
                weights = weights.narrow(d, 0, box[d].size)
            patches = patches * weights
        x = crop(overlap_add(patches, box), box)
        total = torch.ones((), dtype=factor_dtype(x), device=x.device)
        for spanned, table in self.tables:
            for d, at in enumerate(spanned):
                start = firsts[at] * box[at].step + box[at].before
                position = torch.arange(start, start + box[at].extent, device=x.device)
                table = take(table, d, _in_table(position, self.axes[at]))
            table = table[(...,) + (None,) * (x.ndim - len(spanned))]
            total = total * table.movedim(list(range(len(spanned))), [box[a].dim for a in spanned])
        return divided(x, total, self.window)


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
