"""Operators that mix all elements along some dims: reductions, scans, sorts and transforms."""

from typing import Any

import torch
from torch import Tensor

from functx._sparse import setting
from functx._sparse.detection.step import Step, rule


def _along_dims(step: Step, x: Tensor) -> Tensor:
    """The union along the step's `dim`, which is kept. No dim at all means every dim."""
    dim = step.arguments.get("dim")
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return step.graph.union_over(step.labels(x), dims)


@rule("sum nansum mean prod amax amin aminmax argmax argmin any all logsumexp count_nonzero")
@rule("var std var_mean std_mean linalg_vector_norm")
def reduce(step: Step, x: Tensor, *_: Any) -> Tensor:
    return _along_dims(step, x).reshape(step.shape)


@rule("max min median nanmedian kthvalue mode")
def select(step: Step, x: Tensor, *_: Any) -> Tensor:
    if "other" in step.arguments:  # `max(a, b)`
        return step.graph.union(step.labels(x), step.labels(step.arguments["other"]))
    step.options = len(step.results) == 2
    return reduce(step, x)


@rule("sort topk")
def sort(step: Step, x: Tensor, *_: Any) -> Tensor:
    step.options = True
    return _along_dims(step, x)


@rule("_fft_r2c _fft_c2r _fft_c2c")
def fourier(step: Step, x: Tensor, *_: Any) -> Tensor:
    return _along_dims(step, x)


@rule("cumsum cumprod logcumsumexp")
def scan(step: Step, x: Tensor, dim: int, *_: Any) -> Tensor:
    """Each element follows those before it. Doubling the reach keeps the chains of unions short."""
    labels = step.labels(x).movedim(dim, 0)
    reach = 1
    while labels.ndim and reach < len(labels):
        labels = torch.cat([labels[:reach], step.graph.union(labels[reach:], labels[:-reach])])
        reach *= 2
    return labels.movedim(0, dim)


@rule("cummax cummin")
def running_select(step: Step, x: Tensor, dim: int) -> Tensor:
    step.options = True
    if x.ndim and x.numel() * x.shape[dim] <= setting.MAX_ENTRIES:
        along = torch.arange(x.shape[dim])
        own = along.view(-1, *[1] * (x.ndim - dim % x.ndim))
        step.options = torch.minimum(own, along)
    return scan(step, x, dim)


@rule("native_batch_norm cudnn_batch_norm miopen_batch_norm")
def batch_norm(step: Step, *arguments: Any) -> Tensor:
    """Its decomposition would update the running statistics a second time.

    One label for the whole result loses no sparsity, as no backward pass runs this operator.
    """
    return step.graph.union(*[step.graph.union_over(step.labels(x)) for x in arguments])
