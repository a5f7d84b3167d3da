"""Following the dim that counts the elements through reshapes, transposes and reductions."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]


class Axis(NamedTuple):
    """A way in which the Jacobian of a result in a source is block diagonal, with `size` blocks.

    Position `p` of the flattened result depends on position `q` of the flattened source only if
    `p // result_stride % size == q // source_stride % size`. A reshape changes none of that.
    """

    size: int
    result_stride: int
    source_stride: int


# A single block, which is true of any operation.
DENSE = Axis(1, 1, 1)


def shared_axes(result: Shape, source: Shape, dims: Iterable[tuple[int, int]]) -> list[Axis]:
    """The axes of an operation that keeps the index along each pair of `dims`, if extents match."""
    axes: list[Axis] = []
    for r, s in dims:
        if result[r] == source[s] > 1:
            axis = Axis(result[r], math.prod(result[r + 1 :]), math.prod(source[s + 1 :]))
            if axes and axes[-1][1:] == (axis.size * axis[1], axis.size * axis[2]):  # neighbours
                axis = axis._replace(size=axis.size * axes.pop().size)
            axes.append(axis)
    return axes


def chained(outer: Axis, inner: Axis) -> Axis:
    """The axis of a composition, in which the source of `outer` is the result of `inner`."""
    size, first, second = _overlap(outer.size, outer.source_stride, inner.size, inner.result_stride)
    return Axis(size, outer.result_stride * first, inner.source_stride * second) if size else DENSE


def restricted(axis: Axis, to: Axis) -> Axis:
    """The part of `axis` that, in the result, lies within `to`."""
    size, factor, _ = _overlap(axis.size, axis.result_stride, to.size, to.result_stride)
    return Axis(size, axis.result_stride * factor, axis.source_stride * factor) if size else DENSE


def common(first: Axis, second: Axis) -> Axis:
    """The axis of the sum of two Jacobians of one result in one source."""
    axis = restricted(first, second)
    return axis if axis == restricted(second, first) else DENSE


def _overlap(size: int, stride: int, other_size: int, other_stride: int) -> tuple[int, int, int]:
    """What two axes of one tensor share: its size, or 0, and its stride as a multiple of each's."""
    low, high = math.lcm(stride, other_stride), math.gcd(stride * size, other_stride * other_size)
    shared = high // low if high > low and high % low == 0 else 0
    return shared, low // stride, low // other_stride
