"""A pattern's values from one product per colour: seed, multiply, gather.

Rows of one colour share no column, so the product of their sum holds each of their entries alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp

from functx._core.devices import product_eps
from functx._core.eager import uncompiled
from functx._core.log import log_slow_path
from functx._core.memory import check_fits
from functx._core.products import Chunking, stacked_products
from functx._sparse.checking import Product, check_complete, disagreement, require, spoiled
from functx._sparse.pattern import Sparsity
from functx._sparse.plan import Plan, uneven
from functx._torch.graph import nodes_below
from functx._torch.questions import can_read_graph
from functx._torch.running import in_transform, is_traced

# With no chunk_size, the most numbers that the seeds or the products of one chunk hold.
CHUNK_NUMBERS = 2**24

_vjp: Callable[..., Any] = vjp  # Its annotation leaves open how many results it has.


def compressed(
    product: Product, plan: Plan, dtype: torch.dtype, chunk_size: int | None, eps: float | None
) -> Tensor:
    """The values `[nnz]`. Unless `eps` is None, one more product checks them to that rounding."""
    count, longest = plan.count + (eps is not None), max(plan.colors.shape[0], plan.width, 1)
    chunk_size = min(chunk_size or max(1, CHUNK_NUMBERS // longest), count)
    what, fix = "the products of one chunk", "pass a smaller chunk_size"
    check_fits(chunk_size * longest * dtype.itemsize, plan.slots.device, what, fix)
    slots, order = (plan.slots, None) if chunk_size == count else plan.slots.sort()
    probed = []

    def gather(chunk: slice, products: Sequence[Tensor]) -> list[Tensor]:
        if chunk.stop > plan.count:
            probed.append(products[0][-1])
        own = slots if order is None else slots[plan.entries_in(chunk)] - chunk.start * plan.width
        return [pick(products[0], own)]

    (values,) = stacked_products(
        lambda seed: [product(seed[0])],
        lambda chunk: [plan.seeds(chunk, dtype)],
        count,
        Chunking(chunk_size),
        keep=gather,
        length=slots.shape[0],
    )
    values = values if order is None else pick(values, order.argsort())
    return values if eps is None else check_complete(values, probed[0], product, plan, eps)


def by_colors(
    pull: Product,
    y: Tensor,
    x: Tensor,
    pattern: Sparsity,
    plan: Plan,
    dtypes: list[torch.dtype],
    chunk_size: int | None,
    eps: float | None,
) -> Tensor:
    """The values `[nnz]` of the Jacobian of `y` in `x`, whose vjp is `pull`."""
    if plan.kind == "columns":
        values = _by_columns(pull, y, x, plan.on(x.device), dtypes, chunk_size, eps)
        if values is not None:
            return values
        log_slow_path("sparse_jacobian takes rows, as f's backward pass cannot be differentiated")
        plan = uncompiled(pattern._plan_for)("rows")
    return compressed(pull, plan.on(x.device), y.dtype, chunk_size, eps)


def _by_columns(
    pull: Product,
    y: Tensor,
    x: Tensor,
    plan: Plan,
    dtypes: list[torch.dtype],
    chunk_size: int | None,
    eps: float | None,
) -> Tensor | None:
    """The values, from the transpose of the backward pass, or None if that has no derivative.

    Unlike `jvp`, this is always the matrix that was detected, and asks no forward rule of a custom
    Function.
    """
    raises = []

    def pull_and_look(cotangent: Tensor) -> Tensor:
        pulled = pull(cotangent.clone())  # A backward pass may write into its cotangent.
        if can_read_graph():
            raises.extend([n for n in nodes_below([pulled.grad_fn]) if n.name() in _RAISING_NODES])
        return pulled

    weights = uneven(y.shape[0], x.device).to(y.dtype)
    pulled, push = _vjp(pull_and_look, weights)
    if raises:
        return None
    try:
        values = compressed(
            lambda v: push(v.to(x.dtype))[0].to(x.dtype), plan, x.dtype, chunk_size, eps
        )
    except NotImplementedError:  # Some of torch's nodes have no derivative, and say so only here.
        return None
    # A backward pass that cannot be differentiated may also give zeros without a word.
    rtol = max([product_eps(dtype, x.device) for dtype in dtypes]) ** 0.5
    lost = disagreement(values, pulled, weights, plan.columns, plan.rows, rtol)
    if lost is None:
        return None if spoiled(values, pulled, plan.rows) else values
    message = (
        "column {value} was lost, as a backward pass in f cannot be differentiated or the "
        "pattern misses entries; call sparse_jacobian outside torch.compile"
    )
    return require(values, lost[0] > lost[1], message) if is_traced() else None


# What `once_differentiable` and an operator without a derivative leave in a graph.
_RAISING_NODES = ("torch::autograd::Error", "torch::autograd::NotImplemented")


def pick(array: Tensor, positions: Tensor) -> Tensor:
    """`array.flatten()[positions]`."""
    flat = array.flatten()
    if in_transform():  # Compiled, the gradient of `index_select` mixes the examples of a `vmap`.
        return flat.gather(0, positions)
    if torch.compiler.is_compiling():
        # This makes the compiler store the array, in a vectorised loop. Otherwise it works each
        # entry out on its own, from its position.
        flat = flat.contiguous().as_strided(flat.shape, (1,))
    return flat.index_select(0, positions)
