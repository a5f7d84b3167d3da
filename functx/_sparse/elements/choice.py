"""Choosing between elements and colours, and keeping what a later call can use again."""

from typing import Any

import torch
from torch import Tensor

from functx._core.checks import accumulation_dtype
from functx._core.log import log_slow_path
from functx._sparse.elements.assembly import assembled, blocks_of
from functx._sparse.elements.chain import Chain
from functx._sparse.elements.costs import cost_of_colors, cost_of_elements, expected_size
from functx._sparse.elements.layout import Layout, laid_out, multiplied_out
from functx._sparse.elements.reading import Outline, Recording, read
from functx._sparse.elements.rules import RULES
from functx._sparse.plan import Plan
from functx._sparse.setting import TooDenseError, plain_tensors
from functx._torch.wrappers import is_batched, whole_batch

_KEPT = 8  # how many outlines, or functions that take colours, one pattern remembers

Indices = dict[int, list[Tensor | None]]


class Assembler:
    """The chain of one outline, and its layout for the indices that it met last."""

    def __init__(self, outline: Outline, plan: Plan, once: bool = False) -> None:
        self.chain = Chain(outline)
        self._rows, self._columns = plan.coordinates()
        self._limit = 8 * expected_size(self.chain).entries + 2**20
        self._last: tuple[Any, list[Tensor], Layout] | None = None
        colors = cost_of_colors(self.chain, plan.count, len(self._rows))
        self.pays = cost_of_elements(self.chain, once) < colors

    def values(self, blocks: list[Tensor], layout: Layout, eps: float | None) -> Tensor:
        """The values `[nnz]`."""
        return assembled(blocks, layout, len(self._rows), eps)

    def layout(self, indices: Indices, like: Tensor) -> Layout:
        """The layout for these indices of the cuts, and for values `like` this."""
        dtype, last = accumulation_dtype(like.dtype), self._last
        plain = {at: [x if x is None else whole_batch(x) for x in xs] for at, xs in indices.items()}
        tensors = [x for xs in plain.values() for x in xs if x is not None]
        key = dtype, like.device, [(x.dtype, x.device) for x in tensors]
        with plain_tensors():
            if last and last[0] == key and all(map(torch.equal, tensors, last[1])):
                return last[2]
            on_host = {at: [x if x is None else x.cpu() for x in xs] for at, xs in plain.items()}
            terms = multiplied_out(self.chain, on_host, self._limit)
            layout = laid_out(self.chain, terms, self._rows, self._columns, dtype, like.device)
            self._last = key, [x.clone() for x in tensors], layout
        return layout


def by_elements(
    y: Tensor,
    x: Tensor,
    plan: Plan,
    chunk_size: int | None,
    eps: float | None,
    maker: Any,
    once: bool,
) -> Tensor | None:
    """The values `[nnz]` of the Jacobian of `y` in `x`, or None where colours are the better way.

    Args:
        y: `[m]`, with the graph that leads to it.
        x: `[n]`, where that graph starts.
        plan: The pattern's colouring, which also keeps what is learnt here.
        chunk_size: The most products to take at once.
        eps: The rounding that the check allows, or None for no check.
        maker: Stands for the function. Once that has taken colours, its graph is not read again.
        once: Whether the pattern will serve only this call.
    """
    reason = plan.memory.get(maker)
    if reason is None and (recording := read(y, x)):
        assembler = assembler_for(recording.outline, plan, once)
        indices = indices_of(assembler.chain, recording)
        if not assembler.pays:
            reason = _remember(plan, maker, _why_not(assembler.chain, indices))
        elif any(x is not None and is_batched(x) for xs in indices.values() for x in xs):
            reason = "vmap gives each example other indices"
        else:
            try:
                layout = assembler.layout(indices, x)
            except TooDenseError:
                reason = _remember(plan, maker, "too many elements meet at one index")
            else:
                blocks = blocks_of(assembler.chain, recording.nodes, chunk_size)
                return assembler.values(blocks, layout, eps).to(x.dtype)
    if reason:
        log_slow_path("a sparse matrix takes %s colours, not elements: %s", plan.count, reason)
    return None


def assembler_for(outline: Outline, plan: Plan, once: bool = False) -> Assembler:
    """The one that `plan` has for this outline, or a new one."""
    return plan.memory.get(outline) or _remember(plan, outline, Assembler(outline, plan, once))


def indices_of(chain: Chain, recording: Recording) -> Indices:
    """The index tensors of each cut."""
    return {cut: recording.tensors[cut] for cut in sorted(chain.cuts)}


def _remember(plan: Plan, key: Any, value: Any) -> Any:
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
