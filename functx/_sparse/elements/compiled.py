"""Assembly by elements as steps of a compiled graph.

The compiler's front end cannot read an autograd graph, but its back end can. Saying so loads the
compiler, so this module is imported only while compiling. The products are compiled. Their sum
needs the values of the indices, so it is an operator that runs as it is, and has no derivative.
"""

import hashlib

import torch
from torch import Tensor

from functx._core.opaque import define_opaque
from functx._sparse.elements.assembly import blocks_of
from functx._sparse.elements.chain import Chain
from functx._sparse.elements.choice import Assembler, Indices, indices_of, remember
from functx._sparse.elements.costs import elements_pay
from functx._sparse.elements.reading import read
from functx._sparse.plan import Plan
from functx._torch.recording import Recorded

# Each chain, with the cut that each of its index tensors belongs to. The key is a digest that is
# the same in every process, since compiled code is cached on disk.
_CHAINS: dict[str, tuple[Chain, list[int]]] = {}


def by_elements_compiled(
    call: Recorded, plan: Plan, chunk_size: int | None, eps: float | None
) -> Tensor | None:
    """What `by_elements` gives, for a call that nothing batches or differentiates."""
    nnz = plan.rows.shape[0]
    if _verdict(call.end, call.start, plan.count, nnz, eps is not None).shape[0] == 0:
        return None
    return _values(call.end, call.start, plan.handle, nnz, chunk_size, eps)


@torch.compiler.allow_in_graph
def _verdict(y: Tensor, x: Tensor, colors: int, nnz: int, check: bool) -> Tensor:
    """A tensor that is empty unless elements pay. The front end can branch on its shape."""
    recording = read(y, x)
    pays = recording is not None and elements_pay(
        Chain(recording.outline), int(colors), int(nnz), check, "compiled"
    )
    return torch.empty(int(pays))


@torch.compiler.allow_in_graph
def _values(
    y: Tensor, x: Tensor, handle: Tensor, nnz: int, chunk_size: int | None, eps: float | None
) -> Tensor:
    recording = read(y, x)
    assert recording is not None
    chain = Chain(recording.outline)
    digest = hashlib.sha256(repr(recording.outline).encode()).hexdigest()
    indices = indices_of(chain, recording)
    _CHAINS[digest] = chain, [cut for cut, xs in indices.items() for _ in xs]
    with torch.no_grad():
        blocks = blocks_of(chain, recording.nodes, chunk_size)
    tensors = [index for xs in indices.values() for index in xs]
    return torch.ops.functx.assemble(x.detach(), blocks, tensors, handle, digest, nnz, eps)


def _assemble(
    x: Tensor,
    blocks: list[Tensor],
    tensors: list[Tensor | None],
    handle: Tensor,
    digest: str,
    _: int,
    eps: float | None,
) -> Tensor:
    (chain, cuts), plan = _CHAINS[digest], Plan.with_handle(handle)
    assembler = plan.memory.get(digest) or remember(plan, digest, Assembler(chain, plan))
    indices: Indices = {cut: [] for cut in sorted(chain.cuts)}
    for cut, index in zip(cuts, tensors, strict=True):
        indices[cut].append(index)
    return assembler.values(blocks, assembler.layout(indices, x, limited=False), eps).to(x.dtype)


define_opaque(
    "assemble(Tensor x, Tensor[] blocks, Tensor?[] indices, Tensor handle, str digest, "
    "SymInt nnz, float? eps) -> Tensor",
    _assemble,
    lambda *arguments: [arguments[5]],
)
