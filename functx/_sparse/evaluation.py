"""Running `f` once, and taking the values of its pattern from the graph that this records."""

import torch
from torch import Tensor

from functx._core.eager import uncompiled
from functx._core.log import log_slow_path
from functx._sparse.compression import by_colors
from functx._sparse.elements import Use, by_elements
from functx._sparse.pattern import Sparsity
from functx._sparse.problem import Problem
from functx._torch.hooks import hooks_so_far
from functx._torch.questions import can_read_values, may_be_differentiated
from functx._torch.recording import record
from functx._torch.running import in_transform, is_exporting


def evaluate(
    problem: Problem, pattern: Sparsity, purpose: str, chunk_size: int | None, check: bool, use: Use
) -> tuple[Tensor, list[Tensor]]:
    """The values `[nnz]` of the problem's "jacobian" or "hessian", and the tensors of its aux."""
    x, plan, in_graph = problem.x, pattern._plan_for(purpose), []

    def g(x: Tensor) -> tuple[Tensor, list[Tensor]]:
        result = _gradient(problem, x) if purpose == "hessian" else problem.outputs(x)
        in_graph.append(torch.compiler.is_compiling())
        return result

    hooks = hooks_so_far() if can_read_values(x) else None
    call = record(g, x)
    if pattern.shape != (call.y.shape[0], x.shape[0]):
        raise ValueError(
            f"pattern has shape {pattern.shape}, but the matrix has shape "
            f"{(call.y.shape[0], x.shape[0])}; detect the pattern with arguments of these shapes"
        )
    eps = max([torch.finfo(dtype).eps for dtype in problem.dtypes]) if check else None

    values = None
    if in_graph[0] and not (is_exporting() or in_transform() or may_be_differentiated(call.y)):
        from functx._sparse.elements.compiled import by_elements_compiled

        values = by_elements_compiled(call, plan, chunk_size, eps)
    elif hooks is not None and hooks != hooks_so_far():
        log_slow_path("a sparse matrix takes colours, as a hook in f may mix its elements")
    elif hooks is not None:
        values = uncompiled(by_elements)(call, plan, chunk_size, eps, problem.maker, use)
    if values is None:
        # After a graph break in `g`, torch 2.11 would compile the vjp apart from its graph, into 0.
        read = by_colors if in_graph[0] else uncompiled(by_colors)
        values = read(call, pattern, plan, problem.dtypes, chunk_size, eps)
    return values, call.aux


def _gradient(problem: Problem, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """It takes a level of its own, since some functions count levels to know their order."""
    call = record(problem.scalar, x)
    return call.vjp(torch.ones_like(call.y)), call.aux
