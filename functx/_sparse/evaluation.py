"""Running `f` once, and taking the values of its pattern from the graph that this records.

They come by elements where that is cheaper, and otherwise by colours of rows or of columns.
"""

from functools import partial

import torch
from torch import Tensor

from functx._core.devices import product_eps
from functx._core.log import log_slow_path
from functx._effects.hooks import watch_for_hooks
from functx._sparse.auditing import has_slope
from functx._sparse.checking import Product, disagreement, require, spoiled
from functx._sparse.compression import Care, by_colors
from functx._sparse.elements.assembly import by_elements
from functx._sparse.fingerprint import Fingerprint
from functx._sparse.pattern import Sparsity
from functx._sparse.plan import Plan
from functx._sparse.problem import Options, Problem
from functx._torch.constants import while_tracing
from functx._torch.graph import RAISING, nodes_below, nodes_so_far
from functx._torch.questions import anywhere, can_read_graph, can_read_values, may_be_differentiated
from functx._torch.recording import Recorded, record
from functx._torch.running import in_forward_ad, in_transform, is_exporting, is_traced


def evaluate(problem: Problem, pattern: Sparsity, options: Options) -> tuple[Tensor, list[Tensor]]:
    """The values `[nnz]` of the problem's Jacobian or Hessian, and the tensors of its aux."""
    x, g = (
        problem.x,
        partial(_gradient, problem) if options.purpose == "hessian" else problem.outputs,
    )
    has_hook, eager = watch_for_hooks(), can_read_values(x)
    plan, start = pattern._plan_for(options.purpose), nodes_so_far() if eager else None
    audits = eager and options.check and not options.once
    if audits and options.family not in plan.unwatched:
        problem.fingerprint = Fingerprint(x)
    call = record(g, x)
    if pattern.shape != (call.y.shape[0], x.shape[0]):
        raise ValueError(
            f"pattern has shape {pattern.shape}, but the matrix has shape "
            f"{(call.y.shape[0], x.shape[0])}; detect the pattern with arguments of these shapes"
        )
    eps = max([torch.finfo(dtype).eps for dtype in problem.dtypes]) if options.check else None
    is_new = audits and not (problem.fingerprint and problem.fingerprint.is_in(plan.audited))
    values, care = None, Care(options.chunk_size, eps, start, is_new, is_new or options.once)

    # Of all tracers, only the compiler's front end can choose elements.
    compiled = not (can_read_graph() or is_exporting() or in_transform())
    if (eager or compiled) and has_hook():
        log_slow_path("a sparse matrix takes colours, as a hook in f may mix its elements")
    elif compiled and not may_be_differentiated(call.y):
        from functx._sparse.elements.compiled import by_elements_compiled

        values = by_elements_compiled(call, plan, pattern.nnz, options.chunk_size, eps)
    elif eager and (found := by_elements(call, plan, options, eps)):
        values, lacking = found
        if audits and not _is_zero(lacking, plan, options, is_new):
            log_slow_path("a sparse matrix takes colours, to audit entries outside its pattern")
            values, care = None, care._replace(audits=True)
        elif options.family in plan.unwatched:
            return values, call.aux
    if values is None:
        if audits:
            plan.unwatched.discard(options.family)
        values = _colored(call, pattern, options, care, problem.dtypes)
    if is_new and problem.fingerprint:
        problem.fingerprint.add_to(plan.audited)
    return values, call.aux


def _is_zero(lacking: Tensor | None, plan: Plan, options: Options, is_new: bool) -> bool:
    """Whether the entries that assembly finds outside the pattern are zero, with their slopes.

    Only the slopes take enough work for a fingerprint to pay.
    """
    has_slopes = lacking is not None and may_be_differentiated(lacking)
    (plan.unwatched.discard if has_slopes else plan.unwatched.add)(options.family)
    if lacking is None:
        return True
    return not (anywhere(lacking != 0) or ((is_new or in_forward_ad()) and has_slope(lacking)))


def _gradient(problem: Problem, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """It takes a level of its own, since some functions count levels to know their order."""
    call = record(problem.scalar, x)
    return call.vjp(torch.ones_like(call.y)), call.aux


def _colored(
    call: Recorded, pattern: Sparsity, options: Options, care: Care, dtypes: list[torch.dtype]
) -> Tensor:
    y, device = call.y, call.start.device

    def pull(cotangent: Tensor) -> Tensor:
        return call.vjp(cotangent.to(y.device, y.dtype))

    if (plan := pattern._plan_for(options.purpose, device)).kind == "columns":
        if (values := _by_columns(pull, call, plan, dtypes, care)) is not None:
            return values
        log_slow_path("sparse_jacobian takes rows, as f's backward pass cannot be differentiated")
    else:
        is_known = care.start is not None and options.family in plan.asymmetric
        if not is_known and (values := by_colors(pull, y, plan, care)) is not None:
            return values
        plan.asymmetric.add(options.family)
        log_slow_path("sparse_hessian takes rows, as the matrix is not symmetric")
    values = by_colors(pull, y, pattern._plan_for("rows", device), care)
    assert values is not None
    return values


def _by_columns(
    pull: Product, call: Recorded, plan: Plan, dtypes: list[torch.dtype], care: Care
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
        values = by_colors(push, pulled.y, plan, care)
    except NotImplementedError:  # `f` and its backward pass have run, so it is not from those.
        return None
    assert values is not None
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
