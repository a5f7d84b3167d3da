"""Assembly by elements as steps of a compiled graph.

The compiler's front end cannot read an autograd graph, but its back end can. Saying so loads the
compiler, so this module is imported only while compiling. The products are compiled, and so is
their sum for a stencil. Where the sum needs the values of indices, it is an operator that runs as
it is, and has no derivative.
"""

from typing import Any

import torch
from torch import Tensor

from functx._core.opaque import define_opaque
from functx._sparse.elements.assembly import assembled, blocks_of
from functx._sparse.elements.chain import Chain
from functx._sparse.elements.costs import elements_pay
from functx._sparse.elements.kept import BY_HANDLE, COMPILED_CHAINS
from functx._sparse.elements.layout import Layout
from functx._sparse.elements.reading import read
from functx._sparse.plan import Plan
from functx._torch.recording import Recorded


def by_elements_compiled(
    call: Recorded, plan: Plan, nnz: int, chunk_size: int | None, eps: float | None
) -> Tensor | None:
    """What `by_elements` gives, for a call that nothing batches or differentiates."""
    y, x = call.end, call.start
    number = _chosen(y, x, plan.count, nnz, eps is not None).shape[0] - 1
    if number < 0:
        return None
    fixed = plan.layouts.fixed(number, x)
    return _values(y, x, number, fixed, plan.layouts.handle, nnz, chunk_size, eps)


@torch.compiler.allow_in_graph
def _chosen(y: Tensor, x: Tensor, colors: int, nnz: int, check: bool) -> Tensor:
    """The front end sees only shapes: the length is 1 + the chain's number, or 0 for colours."""
    graph = read(y, x)
    if graph and elements_pay(graph.chain, int(colors), int(nnz), check, "compiled"):
        return torch.empty(1 + _number_of(graph.chain))
    return torch.empty(0)


@torch.compiler.allow_in_graph
def _values(
    y: Tensor,
    x: Tensor,
    number: int,
    fixed: tuple[Any, ...],
    handle: Tensor,
    nnz: int,
    chunk_size: int | None,
    eps: float | None,
) -> Tensor:
    graph = read(y, x)
    assert graph is not None
    own = _number_of(graph.chain)  # The compiler may have reordered operations since it chose.
    with torch.no_grad():
        blocks = blocks_of(graph, chunk_size)
        if fixed and own == number:
            return assembled(blocks, Layout(*fixed), None)[0].to(x.dtype)
    indices = [index.to(x.device) for index in graph.indices]
    return torch.ops.functx.assemble(x.detach(), blocks, indices, handle, own, nnz, eps)


def _number_of(chain: Chain) -> int:
    if chain not in COMPILED_CHAINS:
        COMPILED_CHAINS.append(chain)
    return COMPILED_CHAINS.index(chain)


def _assemble(
    x: Tensor,
    blocks: list[Tensor],
    indices: list[Tensor],
    handle: Tensor,
    number: int,
    _: int,
    eps: float | None,
) -> Tensor:
    chain, layouts = COMPILED_CHAINS[number], BY_HANDLE[int(handle)]
    layout = layouts.of(chain, indices, x.dtype, x.device, limited=False)
    assert layout is not None
    return assembled(blocks, layout, eps)[0].to(x.dtype)


define_opaque(
    "assemble(Tensor x, Tensor[] blocks, Tensor[] indices, Tensor handle, int number, SymInt nnz, "
    "float? eps) -> Tensor",
    _assemble,
    lambda *arguments: [arguments[5]],
)
