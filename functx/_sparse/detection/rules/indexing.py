"""Operators that read or write at the positions that a tensor of indices gives."""

from typing import Any

import torch
from torch import Tensor

from functx._sparse.detection.graph import FIXED, highest, is_live, positions
from functx._sparse.detection.step import Step, rule
from functx._torch.calls import tensors_in


def _varies(step: Step, indices: Any) -> bool:
    return any(highest(step.labels(x)) != FIXED for x in tensors_in(indices))


def _anywhere(step: Step, labels: Tensor, indices: Any, dim: int | None = None) -> Tensor:
    """What `labels` become when varying `indices` move them anywhere, or anywhere along `dim`."""
    labels = step.graph.union_over(labels, None if dim is None else [dim])
    for x in tensors_in(indices):
        shadow = step.shadows.find(x)
        if shadow is not None and _varies(step, x):
            if is_live(labels) and (dim is None or not shadow.chosen):
                step.blame(f"indexes by the input's values ({shadow.source})")
            labels = step.graph.union(labels, step.graph.union_over(step.labels(x)))
    return labels


def _write(step: Step, x: Tensor, targets: Tensor, labels: Tensor, keep: bool) -> Tensor:
    """`x` with `labels` sent to its flat `targets`, joining what is there if `keep` is set."""
    sent = step.graph.union_by(labels, targets, x.numel())
    old = step.labels(x).flatten()
    return step.graph.union(
        old if keep else old.index_fill(0, targets.flatten(), FIXED), sent
    ).view(x.shape)


def _on_cpu(indices: list[Tensor | None]) -> list[Tensor | None]:
    return [None if x is None else x.cpu() for x in indices]


@rule("index _unsafe_index")
def index(step: Step, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    if _varies(step, indices):
        return _anywhere(step, step.labels(x), indices)
    return torch.ops.aten.index(step.labels(x), _on_cpu(indices))


@rule("take masked_select")
def take(step: Step, x: Tensor, indices: Tensor) -> Tensor:
    if _varies(step, indices):
        return _anywhere(step, step.labels(x), indices)
    return step.op(step.labels(x), indices.cpu())


@rule("index_select")
def index_select(step: Step, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    if _varies(step, indices):
        return _anywhere(step, step.labels(x), indices, dim)
    return step.labels(x).index_select(dim, indices.cpu())


@rule("gather")
def gather(step: Step, x: Tensor, dim: int, indices: Tensor, *_: Any) -> Tensor:
    labels = step.labels(x)
    if not _varies(step, indices):
        return labels.gather(dim, indices.cpu())
    options = step.shadows.options(indices)
    if options is None:
        return _anywhere(step, labels, indices, dim).gather(dim, torch.zeros(step.shape).long())
    reached = torch.stack([labels.gather(dim, option) for option in options.unbind(-1)])
    return step.graph.union(step.graph.union_over(reached, [0])[0], step.labels(indices))


@rule("index_put _index_put_impl _unsafe_index_put")
def index_put(
    step: Step, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool, *_: Any
) -> Tensor:
    if _varies(step, indices):
        return step.graph.union(step.labels(x), _anywhere(step, step.labels(values), indices))
    targets = torch.ops.aten.index(positions(x.shape), _on_cpu(indices))
    return _write(step, x, targets, step.labels(values), accumulate)


@rule("put")
def put(step: Step, x: Tensor, indices: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    if _varies(step, indices):
        return step.graph.union(step.labels(x), _anywhere(step, step.labels(values), indices))
    targets = positions(x.shape).take(indices.cpu()).flatten()
    return _write(step, x, targets, step.labels(values).flatten(), accumulate)


@rule("masked_scatter")
def masked_scatter(step: Step, x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    if _varies(step, mask):
        return step.graph.union(step.labels(x), _anywhere(step, step.labels(values), mask))
    return step.labels(x).masked_scatter(mask.cpu(), step.labels(values))


@rule("masked_scatter_backward")
def masked_scatter_backward(step: Step, grad: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    if _varies(step, mask):
        return _anywhere(step, step.labels(grad), mask)
    return step.op(step.labels(grad), mask.cpu(), shape)


def _keeps_old(step: Step) -> bool:
    """Whether a scatter joins what it sends with what is there, or overwrites that."""
    if "include_self" in step.arguments:
        return step.arguments["include_self"]
    return "reduce" in step.arguments or "_add" in str(step.op)


@rule("scatter scatter_add scatter_reduce")
def scatter(step: Step, x: Tensor, dim: int, indices: Tensor, values: Any, *_: Any) -> Tensor:
    if not indices.numel():
        return step.labels(x)
    labels, targets = torch.atleast_1d(step.labels(values)), torch.atleast_1d(positions(x.shape))
    indices = torch.atleast_1d(indices)
    if isinstance(values, Tensor):  # They may be larger than the indices.
        labels = labels[tuple(map(slice, indices.shape))]
    labels = labels.expand(indices.shape)
    if not _varies(step, indices):
        return _write(step, x, targets.gather(dim, indices.cpu()), labels, _keeps_old(step))
    options = step.shadows.options(indices)
    if options is None:
        labels = _anywhere(step, labels, indices, dim)
        reach = tuple(
            slice(None if d == dim % indices.ndim else n) for d, n in enumerate(indices.shape)
        )
        return _write(step, x, targets[reach], labels, keep=True)
    reached = torch.stack([targets.gather(dim, option) for option in options.unbind(-1)])
    return _write(step, x, reached, step.graph.union(labels, step.labels(indices)), keep=True)


@rule("index_add index_copy index_fill index_reduce")
def index_scatter(step: Step, x: Tensor, dim: int, indices: Tensor, values: Any, *_: Any) -> Tensor:
    labels = step.labels(values)
    if _varies(step, indices):
        return step.graph.union(step.labels(x), _anywhere(step, labels, indices, dim))
    targets = torch.atleast_1d(positions(x.shape)).movedim(dim, 0)[indices.cpu().flatten()]
    return _write(step, x, targets.movedim(0, dim), labels, _keeps_old(step))
