"""Linear solves and functions of matrices, which mix nothing between the matrices of a batch."""

from typing import Any

from torch import Tensor

from functx._sparse.detection.step import Step, rule


@rule("linalg_matrix_exp")
def each_matrix(step: Step, a: Tensor) -> Tensor:
    return step.graph.union_over(step.labels(a), [-2, -1])


@rule("linalg_lu_solve")
def lu_solve(step: Step, lu: Tensor, pivots: Tensor, b: Tensor, left: bool, *_: Any) -> Tensor:
    return solve(step, lu, b, None, left)


@rule("linalg_solve_triangular")
def solve(step: Step, a: Tensor, b: Tensor, _: Any, left: bool, *__: Any) -> Tensor:
    """Each right-hand side is solved for alone, with the whole of its matrix."""
    matrix = each_matrix(step, a)
    return step.graph.union(matrix, step.graph.union_over(step.labels(b), [-2 if left else -1]))


@rule("_linalg_solve_ex")
def factor_and_solve(step: Step, a: Tensor, b: Tensor, left: bool, *_: Any) -> list[Tensor]:
    matrix = each_matrix(step, a)
    vectors = len(step.shape) < a.ndim
    sides = step.graph.union_over(step.labels(b), [-1 if vectors or not left else -2])
    return [
        step.graph.union(matrix[..., 0] if vectors else matrix, sides),
        matrix,
        matrix[..., 0],
        matrix[..., 0, 0],
    ]


@rule("cholesky_solve")
def cholesky_solve(step: Step, b: Tensor, factor: Tensor, *_: Any) -> Tensor:
    return solve(step, factor, b, None, True)


@rule("triangular_solve")
def triangular_solve(step: Step, b: Tensor, a: Tensor, *_: Any) -> list[Tensor]:
    return [solve(step, a, b, None, True), step.labels(a)]


@rule("functx::solve")
def sparse_solve(step: Step, values: Tensor, b: Tensor, *_: Any) -> Tensor:
    matrix = step.graph.union_over(step.labels(values), [-1]).unsqueeze(-1)
    return step.graph.union(matrix, step.graph.union_over(step.labels(b), [-1]))
