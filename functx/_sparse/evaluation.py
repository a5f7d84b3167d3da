"""Running `f` once, and taking the values of its pattern from the graph that this records."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp

from functx._core.eager import uncompiled
from functx._sparse.compression import by_colors
from functx._sparse.pattern import Sparsity
from functx._sparse.problem import Problem

_vjp: Callable[..., Any] = vjp  # Its annotation leaves open how many results it has.


def evaluate(
    problem: Problem, pattern: Sparsity, purpose: str, chunk_size: int | None, check: bool
) -> tuple[Tensor, list[Tensor]]:
    """The values `[nnz]` of the problem's "jacobian" or "hessian", and the tensors of its aux."""
    x, in_graph = problem.x, []

    def g(x: Tensor) -> tuple[Tensor, list[Tensor]]:
        result = problem.gradient(x) if purpose == "hessian" else problem.outputs(x)
        in_graph.append(torch.compiler.is_compiling())
        return result

    y, pullback, aux = _vjp(g, x, has_aux=True)
    if pattern.shape != (y.shape[0], x.shape[0]):
        raise ValueError(
            f"pattern has shape {pattern.shape}, but the matrix has shape "
            f"{(y.shape[0], x.shape[0])}; detect the pattern with arguments of these shapes"
        )

    def pull(cotangent: Tensor) -> Tensor:
        return pullback(cotangent.to(y.device, y.dtype))[0]

    # After a graph break in `g`, torch 2.11 would compile `pull` apart from its graph, into zeros.
    read = by_colors if in_graph[0] else uncompiled(by_colors)
    plan = pattern._plans[purpose]
    return read(pull, y, x, pattern, plan, problem.dtypes, chunk_size, check), aux
