"""Cutting a padded tensor into patches, and the adjoint: adding patches up where they overlap.

`Tensor.unfold` is a free view, but its backward is slow and has no batching rule, and copying a
view of short runs is slow too. So the adjoint scatters through one flat index that all leading dims
share. Plain autograd pairs it with the view; short runs and transforms gather through that index.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functx._core.dtypes import accumulation_dtype
from functx._core.memory import check_fits, on_huge_pages
from functx._core.opaque import compiles_for_autograd, define_opaque
from functx._patches.geometry import Axis, padded_shape, patches_shape
from functx._torch.questions import is_plain, may_be_differentiated, only_autograd
from functx._torch.running import is_traced

_LONG_RUN = 4  # Reading a view of shorter runs of adjacent elements costs more than a copy does.


def extract(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """The patches of the padded `x`: their positions stay in place, their contents go last."""
    if not axes:
        return x
    inner = _in_order(axes)[-1]
    short = inner.size * math.prod(x.shape[inner.dim + 1 :]) < _LONG_RUN
    if may_be_differentiated(x):
        if only_autograd(x):
            return _Extract.apply(x, axes, short)
        if compiles_for_autograd(x):
            return torch.ops.functx.extract(x, _as_ints(axes))
        return _gather(x.to(accumulation_dtype(x.dtype)), axes).to(x.dtype)
    # Small blocks are nearly always flattened next, which would copy the view at a higher cost.
    block = len(axes) > 1 and all(axis.size < _LONG_RUN for axis in axes)
    copies = short and block and x.is_floating_point() and x.element_size() > 1
    return _gather(x, axes) if copies else _view(x, axes)


def overlap_add(patches: Tensor, axes: Sequence[Axis]) -> Tensor:
    """The adjoint of `extract`. Half-precision patches give a float32 sum."""
    patches = patches.to(accumulation_dtype(patches.dtype))
    if not axes:
        return patches
    if all(_is_tiled_exactly(axis) for axis in axes):
        return _side_by_side(patches, axes)
    if compiles_for_autograd(patches):
        return torch.ops.functx.overlap_add(patches, _as_ints(axes))
    return _add_overlapping(patches, axes)


def _add_overlapping(patches: Tensor, axes: Sequence[Axis]) -> Tensor:
    if _has_long_runs(patches, axes):
        return _add_disjoint_groups(patches, axes)
    ordered = _in_order(axes)
    dims, others = [axis.dim for axis in ordered], patches.ndim - 2 * len(axes)
    trailing = list(range(others, others + len(axes)))
    patches = patches.movedim(dims, trailing)  # [*lead, *positions, *contents]
    lead, extents = patches.shape[:others], [axis.padded for axis in ordered]
    if _pays_to_cut_bands(lead, ordered):
        first, rest = ordered[0], extents[1:]
        bands = _scatter(patches, [*lead, first.patches], [first.size, *rest], _band(axes))
        bands = bands.reshape(*lead, first.patches * first.size, *rest)
        x = bands.new_zeros(*lead, *extents).index_add(others, _rows(first, bands), bands)
    else:
        x = _scatter(patches, lead, extents, axes)
    return x.movedim(trailing, dims)


def _view(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    for axis in axes:
        x = axis.windows(x, axis.dim)
    return x


class _Extract(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axes: Sequence[Axis], copy: bool) -> Tensor:
        ctx.axes = axes
        # A copy is detached so that it is no view, and can be written to.
        return _gather(x, axes).detach() if copy else _view(x, axes)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return overlap_add(cotangent, ctx.axes).to(cotangent.dtype), None, None


def _is_tiled_exactly(axis: Axis) -> bool:
    """Whether each position lies in just one patch."""
    abuts = axis.patches == 1 or axis.step == axis.size
    return abuts and axis.dilation == 1 and axis.patches * axis.size == axis.padded


def _side_by_side(patches: Tensor, axes: Sequence[Axis]) -> Tensor:
    ndim = patches.ndim - len(axes)
    order, shape = [], padded_shape(patches.shape[:ndim], axes)
    for d in range(ndim):
        order += [d, *[ndim + at for at, axis in enumerate(axes) if axis.dim == d]]
    return patches.permute(order).clone(memory_format=torch.contiguous_format).view(shape)


def _has_long_runs(patches: Tensor, axes: Sequence[Axis]) -> bool:
    """Whether a few vectorised additions in place can stand for the scatter."""
    if is_traced() or not patches.is_cpu:  # Elsewhere each addition is a kernel to launch.
        return False
    inner, groups = _in_order(axes)[-1], math.prod([axis.overlap for axis in axes])
    long = inner.size >= 16 and inner.dilation == 1 and patches.numel() >= 2**12 * groups
    return long and not may_be_differentiated(patches)


def _add_disjoint_groups(patches: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Patches that are `overlap` positions apart do not meet, so they can be added at once."""
    x = patches.new_zeros(padded_shape(patches.shape[: -len(axes)], axes))
    windows, group = _view(x, axes), [slice(None)] * x.ndim
    for firsts in itertools.product(*[range(axis.overlap) for axis in axes]):
        for axis, first in zip(axes, firsts, strict=True):
            group[axis.dim] = slice(first, None, axis.overlap)
        windows[tuple(group)].add_(patches[tuple(group)])
    return x


def _gather(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    needed = math.prod(patches_shape(x.shape, axes)) * x.element_size()
    check_fits(needed, x.device, "the patches", "use a larger step, or a smaller size", [x])
    ordered = _in_order(axes)
    dims, others = [axis.dim for axis in ordered], x.ndim - len(axes)
    trailing = list(range(others, x.ndim))
    source = x.movedim(dims, trailing)  # [*lead, *extents]
    lead = source.shape[:others]
    if _pays_to_cut_bands(lead, ordered):
        first = ordered[0]
        source = source.index_select(others, _rows(first, x))
        source = torch.unflatten(source, others, (first.patches, first.size)).flatten(others + 1)
        index = _index(_band(axes), x)
    else:
        source, index = source.flatten(others), _index(axes, x)
    index = index.flatten().expand(*source.shape[:-1], -1)
    if only_autograd(x) and is_plain(x) and not may_be_differentiated(x):
        patches = torch.gather(source, -1, index, out=on_huge_pages(x.new_empty(index.shape)))
    else:
        patches = source.gather(-1, index)
    shape = [*lead, *[axis.patches for axis in ordered], *[axis.size for axis in axes]]
    return patches.view(shape).movedim(trailing, dims)


def _scatter(
    patches: Tensor, lead: Sequence[int], extents: Sequence[int], axes: Sequence[Axis]
) -> Tensor:
    index = _index(axes, patches).view(patches.shape[len(lead) :])
    if not is_traced():  # Read the patches in the order in which they lie, rather than copy them.
        order = sorted(range(index.ndim), key=lambda d: -patches.stride(len(lead) + d))
        patches = patches.permute(*range(len(lead)), *[len(lead) + d for d in order])
        index = index.permute(order)
    flat = patches.reshape(*lead, index.numel())
    zeros = flat.new_zeros(()).expand(*lead, math.prod(extents))
    return zeros.scatter_add(-1, index.flatten().expand(flat.shape), flat).view(*lead, *extents)


def _index(axes: Sequence[Axis], like: Tensor) -> Tensor:
    """`[*positions, *contents]`: where each element lies in the flattened, padded `axes`."""
    ordered = _in_order(axes)
    extents = [axis.padded for axis in ordered]
    index = torch.arange(math.prod(extents), device=like.device).view(extents)
    for axis in axes:
        index = axis.windows(index, _rank(axis, axes))
    return index


def _in_order(axes: Sequence[Axis]) -> list[Axis]:
    """`axes` by their dims. The compiler cannot trace `sorted` on symbolic ints."""
    return [axis for rank in range(len(axes)) for axis in axes if _rank(axis, axes) == rank]


def _rank(axis: Axis, axes: Sequence[Axis]) -> int:
    return len([other for other in axes if other.dim < axis.dim])


def _pays_to_cut_bands(lead: Sequence[int], ordered: Sequence[Axis]) -> bool:
    """Whether so few leading entries share the index that building it costs more than the bands.

    A band holds the rows that one position along the first axis covers. Copying those rows is
    cheap, and the index of one band then serves all the others.
    """
    if is_traced():  # The compiler stores no index, and miscompiles a batched `index_add`.
        return False
    rest = ordered[1:]
    band = math.prod([axis.padded for axis in rest])
    patches = math.prod([axis.patches * axis.size for axis in rest])
    return len(rest) > 0 and math.prod(lead) * band < 4 * patches


def _rows(first: Axis, like: Tensor) -> Tensor:
    """The rows of all bands, one band after another."""
    return _index([first], like).flatten()


def _band(axes: Sequence[Axis]) -> list[Axis]:
    """`axes` within one band, where the first holds a single patch."""
    first = _in_order(axes)[0].dim
    return [Axis(a.dim, a.size, a.size, 1, 1, 0, 0) if a.dim == first else a for a in axes]


# The compiler's own code for a scatter spends most of its time on the index. As opaque operators,
# the two maps keep their kernels, and each is the other's backward rule.


def _as_ints(axes: Sequence[Axis]) -> list[int]:
    return [field for axis in axes for field in axis]


def _as_axes(ints: list[int]) -> list[Axis]:
    count = len(Axis._fields)
    return [Axis(*ints[at : at + count]) for at in range(0, len(ints), count)]


def _copy_of_patches(x: Tensor, ints: list[int]) -> Tensor:
    axes = _as_axes(ints)
    if _in_order(axes)[-1].size < 16 and axes == _in_order(axes) and axes[-1].dim == x.ndim - 1:
        return _gather(x.detach(), axes)
    return _view(x, axes).clone(memory_format=torch.contiguous_format)


def _extract_backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
    wide = cotangent.to(accumulation_dtype(cotangent.dtype))
    return torch.ops.functx.overlap_add(wide, ctx.ints).to(cotangent.dtype), None


define_opaque(
    "extract(Tensor x, SymInt[] axes) -> Tensor",
    _copy_of_patches,
    lambda x, ints: patches_shape(x.shape, _as_axes(ints)),
    _extract_backward,
    lambda ctx, inputs, output: setattr(ctx, "ints", inputs[1]),
)
define_opaque(
    "overlap_add(Tensor patches, SymInt[] axes) -> Tensor",
    lambda patches, ints: _add_overlapping(patches.detach(), _as_axes(ints)),
    lambda patches, ints: padded_shape(patches.shape[: -len(_as_axes(ints))], _as_axes(ints)),
    lambda ctx, cotangent: (torch.ops.functx.extract(cotangent, ctx.ints), None),
    lambda ctx, inputs, output: setattr(ctx, "ints", inputs[1]),
)
