"""Pictures of Jacobians, sparsity patterns and patch coverage. Needs the `plot` extra.

A matrix with more entries than the axes have pixels is drawn in cells of several entries, each
showing the one that matters most, so that nothing vanishes between pixels.
"""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from functx._core.checks import TensorLike, as_tensor, describe
from functx._core.pytree import Tree
from functx._sparse import SparseMatrix, Sparsity
from functx._trees import Unravel, ravel_pytree

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

__all__ = ["coverage", "jacobian", "sparsity"]


def jacobian(J: Any, /, like: Tree = None, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a Jacobian as a heat map centred on zero.

    A cell shows its entry of largest magnitude. Entries that are not finite are black, and complex
    ones are drawn as their magnitude.

    Examples:
        >>> params = {"weight": torch.ones(2, 3), "bias": torch.ones(2)}
        >>> ax = jacobian(torch.randn(5, 8), like=params)
        >>> [label.get_text() for label in ax.get_xticklabels()]
        ['weight', 'bias']

    Args:
        J: A tensor `[..., P]`, whose leading dims become the rows, or a `SparseMatrix`. With
            `like`, also a tree of Jacobians.
        like: An `Unravel` or a tree of parameters, whose names then label the columns.
        ax: Where to draw. By default a new figure is made.

    Raises:
        ValueError: If `J` is empty, or `like` does not have one element for each column.
    """
    layout = like if like is None or isinstance(like, Unravel) else ravel_pytree(like)[1]
    if isinstance(J, SparseMatrix):
        values, shape = _drawable(J.values, "J"), J.pattern.shape
        if values.ndim > 1:
            raise ValueError(f"J is a batch of {tuple(values.shape[:-1])} matrices; draw just one")
    else:
        is_tree = layout is not None and not hasattr(J, "shape") and not _is_rows(J)
        values = _drawable(ravel_pytree(J, like=layout)[0] if is_tree else J, "J")
        values = torch.atleast_2d(values).flatten(0, -2)
        shape = (values.shape[0], values.shape[1])
    if layout is not None and layout.size != shape[1]:
        raise ValueError(
            f"J has {shape[1]} columns and like has {layout.size} elements; pass the parameters "
            "that J was taken with respect to"
        )

    ax = _axes(ax)
    steps, label = _cell_size(ax, shape), "|derivative|" if values.is_complex() else "derivative"
    values = values.abs() if values.is_complex() else values
    values = values if values.is_floating_point() else values.double()
    if isinstance(J, SparseMatrix):
        rows, columns = J.pattern._rows, J.pattern._columns
        low, high = (
            _rasterized(rows, columns, values, shape, steps, r, 0) for r in ("amin", "amax")
        )
    else:
        low, high = _pooled(values, steps, torch.amin), _pooled(values, steps, torch.amax)
    cells = torch.where(high >= -low, high, low).double()
    limit = float(cells.nan_to_num(0, 0, 0).abs().max()) or 1.0
    colors = _pyplot().get_cmap("RdBu_r").with_extremes(bad="black")
    image = _show(ax, cells, shape, steps, cmap=colors, vmin=-limit, vmax=limit, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=label)
    ax.set(xlabel="input" if layout is None else "parameter", ylabel="output")
    if layout is not None:
        _name_columns(ax, layout)
    return ax


def sparsity(pattern: Any, /, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the entries of a pattern, each in the colour of the product that evaluates it.

    Examples:
        >>> sparsity(torch.ones(8, 8, dtype=torch.bool).tril(1).triu(-1)).get_title()
        '8 × 8, 22 entries, 3 colours'

    Args:
        pattern: A `Sparsity`, anything that one can be made from, or a `SparseMatrix`.
        ax: Where to draw. By default a new figure is made.

    Raises:
        ValueError: If the pattern has no rows or no columns.
    """
    pattern = pattern.pattern if isinstance(pattern, SparseMatrix) else pattern
    pattern = pattern if isinstance(pattern, Sparsity) else Sparsity(pattern)
    (height, width), count = pattern.shape, pattern.num_colors
    if height * width == 0:
        raise ValueError(f"pattern has shape {pattern.shape}, so there is nothing to draw")
    ax = _axes(ax)
    steps = _cell_size(ax, pattern.shape)
    rows, columns, colors = pattern._entries()
    cells = _rasterized(rows, columns, colors.double(), pattern.shape, steps, "amax", math.nan)
    palette = _pyplot().get_cmap("tab10" if count <= 10 else "turbo").with_extremes(bad="white")
    limits = {"vmin": -0.5, "vmax": max(count, 10) - 0.5}
    _show(ax, cells, pattern.shape, steps, cmap=palette, **limits)
    title = f"{height:,} × {width:,}, {pattern.nnz:,} entries, {count:,} colour{'s' * (count != 1)}"
    ax.set(title=title, xlabel="input", ylabel="output")
    return ax


def coverage(counts: TensorLike, /, *, ax: "Axes | None" = None) -> "Axes":
    """Draw how often each element is used. A cell shows its lowest count, and unused ones are red.

    Examples:
        >>> from functx import patch_counts
        >>> coverage(patch_counts((1, 3, 10, 10), (2, 3), size=3, step=2)).get_title()
        'used 0 to 4 times'

    Args:
        counts: What `patch_counts` returns, with at most two dims longer than 1.
        ax: Where to draw. By default a new figure is made.

    Raises:
        ValueError: If `counts` is empty, or has more than two such dims.
    """
    counts = _drawable(counts, "counts")
    if counts.squeeze().ndim > 2:
        raise ValueError(
            f"counts must have at most two dims longer than 1, got {describe(counts)}; pick a "
            "plane, as in counts[..., 0]"
        )
    counts = torch.atleast_2d(counts.squeeze())
    shape = (counts.shape[0], counts.shape[1])
    ax = _axes(ax)
    steps, most = _cell_size(ax, shape), math.ceil(counts.max())
    levels = max(most, 1)
    colors = _pyplot().get_cmap("viridis", min(levels, 256)).with_extremes(under="crimson")
    cells = _pooled(counts, steps, torch.amin).double()
    image = _show(ax, cells, shape, steps, cmap=colors, vmin=0.5, vmax=levels + 0.5)
    ticks = range(1, levels + 1, math.ceil(levels / 10))
    ax.figure.colorbar(image, ax=ax, label="uses (red: none)", ticks=ticks, extend="min")
    ax.set_title(f"used {counts.min().item():g} to {most} times")
    if shape[0] == 1:
        ax.set_yticks([])
    return ax


def _pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "functx.plot needs matplotlib; install functx with its `plot` extra, or run "
            "`pip install matplotlib`"
        ) from error
    return pyplot


def _axes(ax: "Axes | None") -> "Axes":
    if ax is None:
        return _pyplot().subplots(layout="constrained")[1]
    if not hasattr(ax, "imshow"):
        raise TypeError(f"ax must be one matplotlib Axes, got {describe(ax)}")
    return ax


def _drawable(value: TensorLike, name: str) -> Tensor:
    tensor = as_tensor(value, name).detach().cpu()
    if tensor.numel() == 0:
        raise ValueError(f"{name} is {describe(tensor)}, so there is nothing to draw")
    return tensor


def _is_rows(J: Any) -> bool:
    """Whether `J` is a matrix written as lists of numbers, rather than a tree."""
    while isinstance(J, list | tuple) and J:
        J = J[0]
    return isinstance(J, int | float | complex)


def _cell_size(ax: "Axes", shape: tuple[int, int]) -> tuple[int, int]:
    """Entries per cell. A cell gets two pixels, since a colour bar or a layout will take some."""
    box = ax.get_window_extent()
    return math.ceil(2 * shape[0] / box.height), math.ceil(2 * shape[1] / box.width)


def _pooled(matrix: Tensor, steps: tuple[int, int], reduce: Any) -> Tensor:
    for dim, step in enumerate(steps):
        if step > 1:
            matrix = torch.stack([reduce(part, dim) for part in matrix.split(step, dim)], dim)
    return matrix


def _rasterized(
    rows: Tensor,
    columns: Tensor,
    values: Tensor,
    shape: tuple[int, int],
    steps: tuple[int, int],
    reduce: str,
    empty: float,
) -> Tensor:
    height, width = math.ceil(shape[0] / steps[0]), math.ceil(shape[1] / steps[1])
    cells = values.new_full((height * width,), empty)
    where = rows // steps[0] * width + columns // steps[1]
    return cells.scatter_reduce_(0, where, values, reduce, include_self=False).view(height, width)


def _show(
    ax: "Axes", cells: Tensor, shape: tuple[int, int], steps: tuple[int, int], **style: Any
) -> "AxesImage":
    """Draw `cells` on axes that count the entries of the whole matrix."""
    from matplotlib.ticker import MaxNLocator

    extent = (-0.5, cells.shape[1] * steps[1] - 0.5, cells.shape[0] * steps[0] - 0.5, -0.5)
    style.setdefault("aspect", "equal" if max(shape) <= 3 * min(shape) else "auto")
    image = ax.imshow(cells.numpy(), extent=extent, interpolation="nearest", **style)
    ax.set(xlim=(-0.5, shape[1] - 0.5), ylim=(shape[0] - 0.5, -0.5))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    return image


def _name_columns(ax: "Axes", layout: Unravel) -> None:
    """Mark where each leaf starts, and name the largest of those whose labels would overlap."""
    room = 16 * ax.figure.dpi / 100 * layout.size / ax.get_window_extent().width  # in columns
    labels: dict[float, str] = {}
    parts = sorted(layout.slices.items(), key=lambda item: item[1].start - item[1].stop)
    for name, part in parts:
        middle = (part.start + part.stop - 1) / 2
        if part.stop > part.start and all(abs(middle - other) >= room for other in labels):
            labels[middle] = name
    ticks = sorted(labels)
    ax.set_xticks(ticks, [labels[tick] for tick in ticks], rotation=90)
    edges = {
        edge - 0.5 for name, p in parts if name in labels.values() for edge in (p.start, p.stop)
    }
    ax.vlines(sorted(edges), 0, 1, transform=ax.get_xaxis_transform(), color="0.3", linewidth=0.5)
