"""Running `f` once, and taking the values of its pattern from the graph that this records."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.func import grad, vjp

from functx._core.eager import uncompiled
from functx._core.log import log_slow_path
from functx._sparse.compression import by_colors
from functx._sparse.elements import by_elements
from functx._sparse.pattern import Sparsity
from functx._sparse.problem import Problem
from functx._torch.nodes import hooks_so_far
from functx._torch.questions import can_read_values
from functx._torch.running import is_traced

_vjp: Callable[..., Any] = vjp  # Its annotation leaves open how many results it has.


def evaluate(
    problem: Problem,
    pattern: Sparsity,
    purpose: str,
    chunk_size: int | None,
    check: bool,
    once: bool,
) -> tuple[Tensor, list[Tensor]]:
    """The values `[nnz]` of the problem's "jacobian" or "hessian", and the tensors of its aux.

    `once` says that the pattern will serve only this call.
    """
    x, plan, ends, in_graph = problem.x, pattern._plans[purpose], [], []
    g = grad(problem.scalar, has_aux=True) if purpose == "hessian" else problem.outputs

    def recorded(x: Tensor) -> tuple[Tensor, list[Tensor]]:
        y, aux = g(x)
        ends.extend([y, x])
        in_graph.append(torch.compiler.is_compiling())
        return y, aux

    hooks = 0 if is_traced() else hooks_so_far()
    y, pullback, aux = _vjp(recorded, x, has_aux=True)
    if pattern.shape != (y.shape[0], x.shape[0]):
        raise ValueError(
            f"pattern has shape {pattern.shape}, but the matrix has shape "
            f"{(y.shape[0], x.shape[0])}; detect the pattern with arguments of these shapes"
        )
    eps = max([torch.finfo(dtype).eps for dtype in problem.dtypes]) if check else None

    if can_read_values(x) and pattern.nnz:
        if hooks != hooks_so_far():
            log_slow_path("a sparse matrix takes colours, as a hook in f may mix its elements")
        elif (
            values := by_elements(ends[0], ends[1], plan, chunk_size, eps, problem.maker, once)
        ) is not None:
            return values, aux

    def pull(cotangent: Tensor) -> Tensor:
        return pullback(cotangent.to(y.device, y.dtype))[0]

    # After a graph break in `g`, torch 2.11 would compile `pull` apart from its graph, into zeros.
    read = by_colors if in_graph[0] else uncompiled(by_colors)
    return read(pull, y, x, pattern, plan, problem.dtypes, chunk_size, eps), aux
