"""A pattern's values from one product per colour: seed, multiply, gather.

Rows of one colour share no column, so the product of their sum holds each of their entries alone.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from functx._core.memory import check_fits
from functx._core.products import Chunking, stacked_products
from functx._sparse.checking import Product, check_complete
from functx._sparse.indices import taken
from functx._sparse.plan import Plan
from functx._torch.products import over_first_dim
from functx._torch.running import in_transform

# With no chunk_size, the most numbers that the seeds or the products of one chunk hold.
CHUNK_NUMBERS = 2**24


def by_colors(
    product: Product, plan: Plan, dtype: torch.dtype, chunk_size: int | None, eps: float | None
) -> Tensor:
    """The values `[nnz]`. Unless `eps` is None, one more product checks them to that rounding."""
    count, longest = plan.count + (eps is not None), max(plan.probe.shape[0], plan.width, 1)
    chunk_size = min(chunk_size or max(1, CHUNK_NUMBERS // longest), count)
    what, fix = "the products of one chunk", "pass a smaller chunk_size"
    check_fits(chunk_size * longest * dtype.itemsize, plan.slots.device, what, fix)
    if chunk_size == count:
        seeds = plan.seeds(slice(0, count), dtype)
        (products,) = over_first_dim(lambda seed: [product(seed[0])], [seeds])
        values = _gathered(products, plan.slots)
    else:
        values, products = _in_chunks(product, plan, dtype, count, chunk_size)
    return values if eps is None else check_complete(values, products[-1], product, plan, eps)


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
