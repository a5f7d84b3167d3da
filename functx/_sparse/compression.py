"""A pattern's values from one product per colour: seed, multiply, gather.

Rows of one colour share no column, so the product of their sum holds each of their entries alone.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from functx._core.devices import product_eps
from functx._core.log import log_slow_path
from functx._core.memory import check_fits
from functx._core.products import Chunking, stacked_products
from functx._sparse.checking import Product, check_complete, disagreement, require, spoiled
from functx._sparse.pattern import Sparsity
from functx._sparse.plan import Plan
from functx._torch.graph import nodes_below
from functx._torch.questions import can_read_graph
from functx._torch.recording import Recorded, record
from functx._torch.running import in_transform, is_traced

# With no chunk_size, the most numbers that the seeds or the products of one chunk hold.
CHUNK_NUMBERS = 2**24

# What `once_differentiable` and an operator without a derivative leave in a graph.
_RAISING = ("torch::autograd::Error", "torch::autograd::NotImplemented")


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
    call: Recorded,
    pattern: Sparsity,
    plan: Plan,
    dtypes: list[torch.dtype],
    chunk_size: int | None,
    eps: float | None,
) -> Tensor:
    """The values `[nnz]` of the Jacobian of a call, whose leaves have these `dtypes`."""
    y, device = call.y, call.start.device

    def pull(cotangent: Tensor) -> Tensor:
        return call.vjp(cotangent.to(y.device, y.dtype))

    if plan.kind == "columns":
        values = _by_columns(pull, call, plan.on(device), dtypes, chunk_size, eps)
        if values is not None:
            return values
        log_slow_path("sparse_jacobian takes rows, as f's backward pass cannot be differentiated")
        plan = pattern._plan_for("rows")
    return compressed(pull, plan.on(device), y.dtype, chunk_size, eps)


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
    Function.
    """
    dtype, weights = call.start.dtype, plan.weights.to(call.y.dtype)
    # The copy lets a backward pass write into its cotangent.
    pulled = record(lambda cotangent: (pull(cotangent.clone()), []), weights)
    if can_read_graph() and any(n.name() in _RAISING for n in nodes_below([pulled.end.grad_fn])):
        return None
    try:
        values = compressed(
            lambda v: pulled.vjp(v.to(dtype)).to(dtype), plan, dtype, chunk_size, eps
        )
    except NotImplementedError:  # Some of torch's nodes have no derivative, and say so only here.
        return None
    # A backward pass that cannot be differentiated may also give zeros without a word.
    rtol = max([product_eps(dtype, weights.device) for dtype in set(dtypes)]) ** 0.5
    lost = disagreement(values, pulled.y, weights, plan.columns, plan.rows, rtol)
    if lost is None:
        return None if spoiled(values, pulled.y, plan.rows) else values
    message = (
        "column {value} was lost, as a backward pass in f cannot be differentiated or the "
        "pattern misses entries; call sparse_jacobian outside torch.compile"
    )
    return require(values, lost[0] > lost[1], message) if is_traced() else None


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
