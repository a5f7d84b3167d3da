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
        places = torch.arange(x.shape[dim])
        own = places.view(-1, *[1] * (x.ndim - dim % x.ndim))
        step.options = torch.minimum(own, places)
    return scan(step, x, dim)


@rule("linalg_lu_solve")
def lu_solve(step: Step, lu: Tensor, pivots: Tensor, b: Tensor, left: bool, *_: Any) -> Tensor:
    return solve(step, lu, b, None, left)


@rule("linalg_solve_triangular")
def solve(step: Step, a: Tensor, b: Tensor, _: Any, left: bool, *__: Any) -> Tensor:
    """Each right-hand side is solved for alone, with the whole of its matrix."""
    matrix = step.graph.union_over(step.labels(a), [-2, -1])
    return step.graph.union(matrix, step.graph.union_over(step.labels(b), [-2 if left else -1]))


@rule("_linalg_solve_ex")
def factor_and_solve(step: Step, a: Tensor, b: Tensor, left: bool, *_: Any) -> list[Tensor]:
    matrix = step.graph.union_over(step.labels(a), [-2, -1])
    vectors = len(step.shape) < a.ndim
    sides = step.graph.union_over(step.labels(b), [-1 if vectors or not left else -2])
    return [
        step.graph.union(matrix[..., 0] if vectors else matrix, sides),
        matrix,
        matrix[..., 0],
        matrix[..., 0, 0],
    ]


@rule("native_batch_norm")
def batch_norm(step: Step, *arguments: Any) -> Tensor:
    """Never live, so one label will do. Spelling it out would update the statistics twice."""
    return step.graph.union(*[step.graph.union_over(step.labels(x)) for x in arguments])


@rule("functx::solve")
def sparse_solve(step: Step, values: Tensor, b: Tensor, *_: Any) -> Tensor:
    matrix = step.graph.union_over(step.labels(values), [-1]).unsqueeze(-1)
    return step.graph.union(matrix, step.graph.union_over(step.labels(b), [-1]))
