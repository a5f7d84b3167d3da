"""Where the patches lie, and the checks of the arguments that say so."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._core.checks import as_int, describe, resolve_dim

Ints: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | str | Sequence[int]]

_MODES = ("constant", "reflect", "replicate", "circular")


class Axis(NamedTuple):
    """The patches along one dim, of `extent` elements before padding."""

    dim: int
    extent: int
    size: int
    step: int
    dilation: int
    before: int
    after: int

    @property
    def padded(self) -> int:
        return self.before + self.extent + self.after

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def patches(self) -> int:
        return (self.padded - self.span) // self.step + 1

    @property
    def overlap(self) -> int:
        """The most patches whose spans share a position."""
        return min(self.patches, (self.span + self.step - 1) // self.step)

    def windows(self, x: Tensor, dim: int) -> Tensor:
        """A view of the patches of `x`, whose `dim` is this axis, already padded."""
        view = x.unfold(dim, self.span, self.step)
        return view if self.dilation == 1 else view[..., :: self.dilation]

    def sources(self, mode: str, device: torch.device | None) -> Tensor:
        """`[padded]`: the element that each position copies, in a mode other than "constant"."""
        return self.source_of(torch.arange(self.padded, device=device) - self.before, mode)

    def source_of(self, position: Tensor, mode: str) -> Tensor:
        """The element that is seen at a `position`, which may lie outside `range(extent)`."""
        last = self.extent - 1
        if mode == "circular":
            return position % self.extent
        if mode == "reflect" and last > 0:
            phase = position % (2 * last)  # The compiler fails on an index made with `abs`.
            return torch.where(phase > last, 2 * last - phase, phase)
        return position.clamp(0, last)

    def counts(self, mode: str, device: torch.device | None) -> Tensor:
        """`[extent]`: how many times each element is used."""
        # A patch adds one to every `dilation`-th position from its start, and takes it away again
        # past its end. That costs the length of the axis, not the size of all patches.
        reach = self.size * self.dilation
        rows = (self.padded + self.dilation - 1) // self.dilation
        position = torch.arange(rows * self.dilation, device=device)
        starts = ((position % self.step == 0) & (position < self.patches * self.step)).long()
        changes = starts - F.pad(starts, (reach, 0))[: rows * self.dilation]
        uses = changes.view(rows, self.dilation).cumsum(0).flatten()[: self.padded]
        inside = uses[self.before : self.before + self.extent]
        if mode == "constant" or self.padded == self.extent:
            return inside
        return torch.zeros_like(inside).scatter_add(0, self.sources(mode, device), uses)


def axes_of(
    shape: Sequence[int],
    dim: Ints,
    size: Ints,
    step: Ints,
    dilation: Ints = 1,
    padding: Padding = 0,
    mode: str = "constant",
) -> list[Axis]:
    """One `Axis` for each entry of `dim`, in that order."""
    check_mode(mode)
    dims = resolve_dims(dim, len(shape))
    sizes, steps = per_dim(size, len(dims), "size"), per_dim(step, len(dims), "step")
    dilations = per_dim(dilation, len(dims), "dilation")
    paddings = _padding_entries(padding, len(dims), nested=_is_sequence(dim))
    axes = []
    for i, d in enumerate(dims):
        bare = Axis(d, shape[d], sizes[i], steps[i], dilations[i], 0, 0)
        before, after = _margins(bare, paddings[i])
        axis = Axis(d, shape[d], sizes[i], steps[i], dilations[i], before, after)
        if axis.span > axis.padded:
            raise ValueError(
                f"a patch of size {axis.size} and dilation {axis.dilation} spans {axis.span} "
                f"elements, but dim {d} of shape {tuple(shape)} has {axis.padded}, padding "
                'included; use a smaller size, or padding="cover"'
            )
        if axis.extent == 0 and mode != "constant":
            raise ValueError(
                f"padding_mode={mode!r} has nothing to copy along dim {d} of shape "
                f'{tuple(shape)}, which is empty; use "constant"'
            )
        axes.append(axis)
    return axes


def padded_shape(shape: Sequence[int], axes: Sequence[Axis]) -> list[int]:
    extents = list(shape)
    for axis in axes:
        extents[axis.dim] = axis.padded
    return extents


def patches_shape(shape: Sequence[int], axes: Sequence[Axis]) -> list[int]:
    """The shape of what `unfold` returns."""
    extents = [*shape, *[axis.size for axis in axes]]
    for axis in axes:
        extents[axis.dim] = axis.patches
    return extents


def _is_sequence(value: object) -> bool:
    if isinstance(value, (int, torch.SymInt)):  # The compiler cannot ask a symbol for `ndim`.
        return False
    return isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0


def as_list(dim: Any) -> list[Any]:
    if not _is_sequence(dim):
        return [dim]
    return dim.tolist() if hasattr(dim, "tolist") else list(dim)


def resolve_dims(dim: Any, ndim: int, of: str = "the input") -> list[int]:
    """`dim` as a list of different positions in `range(ndim)`."""
    dims = [resolve_dim(d, ndim, of=of) for d in as_list(dim)]
    if len(set(dims)) < len(dims):
        raise ValueError(f"dim={dim} names a dim of {of} twice; name each of its {ndim} dims once")
    return dims


def per_dim(value: Any, count: int, name: str, minimum: int = 1) -> list[int]:
    """`value` as `count` ints."""
    if not _is_sequence(value):
        return [as_int(value, name, minimum)] * count
    return [as_int(entry, name, minimum) for entry in one_per_dim(value, count, name)]


def unit_of(*lengths: int) -> int:
    """The greatest common divisor. `index` has the compiler fix a symbolic size."""
    return reduce(math.gcd, [operator.index(length) for length in lengths])


def as_shape(shape: Any) -> list[int]:
    if not _is_sequence(shape) or (isinstance(shape, torch.Tensor) and shape.is_floating_point()):
        raise TypeError(f"shape must be a tuple of ints such as x.shape, got {describe(shape)}")
    return [as_int(extent, "each entry of shape", minimum=0) for extent in shape]


def check_mode(mode: object) -> None:
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"padding_mode must be one of {_MODES}, got {describe(mode)}")


def one_per_dim(values: Any, count: int, name: str, hint: str = "") -> list[Any]:
    if not _is_sequence(values):
        return [values] * count
    if len(values) != count:
        raise ValueError(
            f"{name}={values} has {len(values)} entries, but dim has {count}; "
            f"pass one value, or one entry per dim{hint}"
        )
    return as_list(values)


def _padding_entries(padding: Any, count: int, nested: bool) -> list[Any]:
    if not _is_sequence(padding) or (not nested and len(padding) != 1):
        return [padding] * count
    return one_per_dim(padding, count, "padding", ", nesting pairs as ((before, after), ...)")


def _margins(axis: Axis, entry: Any) -> tuple[int, int]:
    """The padding before and after that one entry of `padding` asks for."""
    extent, span, step = axis.extent, axis.span, axis.step
    if isinstance(entry, str):
        if entry == "same":
            total = max((extent - 1) // step * step + span - extent, 0)
            return total // 2, total - total // 2
        if entry == "cover":
            return 0, span - extent if span > extent else (span - extent) % step
    elif not _is_sequence(entry) or len(entry) == 2:
        before, after = entry if _is_sequence(entry) else (entry, entry)
        return as_int(before, "padding", minimum=0), as_int(after, "padding", minimum=0)
    raise ValueError(
        f'an entry of padding must be an int, (before, after), "same" or "cover", got {entry!r}'
    )
