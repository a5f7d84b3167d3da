"""The derivative of a function of single rows, at all rows at once, read off its graph.

Row `i` of a `table` `[U, m]` depends on row `i` of a `source` `[U, k]` alone. So one backward pass
with a cotangent of ones in column `j` gives that column's derivative at every row. Reverse mode is
used since a custom Function need not have a forward rule.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from functx._core.devices import product_eps
from functx._core.dtypes import accumulation_dtype
from functx._core.modes import full_precision
from functx._dedup.stops import NeedsAll
from functx._torch.graph import nodes_below, refuses_backward, results_of
from functx._torch.questions import anywhere

_LOSS_SCALES = (2.0**7, 2.0**14, 2.0**21)


def derivative(table: Tensor, source: Tensor, create_graph: bool) -> Tensor:
    """`[U, m k]`, in at least float32, from about `min(m, k + 2)` backward passes."""
    with full_precision(table.device):  # as in any backward pass
        found = None
        if table.shape[1] > source.shape[1] + 2:
            with suppress(NeedsAll), _trying():
                found = _by_transposing(table, source, create_graph)
        found = _by_columns(table, source, create_graph) if found is None else found
    dtype = accumulation_dtype(torch.promote_types(table.dtype, source.dtype))
    return found.flatten(1).to(table.device, dtype).contiguous()


def derivatives(table: Tensor, source: Tensor, order: int, others: int) -> list[Tensor]:
    """`table` and its derivatives up to `order`.

    `others` is how many passes differentiate something else that `table` depends on. Those send
    zeros through the graphs of the derivatives, even where plain `f` needs no such order.

    Raises:
        NeedsAll: If these tables could give a NaN, a zero or an error where plain `f` gives none.
    """
    tables, half = [table], torch.float16 in _dtypes(table)
    with _trying():
        for n in range(1, order + 1):
            tables.append(derivative(tables[-1], source, create_graph=n < order or others > 0))
            _require_finite(tables[-1], n)
            if half:
                _require_no_underflow(tables[-2], tables[-1], source)
        reached = tables[-1]
        for n in range(1, others + 1):
            zeros = torch.zeros_like(reached) + _tracked_zero(source, reached)
            reached = _vjp(reached, source, zeros, create_graph=n < others)
            _require_finite(reached, order + n)
    if any(map(refuses_backward, nodes_below([later.grad_fn for later in tables[1:]]))):
        raise NeedsAll("a step of f can be differentiated only once")
    return tables


@dataclass(eq=False)
class OnDemand:
    """Derivatives for plain autograd, which shows the order that it needs only as it goes."""

    source: Tensor
    mixed: bool  # whether the tables depend on other tensors that require grad

    def after(self, tables: Sequence[Tensor]) -> Sequence[Tensor]:
        """In a backward pass, the tables after the first, with a graph if the pass makes one."""
        create_graph = torch.is_grad_enabled()
        if len(tables) > 1 and (self.mixed or not create_graph):
            return tables[1:]
        return [derivative(tables[0], self.source, create_graph)]


def reads_other_leaves(table: Tensor, source: Tensor) -> bool:
    """Whether a backward pass from `table` would reach anything but the leaf `source`."""
    leaves = (getattr(node, "variable", source) for node in nodes_below([table.grad_fn]))
    return table.is_leaf or any(leaf is not source for leaf in leaves)


def _by_columns(table: Tensor, source: Tensor, create_graph: bool) -> Tensor:
    """`[U, m, k]`, from `m` passes."""
    basis = torch.eye(table.shape[1], dtype=table.dtype, device=table.device)
    if create_graph:  # A backward pass with no derivative says so only if its input requires grad.
        basis = basis + _tracked_zero(source, table)
    columns = [_vjp(table, source, row.expand(table.shape), create_graph) for row in basis]
    return torch.stack(columns).transpose(0, 1)


def _by_transposing(table: Tensor, source: Tensor, create_graph: bool) -> Tensor | None:
    """`[U, m, k]`, from `k + 1` passes: a vjp is linear, so its derivative is the one wanted.

    But a backward pass may leave torch on the way, so the result must reproduce that vjp.
    """
    with torch.enable_grad():
        cotangent = _tracked_zero(source, table) + _uneven(table).to(table.dtype)
        pulled = _vjp(table, source, cotangent, create_graph=True)
    found = _by_columns(pulled, cotangent, create_graph).mT
    return None if _misses(found, cotangent, pulled, 16 * _rounding(table)) else found


def _require_no_underflow(table: Tensor, found: Tensor, source: Tensor) -> None:
    """A cotangent of ones can vanish in float16, where the user's scaled loss would not."""
    for scale in [scale for scale in _LOSS_SCALES if 3 * scale < torch.finfo(table.dtype).max]:
        cotangent = (scale * _uneven(table)).to(table.dtype)
        with full_precision(table.device):
            pulled = _vjp(table, source, cotangent)
        if _misses(found.view(*table.shape, -1), cotangent, pulled, 4 * _rounding(table)):
            raise NeedsAll("the derivative of f underflows in float16 unless the loss is scaled")


def _require_finite(x: Tensor, order: int) -> None:
    if anywhere(~x.isfinite()):
        raise NeedsAll(f"the derivative of f of order {order} is not finite at some value")


@contextmanager
def _trying() -> Iterator[None]:
    """For backward passes that the user has not asked for, and that may not exist.

    No error is lost: plain `f` raises it again in whichever pass of the user's meets its cause.
    """
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise NeedsAll(f"the derivatives of f cannot be taken ahead: {error!r}") from error


def _misses(found: Tensor, cotangent: Tensor, pulled: Tensor, tolerance: float) -> bool:
    """Whether the derivative `[U, m, k]` contradicts a vjp, where that has not overflowed."""
    found, pulled = found.detach().to(cotangent.device), pulled.detach().to(cotangent.device)
    terms = found.to(accumulation_dtype(found.dtype)) * cotangent.detach()[:, :, None]
    size, gap = terms.abs().sum(1), (terms.sum(1) - pulled).abs()
    return anywhere(~(gap <= tolerance * (size + size.mean(0))) & pulled.isfinite())


def _uneven(table: Tensor) -> Tensor:
    """A cotangent with entries from 1 to 3, in which no two columns are alike."""
    return ((torch.arange(table.shape[1], device=table.device) * 2.39996).cos() + 2).expand_as(
        table
    )


def _dtypes(table: Tensor) -> set[torch.dtype]:
    return {result.dtype for node in nodes_below([table.grad_fn]) for result in results_of(node)}


def _rounding(table: Tensor) -> float:
    """The relative error of the coarsest step in the backward pass of `table`."""
    names = {node.name() for node in nodes_below([table.grad_fn])}
    convolutions = any("Conv" in name or "Rnn" in name for name in names)
    dtypes = [d for d in _dtypes(table) | {table.dtype} if d.is_floating_point or d.is_complex]
    return max(product_eps(dtype, table.device, convolutions) for dtype in dtypes)


def _tracked_zero(source: Tensor, like: Tensor) -> Tensor:
    """Adding this is how a tensor comes to require grad, inside a transform too."""
    return source[:0].sum().to(like)


def _vjp(y: Tensor, x: Tensor, cotangent: Tensor, create_graph: bool = False) -> Tensor:
    """`torch.autograd.grad` that keeps the graph, and gives constant zeros where there is none."""
    found = None
    if y.requires_grad:
        (found,) = torch.autograd.grad(y, x, cotangent, True, create_graph, allow_unused=True)
    return torch.zeros_like(x) if found is None else found
