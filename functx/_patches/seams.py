"""Whether a halo covers the reach of `f`.

Along each dim that has seams, `f` runs on a small window, and on the same window with more input on
both sides. Past the halo, the two results must agree. The added input holds the extremes of `x`,
since the real surroundings of one seam may be blank.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from functx._core.dtypes import is_inexact
from functx._core.guards import checked
from functx._core.rounding import tolerance
from functx._effects.draws import Draw, Source, set_state, state_of, watching_draws
from functx._effects.generators import Generators
from functx._effects.reach import reachable
from functx._patches.canvas import Canvas
from functx._patches.geometry import Axis, unit_of
from functx._patches.leaps import with_longest_leap
from functx._patches.padding import take
from functx._patches.tiling import Run
from functx._torch.calls import Calls
from functx._torch.constants import while_tracing
from functx._torch.questions import anywhere, can_read_values
from functx._torch.running import outside_transforms

# From one window to the outputs of `f`.
Evaluate = Callable[[Tensor], list[Tensor]]

_MESSAGE = (
    "f reaches further than halo={0} along dim {1}: more input beyond it changes a tile by "
    "{value:.1e} of its size, which would leave seams. Use a larger halo, with step and halo "
    "multiples of f's stride. If f reaches everywhere, as global pooling does, no halo is exact: "
    "pass halo=0 with a window, or check=False"
)


def check_halos(
    f: Evaluate,
    x: Tensor,
    axes: Sequence[Axis],
    runs: Sequence[Sequence[Run]],
    halos: Sequence[int],
    valid: bool,
    canvases: Sequence[Canvas],
) -> Callable[[Tensor], Tensor]:
    """Raise if a halo is too small. A trace does so in what this returns, given the result."""
    tried = [d for d, own in enumerate(runs) if halos[d] and sum([r.windows for r in own]) > 1]
    if not tried or x.numel() == 0 or x.is_meta or torch.jit.is_tracing():
        return lambda y: y
    # The stride of `f` divides each unit, so a window that starts some units earlier is in phase.
    units = [unit_of(a.step, 0 if valid else h) for a, h in zip(axes, halos, strict=True)]
    x, extents = x.detach(), [own[0].extent for own in runs]
    for d in tried:
        extents[d] = 2 * halos[d] + (axes[d].size if valid else units[d])
    window, extremes = _middle(x, axes, extents), _extremes(x, axes)
    if x.is_floating_point():  # Both extremes then stand out from it.
        window = window.nan_to_num(0, 0, 0) / 2 + extremes[0] / 4 + extremes[1] / 4
    dense = window.clone(memory_format=torch.contiguous_format)
    alone, leap = with_longest_leap(f, dense, extents)

    def tile(ys: list[Tensor], d: int, margin: int) -> list[Tensor]:
        start, length = margin + (0 if valid else halos[d]), extents[d] - 2 * halos[d]
        return [
            y.detach().narrow(c.axes[d].dim, c.along[d].of(start), c.along[d].of(length))
            for y, c in zip(ys, canvases, strict=True)
        ]

    def trial(d: int, low: Tensor, high: Tensor, careful: bool) -> Tensor:
        longest = min(axes[d].extent, 2 * (axes[d].size + 2 * halos[d]))  # to show dilations
        longest = max(longest, 2 * min(axes[d].extent, leap) + extents[d] + 2 * units[d])
        count = (longest - extents[d]) // (2 * units[d])
        count += (1, 0, 3, 2, 1, 0)[count % 6]  # With no factor 2 or 3, it shows a broken stride.
        margin = count * units[d]
        wide = _surrounded(window, axes, d, margin, low, high)
        swapped = partial(_surrounded, window, axes, d, margin, high, low)
        of_wide = partial(tile, d=d, margin=margin)
        return _change(f, wide, swapped, of_wide, tile(alone, d, 0), careful)

    # With one dim, a single entry adjoins the window, which must be each extreme in turn.
    fills = [extremes, extremes[::-1]] if len(axes) == 1 else [extremes]
    trials = [(d, low, high) for d in tried for low, high in fills]
    if can_read_values() and not anywhere(torch.stack([trial(*t, False) for t in trials]) > 0):
        return lambda y: y
    changes = [(t[0], trial(*t, True)) for t in trials]

    def refusing(y: Tensor) -> Tensor:
        for d, change in changes:
            change = change.to(y.device)
            y = checked(y, change > 0, change, _MESSAGE, [halos[d], axes[d].dim])
        return y

    if can_read_values():
        refusing(window)
    return refusing


def _change(
    f: Evaluate,
    wide: Tensor,
    swapped: Callable[[], Tensor],
    tile: Callable[[list[Tensor]], list[Tensor]],
    wanted: list[Tensor],
    careful: bool,
) -> Tensor:
    """How far `tile(f(wide))` is from `wanted`, relatively, or 0 if rounding may explain that.

    If `f` draws, its tile of `swapped()`, which has other surroundings, is wanted instead.
    """
    got = again = f(wide.clone())
    dtypes = [y.dtype for y in [wide, *got] if is_inexact(y.dtype)]

    def note_dtype(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        y = func(*args, **kwargs)
        if isinstance(y, Tensor) and y.is_floating_point() and y.ndim:
            dtypes.append(y.dtype)
        return y

    if careful:  # A second run shows the types that `f` works in, its draws, and what it magnifies.
        nudged = wide * (1 + torch.finfo(wide.dtype).eps) if is_inexact(wide.dtype) else wide
        draws = _Draws(f) if can_read_values() else None
        with Calls(note_dtype), watching_draws(draws.notice) if draws else nullcontext():
            again = f(nudged)
        if draws and (ends := draws.ends()):
            (got, same), (second, alike) = (
                draws.repeated(wide, ends),
                draws.repeated(swapped(), ends),
            )
            wanted = tile(second if same and alike else got)  # Values may decide how many it draws.
    changes = [torch.zeros((), device=wide.device, dtype=torch.float32)]
    for a, b, whole, other in zip(tile(got), wanted, got, again, strict=True):
        if a.numel():
            gaps, noise = _sizes(a - b), _sizes(whole - other).mean()
            change = gaps.amax() / torch.maximum(_sizes(a), _sizes(b)).amax()
            is_seam = (change > _tolerance(dtypes, wide.device)) & (gaps.mean() > 4 * noise)
            changes.append(torch.where(is_seam, change, 0).float().to(wide.device))
    return torch.stack(changes).amax()


class _Draws:
    """Has `f` draw again what it draws in its next run."""

    def __init__(self, f: Evaluate) -> None:
        self.f, self.foreign = f, Generators(reachable(f))
        self.states: dict[Source, Tensor] = {}

    def notice(self, draw: Draw) -> None:
        if draw.source not in self.states:
            self.states[draw.source] = state_of(draw.source)

    def ends(self) -> list[Any]:
        """The present states of the generators that have moved."""
        with outside_transforms():
            own = [state_of(source).tolist() for source in self.states]
        return [*own, library] if (library := self.foreign.drawn()) else own

    def repeated(self, x: Tensor, ends: list[Any]) -> tuple[list[Tensor], bool]:
        """`f(x)`, and whether it has drawn as many numbers."""
        self.foreign.rewind()
        for source, state in self.states.items():
            set_state(source, state)
        return self.f(x.clone()), self.ends() == ends


def _sizes(y: Tensor) -> Tensor:
    return y.detach().abs().nan_to_num(0, 0, 0)


@while_tracing  # The compiler cannot trace torch's settings of precision.
def _tolerance(dtypes: list[torch.dtype], device: torch.device) -> float:
    """Kernels are chosen by shape, and so may round differently on the two windows."""
    return max([tolerance(dtype, device) for dtype in dtypes])


def _middle(x: Tensor, axes: Sequence[Axis], extents: Sequence[int]) -> Tensor:
    """A window from the middle of `x`, which is repeated if it is too short."""
    for axis, extent in zip(axes, extents, strict=True):
        x = x.narrow(axis.dim, max(axis.extent - extent, 0) // 2, min(extent, axis.extent))
    for axis, extent in zip(axes, extents, strict=True):
        if extent > axis.extent:
            x = take(x, axis.dim, torch.arange(extent, device=x.device) % axis.extent)
    return x


def _extremes(x: Tensor, axes: Sequence[Axis]) -> list[Tensor]:
    """The least and the greatest of each channel. Floats are finite, and differ."""
    real, dims = x.real if x.is_complex() else x, [axis.dim for axis in axes]
    low, high = real.amin(dims, keepdim=True), real.amax(dims, keepdim=True)
    if real.is_floating_point():
        low, high = low.nan_to_num(0, 0, 0), high.nan_to_num(1, 1, 1)
        high = high + (high == low)
    return [low.to(x.dtype), high.to(x.dtype)]


def _surrounded(
    window: Tensor, axes: Sequence[Axis], d: int, margin: int, low: Tensor, high: Tensor
) -> Tensor:
    """`window` with `margin` more at both ends of axis `d`: two of `high` to each of `low`."""
    shape, phase = list(window.shape), torch.zeros((), dtype=torch.int64, device=window.device)
    shape[axes[d].dim] = margin
    for axis in axes:
        along = torch.arange(shape[axis.dim], device=window.device)
        phase = phase + along.view(-1, *[1] * (window.ndim - 1 - axis.dim))
    side = torch.where(phase % 3 == 0, low, high).expand(shape)
    return torch.cat([side.flip(axes[d].dim), window, side], axes[d].dim)
