"""Running `f` once, and taking the values of its pattern from the graph that this records.

They come by elements where that is cheaper, and otherwise by colours of rows or of columns.
"""

import torch
from torch import Tensor

from functx._core.devices import product_eps
from functx._core.eager import uncompiled
from functx._core.log import log_slow_path
from functx._effects.hooks import watch_for_hooks
from functx._sparse.checking import Product, disagreement, require, spoiled
from functx._sparse.compression import by_colors
from functx._sparse.elements.assembly import by_elements
from functx._sparse.pattern import Sparsity
from functx._sparse.plan import Plan
from functx._sparse.problem import Options, Problem
from functx._torch.constants import while_tracing
from functx._torch.graph import RAISING, nodes_below
from functx._torch.questions import can_read_graph, can_read_values, may_be_differentiated
from functx._torch.recording import Recorded, record
from functx._torch.running import in_transform, is_exporting, is_traced


def evaluate(problem: Problem, pattern: Sparsity, options: Options) -> tuple[Tensor, list[Tensor]]:
    """The values `[nnz]` of the problem's Jacobian or Hessian, and the tensors of its aux."""
    x, in_graph = problem.x, []

    def g(x: Tensor) -> tuple[Tensor, list[Tensor]]:
        result = _gradient(problem, x) if options.purpose == "hessian" else problem.outputs(x)
        in_graph.append(torch.compiler.is_compiling())
        return result

    has_hook, eager = watch_for_hooks(), can_read_values(x)
    call = record(g, x)
    if pattern.shape != (call.y.shape[0], x.shape[0]):
        raise ValueError(
            f"pattern has shape {pattern.shape}, but the matrix has shape "
            f"{(call.y.shape[0], x.shape[0])}; detect the pattern with arguments of these shapes"
        )
    eps = max([torch.finfo(dtype).eps for dtype in problem.dtypes]) if options.check else None

    values, plan = None, pattern._plan_for(options.purpose)
    # Only the compiler's front end can choose elements, and only if `f` did not break its graph.
    compiled = in_graph[0] and not (can_read_graph() or is_exporting() or in_transform())
    if (eager or compiled) and has_hook():
        log_slow_path("a sparse matrix takes colours, as a hook in f may mix its elements")
    elif compiled and not may_be_differentiated(call.y):
        from functx._sparse.elements.compiled import by_elements_compiled

        values = by_elements_compiled(call, plan, pattern.nnz, options.chunk_size, eps)
    elif eager:
        values = uncompiled(by_elements)(call, plan, options, eps)
    if values is None:
        # After a graph break in `g`, torch 2.11 would compile the vjp apart from its graph, into 0.
        colored = _colored if in_graph[0] else uncompiled(_colored)
        values = colored(call, pattern, options, eps, problem.dtypes)
    return values, call.aux


def _gradient(problem: Problem, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """It takes a level of its own, since some functions count levels to know their order."""
    call = record(problem.scalar, x)
    return call.vjp(torch.ones_like(call.y)), call.aux


def _colored(
    call: Recorded,
    pattern: Sparsity,
    options: Options,
    eps: float | None,
    dtypes: list[torch.dtype],
) -> Tensor:
    y, device, chunk_size = call.y, call.start.device, options.chunk_size

    def pull(cotangent: Tensor) -> Tensor:
        return call.vjp(cotangent.to(y.device, y.dtype))

    if (plan := pattern._plan_for(options.purpose, device)).kind == "columns":
        if (values := _by_columns(pull, call, plan, dtypes, chunk_size, eps)) is not None:
            return values
        log_slow_path("sparse_jacobian takes rows, as f's backward pass cannot be differentiated")
        plan = pattern._plan_for("rows", device)
    return by_colors(pull, plan, y.dtype, chunk_size, eps)


def _by_columns(
    pull: Product,
    call: Recorded,
    plan: Plan,
    dtypes: list[torch.dtype],
    chunk_size: int | None,
    eps: float | None,
) -> Tensor | None:
    """The values, from the transpose of the backward pass, or None if that has no derivative.

    Unlike `jvp`, this is always the matrix that was detected, and asks no forward rule of a custom
    Function. A lacking derivative shows in the graph, or when it is asked for, or only as zeros.
    """
    dtype, weights = call.start.dtype, plan.weights.to(call.y.dtype)
    # The copy lets a backward pass write into its cotangent.
    pulled = record(lambda cotangent: (pull(cotangent.clone()), []), weights)
    if can_read_graph() and any(n.name() in RAISING for n in nodes_below([pulled.end.grad_fn])):
        return None

    def push(tangent: Tensor) -> Tensor:
        return pulled.vjp(tangent.to(dtype)).to(dtype)

    try:
        values = by_colors(push, plan, dtype, chunk_size, eps)
    except NotImplementedError:  # `f` and its backward pass have run, so it is not from those.
        return None
    rtol = max([_product_eps(dtype, weights.device) for dtype in set(dtypes)]) ** 0.5
    lost = disagreement(values, pulled.y, weights, plan.columns, plan.rows, rtol)
    if lost is None:
        return None if spoiled(values, pulled.y, plan.rows) else values
    message = (
        "column {value} was lost, as a backward pass in f cannot be differentiated or the "
        "pattern misses entries; call sparse_jacobian outside torch.compile"
    )
    return require(values, lost[0] > lost[1], message) if is_traced() else None


@while_tracing  # The compiler cannot trace torch's settings of precision.
def _product_eps(dtype: torch.dtype, device: torch.device) -> float:
    return product_eps(dtype, device)
