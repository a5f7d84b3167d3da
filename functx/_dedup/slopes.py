"""The derivative of an elementwise function at each distinct value, read off its graph.

`f` maps `sources`, each `[U]`, to a table `[U, m]` whose row `u` depends on the sources at `u`
alone. Its *slopes* are one `[U, m]` tensor for each source. They are found in reverse mode, since
a custom Function need not have a forward rule.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from functx._core.modes import full_precision
from functx._torch.running import outside_transforms
from functx._torch.wrappers import whole_batch

_FEW_COLUMNS = 3  # Transposing the backward pass costs about this many passes.


def find_slopes(table: Tensor, sources: Sequence[Tensor], create_graph: bool) -> list[Tensor]:
    """The slopes of `table`, in a number of passes that does not grow with `m` if `f` allows it."""
    with full_precision(table.device):  # as in a backward pass
        if table.shape[1] > _FEW_COLUMNS and (slopes := _at_once(table, sources, create_graph)):
            return slopes
        return _column_by_column(table, sources, create_graph)


def safe_slopes(table: Tensor, sources: Sequence[Tensor], mixed: bool) -> list[Tensor] | None:
    """The slopes, or None if using them could give a NaN or an error where plain `f` gives none.

    With `mixed`, they are differentiable in whatever else `f` reads. Zeros then flow back through
    their graph even in a first derivative, so that graph must be runnable and finite.
    """
    try:
        slopes = find_slopes(table, sources, create_graph=mixed)
        if not _finite(slopes):
            return None
        if mixed and not _finite(_grad(slopes, sources, [torch.zeros_like(s) for s in slopes])):
            return None
    except RuntimeError:  # `f` has no reverse mode, or no second derivative.
        return None
    if mixed and any(node.name().endswith("::Error") for node in _nodes(slopes)):
        return None  # what `once_differentiable` leaves in a graph
    return slopes


def has_zeros(slope: Tensor) -> bool:
    """Whether `f` is flat anywhere."""
    return not _everywhere(slope != 0)


def has_other_leaves(table: Tensor, sources: Sequence[Tensor]) -> bool:
    """Whether a backward pass from `table` would reach anything but `sources`."""
    leaves = (node.variable for node in _nodes([table]) if hasattr(node, "variable"))
    return table.is_leaf or any(all(leaf is not x for x in sources) for leaf in leaves)


def _column_by_column(table: Tensor, sources: Sequence[Tensor], create_graph: bool) -> list[Tensor]:
    basis = torch.eye(table.shape[1], dtype=table.dtype, device=table.device)
    if create_graph:  # A backward pass with no derivative says so only if its input requires grad.
        basis = basis + _tracked_zero(sources[0]).to(table.dtype)
    columns = [_grad([table], sources, [row.expand(table.shape)], create_graph) for row in basis]
    return [torch.stack(of_source, 1) for of_source in zip(*columns, strict=True)]


def _at_once(table: Tensor, sources: Sequence[Tensor], create_graph: bool) -> list[Tensor] | None:
    """The backward pass is linear in its cotangent, so its own backward pass gives all columns.

    But the backward pass of `f` may refuse to be differentiated or, worse, leave torch on the way.
    So the slopes must reproduce what it gives for an irregular cotangent, or None is returned.
    """
    weights = (torch.arange(table.shape[1], device=table.device) * 2.39996).cos() + 2
    try:
        with torch.enable_grad():
            zero = (_tracked_zero(sources[0]) + torch.zeros_like(table)).to(table.dtype)
            probe = zero + weights.to(table.dtype)
            pulled = _grad([table], sources, [probe], create_graph=True)
        slopes = [_grad([x], [probe], [torch.ones_like(x)], create_graph)[0] for x in pulled]
    except RuntimeError:
        return None
    for slope, wanted in zip(slopes, pulled, strict=True):
        terms = slope.detach() * probe.detach()
        rounding = 16 * max(torch.finfo(x.dtype).eps for x in (slope, wanted))
        size = terms.abs().sum(1)
        if not _everywhere((terms.sum(1) - wanted).abs() <= rounding * (size + size.mean())):
            return None
    return slopes


def _tracked_zero(source: Tensor) -> Tensor:
    """Adding this is how a tensor comes to require grad, inside a transform too."""
    return source[:0].sum()


def _grad(
    ys: Sequence[Tensor], xs: Sequence[Tensor], vs: Sequence[Tensor], create_graph: bool = False
) -> list[Tensor]:
    """`torch.autograd.grad` that keeps the graph and gives constant zeros where there is none."""
    live = [at for at, y in enumerate(ys) if y.requires_grad]
    ys, vs = [ys[at] for at in live], [vs[at] for at in live]
    found = torch.autograd.grad(ys, xs, vs, True, create_graph, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(xs, found, strict=True)]


def _nodes(roots: Sequence[Tensor]) -> Iterator[Any]:
    stack = [root.grad_fn for root in roots]
    seen: set[Any] = {None}
    while stack:
        node: Any = stack.pop()
        if node not in seen:
            seen.add(node)
            yield node
            stack += [parent for parent, _ in node.next_functions]


def _finite(tensors: Sequence[Tensor]) -> bool:
    return all(_everywhere(x.isfinite()) for x in tensors)


def _everywhere(condition: Tensor) -> bool:
    """Whether `condition` holds for every example of every running `vmap`."""
    condition = whole_batch(condition)
    with outside_transforms():
        return bool(condition.all())
