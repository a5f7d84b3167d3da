"""The values of a pattern's entries, from one product per colour."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp, vmap

from functx._core.chunking import chunks
from functx._core.eager import uncompiled
from functx._portable import batchable_prelu
from functx._sparse.checking import Product, check_complete, disagreement, require, spoiled
from functx._sparse.pattern import Sparsity
from functx._sparse.plan import Plan, uneven
from functx._sparse.problem import Problem
from functx._torch.running import in_transform, is_traced

# With no chunk_size, the most numbers that the seeds or the products of one chunk hold.
_CHUNK_NUMBERS = 2**24

_vjp: Callable[..., Any] = vjp  # Its annotation leaves open how many results it has.


def evaluate(
    g: Callable[[Tensor], tuple[Tensor, Any]],
    problem: Problem,
    pattern: Sparsity,
    plan: Plan,
    chunk_size: int | None,
    check: bool,
) -> tuple[Tensor, Any]:
    """The entries `[nnz]` of the Jacobian of `g` at the problem's point, and the aux of `g`."""
    x, in_graph = problem.x, []

    def noting_the_compiler(x: Tensor) -> tuple[Tensor, Any]:
        result = g(x)
        in_graph.append(torch.compiler.is_compiling())
        return result

    with batchable_prelu():
        y, pull, aux = _vjp(noting_the_compiler, x, has_aux=True)
    if pattern.shape != (y.shape[0], x.shape[0]):
        raise ValueError(
            f"pattern has shape {pattern.shape}, but the matrix has shape "
            f"{(y.shape[0], x.shape[0])}; detect the pattern with arguments of these shapes"
        )
    # After a graph break in `g`, torch 2.11 would compile `pull` apart from its graph, into zeros.
    read = _from_pullback if in_graph[0] else uncompiled(_from_pullback)
    return read(y, pull, problem, pattern, plan, chunk_size, check), aux


def _from_pullback(
    y: Tensor,
    pull: Callable[[Tensor], tuple[Tensor]],
    problem: Problem,
    pattern: Sparsity,
    plan: Plan,
    chunk_size: int | None,
    check: bool,
) -> Tensor:
    x = problem.x
    eps = max([torch.finfo(dtype).eps for dtype in problem.dtypes])

    def rows(seed: Tensor) -> Tensor:
        return pull(seed.to(y.device, y.dtype))[0]

    def entries(product: Product, plan: Plan) -> Tensor:
        values, probed = _read_off(product, plan, x.device, chunk_size, check)
        return values if probed is None else check_complete(values, probed, product, plan, eps)

    if plan.kind != "columns":
        return entries(rows, plan)

    # Columns come from transposing the backward pass, which is linear in its seed. Unlike `jvp`,
    # that is always the matrix that was detected, and asks no forward rule of a custom Function.
    weights = uneven(y.shape[0], y.device).to(y.dtype)
    try:
        pulled, push = _vjp(rows, weights)
        values = entries(lambda seed: push(seed.to(x.dtype))[0].to(x.dtype), plan)
    except RuntimeError:  # torch has no second derivative. Any other fault, rows will meet again.
        pass
    else:
        # A backward pass that cannot be differentiated may also give zeros without a word.
        lost = disagreement(values, pulled, weights, plan.places, plan.lines, eps**0.5)
        if lost is None and not spoiled(values, pulled, plan.lines):
            return values
        if lost is not None and is_traced():
            message = (
                "column {value} was lost, as a backward pass in f cannot be differentiated or the "
                "pattern misses entries; call sparse_jacobian outside torch.compile"
            )
            return require(values, lost[0] > lost[1], message)
    return entries(rows, uncompiled(pattern._plan_for)("rows"))


def _read_off(
    product: Product, plan: Plan, device: torch.device, chunk_size: int | None, probe: bool
) -> tuple[Tensor, Tensor | None]:
    """The entries `[nnz]`, and the product with the plan's probe if that is wanted."""
    slots = plan.slots.to(device)
    chunk_size = chunk_size or max(1, _CHUNK_NUMBERS // max(plan.colors.shape[0], plan.width, 1))
    pieces = chunks(plan.count + probe, chunk_size)
    if len(pieces) > 1:
        slots, order = slots.sort()  # by colour
    parts = []
    for piece in pieces:
        if plan.seeds is None:
            seeds = plan.build_seeds(piece, device)
        else:  # A copy, since a backward pass may write into its cotangent.
            seeds = plan.seeds[piece].to(device, copy=True)
        products = vmap(product)(seeds)
        if len(pieces) == 1:
            return _pick(products, slots), products[-1] if probe else None
        start, stop = plan.starts[piece.start], plan.starts[min(piece.stop, plan.count)]
        parts.append(_pick(products, slots[start:stop] - piece.start * plan.width))
    return _pick(torch.cat(parts), order.argsort()), products[-1] if probe else None


def _pick(products: Tensor, slots: Tensor) -> Tensor:
    """`products.flatten()[slots]`."""
    flat = products.flatten()
    if in_transform():  # Compiled, the gradient of `index_select` mixes the examples of a `vmap`.
        return flat.gather(0, slots)
    if torch.compiler.is_compiling():
        # This makes the compiler store the products, in a vectorised loop. Otherwise it works each
        # entry out on its own, from its slot.
        flat = flat.contiguous().as_strided(flat.shape, (1,))
    return flat.index_select(0, slots)
