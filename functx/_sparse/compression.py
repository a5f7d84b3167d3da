"""A pattern's values from one product per colour: seed, multiply, gather.

Rows of one colour share no column, so the product of their sum holds each of their entries alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functx._core.log import log_slow_path
from functx._core.memory import check_fits
from functx._core.products import Chunking, stacked_products
from functx._core.zeros import is_spoiled, keep_zeros_structural, with_structural_zeros
from functx._sparse.auditing import audit, is_explained, requiring_symmetry
from functx._sparse.checking import Product, check_complete
from functx._sparse.indices import taken
from functx._sparse.plan import Plan
from functx._torch.products import over_first_dim
from functx._torch.questions import may_be_differentiated
from functx._torch.running import in_forward_ad, in_transform

# With no chunk_size, the most numbers that the seeds or the products of one chunk hold.
CHUNK_NUMBERS = 2**24


class Care(NamedTuple):
    """How one call takes its products, and how far it looks for faults."""

    chunk_size: int | None
    eps: float | None  # the rounding of the check, or None for no check
    start: int | None  # `nodes_so_far()` before `f` ran, or None if values cannot be read
    audits: bool = False  # whether the pattern may not fit this run
    is_new: bool = False  # whether no run like this one is known to be symmetric


def by_colors(product: Product, like: Tensor, plan: Plan, care: Care) -> Tensor | None:
    """The values `[nnz]`, or None if the plan counts on a symmetry that the matrix lacks.

    The seeds of `product` are cotangents of `like`.
    """
    values, last = _products(product, plan, like.dtype, care)
    if care.start is None or not is_spoiled([last[-1]]):
        return _checked(values, last, product, plan, like.dtype, care)
    log_slow_path("a sparse matrix is taken again, as its products meet a NaN or an infinite slope")
    structural = with_structural_zeros(lambda seeds: product(seeds[0]), [like])

    def exact(seed: Tensor) -> Tensor:
        return structural([seed]) + 0.0  # which leaves no -0.0

    values, last = _products(exact, plan, like.dtype, care)
    keep_zeros_structural([values], care.start)
    return _checked(values, last, exact, plan, like.dtype, care)


def _checked(
    values: Tensor, last: Tensor, product: Product, plan: Plan, dtype: torch.dtype, care: Care
) -> Tensor | None:
    if care.eps is None:
        return values
    values, disagrees = check_complete(values, last, product, plan, care.eps)
    is_star = plan.kind == "star"
    if care.start is None:
        return requiring_symmetry(values, product, plan, dtype) if is_star else values

    def again(scale: float) -> Tensor:
        return _products(lambda seed: product(seed * scale), plan, dtype, care)[0] / scale

    if care.audits:
        audit(product, plan, dtype, care.chunk_size)
    # An audit holds for all cotangents, but only for the tangents that it saw.
    has_tangents = not care.audits and in_forward_ad() and may_be_differentiated(values)
    may_be_asymmetric = is_star and (care.is_new or (disagrees and not plan.rounds_badly))
    if not (has_tangents or may_be_asymmetric):
        return values
    if is_explained(values, again, product, plan, dtype):
        plan.rounds_badly |= disagrees
        return values
    if not care.audits:
        audit(product, plan, dtype, care.chunk_size)
    return None if is_star else values


def _products(
    product: Product, plan: Plan, dtype: torch.dtype, care: Care
) -> tuple[Tensor, Tensor]:
    """The values, and the last chunk of products, which ends with the probe's if there is one."""
    count, longest = plan.count + (care.eps is not None), max(plan.probe.shape[0], plan.width, 1)
    chunk_size = min(care.chunk_size or max(1, CHUNK_NUMBERS // longest), count)
    what, fix = "the products of one chunk", "pass a smaller chunk_size"
    check_fits(chunk_size * longest * dtype.itemsize, plan.slots.device, what, fix)
    if chunk_size == count:
        seeds = plan.seeds(slice(0, count), dtype)
        (products,) = over_first_dim(lambda seed: [product(seed[0])], [seeds])
        values = _gathered(products, plan.slots)
    else:
        values, products = _in_chunks(product, plan, dtype, count, chunk_size)
    return values, products


def _in_chunks(
    product: Product, plan: Plan, dtype: torch.dtype, count: int, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """The values, gathered from each chunk of products in turn, and the last of those chunks."""
    (slots, order), last = plan.slots.sort(), []

    def gather(chunk: slice, products: Sequence[Tensor]) -> list[Tensor]:
        if chunk.stop == count:
            last.append(products[0])
        own = slots[plan.starts[chunk.start] : plan.starts[min(chunk.stop, plan.count)]]
        return [_gathered(products[0], own - chunk.start * plan.width)]

    (values,) = stacked_products(
        lambda seed: [product(seed[0])],
        lambda chunk: [plan.seeds(chunk, dtype)],
        count,
        Chunking(chunk_size),
        keep=gather,
        length=slots.shape[0],
    )
    return taken(values, order.argsort()), last[0]


def _gathered(products: Tensor, slots: Tensor) -> Tensor:
    flat = products.flatten()
    if torch.compiler.is_compiling() and not in_transform():
        # This makes the compiler store the products, in a vectorised loop. Otherwise it works each
        # entry out on its own, from its slot.
        return flat.contiguous().as_strided(flat.shape, (1,)).index_select(0, slots)
    return taken(flat, slots)
