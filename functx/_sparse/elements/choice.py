"""Choosing between elements and colours, and keeping what a later call can use again."""

import math
from typing import Any

import torch
from torch import Tensor

from functx._core.dtypes import accumulation_dtype
from functx._core.log import log_slow_path
from functx._sparse.elements.assembly import assembled, blocks_of
from functx._sparse.elements.chain import Chain
from functx._sparse.elements.costs import Use, elements_pay, expected_size
from functx._sparse.elements.layout import Layout, laid_out, multiplied_out
from functx._sparse.elements.reading import Recording, read
from functx._sparse.elements.rules import RULES
from functx._sparse.plan import Plan
from functx._sparse.setting import TooDenseError, plain_tensors
from functx._torch.recording import Recorded
from functx._torch.running import outside_transforms
from functx._torch.wrappers import is_batched, whole_batch

_KEPT = 4  # how many outlines, or functions that take colours, one pattern remembers

Indices = dict[int, list[Tensor | None]]


class Assembler:
    """The chain of one outline, and its layout for the indices that it met last."""

    def __init__(self, chain: Chain, plan: Plan) -> None:
        self.chain = chain
        self._rows, self._columns = plan.coordinates()
        self._last: tuple[Any, list[Tensor], Layout] | None = None

    def values(self, blocks: list[Tensor], layout: Layout, eps: float | None) -> Tensor:
        """The values `[nnz]`."""
        return assembled(blocks, layout, len(self._rows), eps)

    def layout(self, indices: Indices, x: Tensor, limited: bool = True) -> Layout:
        """The layout for these plain indices of the cuts, in the type and on the device of `x`.

        Raises:
            TooDenseError: If it is `limited`, and far larger than its shapes suggest.
        """
        dtype, device = x.dtype, x.device
        tensors = [x for xs in indices.values() for x in xs if x is not None]
        key, last = (dtype, device, [(x.dtype, x.device) for x in tensors]), self._last
        with outside_transforms():
            if last and last[0] == key and all(map(torch.equal, tensors, last[1])):
                return last[2]
        limit = 8 * expected_size(self.chain).entries + 2**20 if limited else math.inf
        with plain_tensors():
            on_host = {at: [x if x is None else x.cpu() for x in xs] for at, xs in indices.items()}
            terms = multiplied_out(self.chain, on_host, limit)
            wide = accumulation_dtype(dtype)
            layout = laid_out(self.chain, terms, self._rows, self._columns, wide, device)
            self._last = key, [x.clone() for x in tensors], layout
        return layout


def by_elements(
    call: Recorded, plan: Plan, chunk_size: int | None, eps: float | None, maker: Any, use: Use
) -> Tensor | None:
    """The values `[nnz]` of the Jacobian of a call, or None where colours are the better way.

    Args:
        call: From `[n]` to `[m]`.
        plan: The pattern's colouring, which also keeps what is learnt here.
        chunk_size: The most products to take at once.
        eps: The rounding that the check allows, or None for no check.
        maker: Stands for the function. Once that has taken colours, its graph is not read again.
        use: Whether the pattern will serve only this call.
    """
    x, check = call.start, eps is not None
    reason = plan.memory.get((maker, check))
    if reason is None and (recording := read(call.end, x)):
        outline = recording.outline
        assembler = plan.memory.get(outline)
        chain = assembler.chain if assembler else Chain(outline)
        indices = indices_of(chain, recording)
        if not (assembler or elements_pay(chain, plan.count, len(plan.rows), check, use)):
            reason = remember(plan, (maker, check), _why_not(chain, indices))
        elif any(x is not None and is_batched(x) for xs in indices.values() for x in xs):
            reason = "vmap gives each example other indices"
        else:
            assembler = assembler or remember(plan, outline, Assembler(chain, plan))
            plain = {
                at: [x if x is None else whole_batch(x) for x in xs] for at, xs in indices.items()
            }
            try:
                layout = assembler.layout(plain, x)
            except TooDenseError:
                reason = remember(plan, (maker, check), "too many elements meet at one index")
            else:
                blocks = blocks_of(chain, recording.nodes, chunk_size)
                return assembler.values(blocks, layout, eps).to(x.dtype)
    if reason:
        log_slow_path("a sparse matrix takes %s colours, not elements: %s", plan.count, reason)
    return None


def indices_of(chain: Chain, recording: Recording) -> Indices:
    """The index tensors of each cut."""
    return {cut: recording.tensors[cut] for cut in sorted(chain.cuts)}


def remember(plan: Plan, key: Any, value: Any) -> Any:
    """Keep `value` with `plan`, in place of the oldest if need be, and return it."""
    # A new dict, as another thread may be reading the old one.
    plan.memory = dict([*list(plan.memory.items())[1 - _KEPT :], (key, value)])
    return value


def _why_not(chain: Chain, indices: Indices) -> str:
    """Why a function that gathers or scatters takes colours, or "" if it does neither."""
    if not any(indices.values()):
        return ""
    operations = chain.outline.operations
    unknown = {op.name: None for op in operations if op.name not in RULES and op.operands}
    if unknown:
        return f"{', '.join(unknown)} may mix the elements"
    rows = max([stage.products for stage in chain.stages.values()])
    return f"blocks of {rows} rows would be no cheaper"
