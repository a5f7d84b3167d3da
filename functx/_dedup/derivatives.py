"""The derivatives of a function of single rows, at all rows at once, read off its graph.

Row `i` of a `table` `[U, m]` depends on row `i` of a `source` `[U, k]` alone. So one backward pass
with a cotangent of ones in column `j` gives that column's derivative at every row.

These passes come ahead of the user's own, and may be of a kind that plain `f` never gets. So each
graph is looked at first, and only torch's own steps are trusted with such a pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import Node

from functx._core.dtypes import accumulation_dtype
from functx._core.modes import full_precision
from functx._core.products import pull_back
from functx._dedup.probe import Probed
from functx._dedup.watching import NeedsAll
from functx._torch.graph import (
    is_custom,
    leaf_of,
    nodes_below,
    operation_of,
    refuses_backward,
    saved,
)
from functx._torch.kinds import ELEMENTWISE
from functx._torch.questions import anywhere

_LOSS_SCALES = (2.0**7, 2.0**14, 2.0**21)
_POLES = {"Log", "Log10", "Log2", "Pow", "Reciprocal", "Rsqrt", "Sqrt", "Xlogy"}


@dataclass(eq=False)
class Derivatives:
    """Takes the derivatives of one output of `f`."""

    source: Tensor
    f: Probed
    others: int  # how many passes differentiate something else that the output depends on

    def of(self, table: Tensor, create_graph: bool) -> Tensor:
        """`[U, m k]`, in at least float32, from about `min(m, k + 2)` backward passes."""
        source, found = self.source, None
        with full_precision(table.device):  # as in any backward pass
            if table.shape[1] > source.shape[1] + 2 and not self._obstacle(table):
                with torch.enable_grad():  # A vjp is linear, so its derivative is the one wanted.
                    ones = self._tracked_zeros(table) + 1
                    pulled = _vjp(table, source, ones, create_graph=True)
                if not self._obstacle(pulled):
                    found = self._by_columns(pulled, ones, create_graph).mT
            found = self._by_columns(table, source, create_graph) if found is None else found
        dtype = accumulation_dtype(torch.promote_types(table.dtype, source.dtype))
        return found.flatten(1).to(table.device, dtype).contiguous()

    def ahead(
        self, table: Tensor, order: int, forward: bool, open_ended: bool = False
    ) -> list[Tensor]:
        """`table` and its derivatives up to `order`, of which `forward` mode may want some.

        It is `open_ended` if plain autograd may go on to any order in what else `f` reads.

        Raises:
            NeedsAll: If these could give a NaN, a zero or an error where plain `f` gives none.
        """
        tables, total = [table], order + self.others
        nodes = list(nodes_below([table.grad_fn])) if open_ended else []
        if any(map(_is_root_of_zero, nodes)):
            raise NeedsAll("a higher derivative of f is not finite at some value")
        # Near a pole, the third derivative can overflow where the second does not.
        further = any(map(_has_pole, nodes))
        for n in range(1, total + further + 1):
            if obstacle := self._obstacle(tables[-1], trust=not (forward or self.others)):
                if n > total:  # The user's own pass of that order would raise.
                    break
                raise NeedsAll(f"its derivative of order {n} cannot be taken ahead, as {obstacle}")
            if n <= order:
                found = self.of(tables[-1], create_graph=n < total)
            else:  # The other passes send zeros through the graphs of the derivatives.
                found = _vjp(
                    tables[-1], self.source, self._tracked_zeros(tables[-1]), n < total + further
                )
            if anywhere(~found.isfinite()):
                raise NeedsAll(f"the derivative of f of order {n} is not finite at some value")
            if n <= order and torch.float16 in self.f.dtypes:
                self._require_no_underflow(tables[-1], found, torch.bfloat16 in self.f.dtypes)
            tables.append(found)
        return tables[: order + 1]

    def after(self, tables: Sequence[Tensor]) -> Sequence[Tensor]:
        """The tables after the first for plain autograd, which shows its order only as it goes."""
        create_graph = torch.is_grad_enabled()
        if len(tables) > 1 and (self.others or not create_graph):
            return tables[1:]
        return [self.of(tables[0], create_graph)]

    def _by_columns(self, y: Tensor, x: Tensor, create_graph: bool) -> Tensor:
        """`[U, m, k]` for `y` `[U, m]` and `x` `[U, k]`, from `m` passes."""
        # A backward pass that has no derivative says so only if its cotangent requires grad.
        zeros = self._tracked_zeros(y) if create_graph else torch.zeros_like(y)
        basis = torch.eye(y.shape[1], dtype=y.dtype, device=y.device)
        return torch.stack([_vjp(y, x, zeros + row, create_graph) for row in basis], 1)

    def _obstacle(self, y: Tensor, trust: bool = False) -> str | None:
        """What forbids a pass from `y`. With `trust`, the user's own code may run in it."""
        for node in nodes_below([y.grad_fn]):
            if self.f.intact and operation_of(node) in ELEMENTWISE:
                continue
            suspect = refuses_backward(node) or (not trust and is_custom(node))
            if suspect and any(leaf_of(below) is self.source for below in nodes_below([node])):
                return f"it would pass {node.name()}"
        return "f registers a hook" if self.f.hooked and not trust else None

    def _require_no_underflow(self, table: Tensor, found: Tensor, coarse: bool) -> None:
        """A cotangent of ones can vanish in float16, where the user's scaled loss would not."""
        tolerance = 4 * torch.finfo(torch.bfloat16 if coarse else torch.float16).eps
        uneven = (torch.arange(table.shape[1], device=table.device) * 2.39996).cos() + 2
        for scale in [scale for scale in _LOSS_SCALES if 3 * scale < torch.finfo(table.dtype).max]:
            cotangent = torch.zeros_like(table) + (scale * uneven).to(table.dtype)
            with full_precision(table.device):
                pulled = _vjp(table, self.source, cotangent).to(table.device)
            terms = found.detach().view(*table.shape, -1) * cotangent[:, :, None]
            size, gap = terms.abs().sum(1), (terms.sum(1) - pulled).abs()
            if anywhere(~(gap <= tolerance * (size + size.mean(0))) & pulled.isfinite()):
                raise NeedsAll("the derivative of f underflows in float16 without the loss scale")

    def _tracked_zeros(self, like: Tensor) -> Tensor:
        """Zeros that require grad, which they cannot be told to inside a transform."""
        return torch.zeros_like(like) + self.source[:0].sum().to(like)


def _is_root_of_zero(node: Node) -> bool:
    """Whether `node` raises a zero to a fractional power, so that some derivative is infinite."""
    if operation_of(node) != "Pow" or not isinstance(base := saved(node, "self"), Tensor):
        return False
    return not base.is_complex() and anywhere((base == 0) & (saved(node, "exponent").real % 1 != 0))


def _has_pole(node: Node) -> bool:
    operation = operation_of(node)
    if operation == "Div":
        return node.next_functions[-1][0] is not None
    return operation in _POLES


def _vjp(y: Tensor, x: Tensor, cotangent: Tensor, create_graph: bool = False) -> Tensor:
    return pull_back([y], [x], [cotangent], create_graph)[0]
