"""Catching on each call a pattern that misses entries, without ever refusing one that does not.

The values predict the product with any seed. Where a probe's product differs, either an entry is
missing or `f` rounds badly. A second product tells which: it seeds only rows that the pattern says
have no entry in the worst column, so rounding in the true entries cannot reach it.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from functx._core.guards import checked
from functx._sparse.indices import summed, taken
from functx._sparse.plan import Plan
from functx._torch.questions import anywhere
from functx._torch.running import is_traced

# From a weight for each row to the weighted sum of the rows.
Product: TypeAlias = Callable[[Tensor], Tensor]


def check_complete(
    values: Tensor, products: Tensor, product: Product, plan: Plan, eps: float
) -> tuple[Tensor, bool]:
    """Raise if the last of `products`, that with the probe, shows a missing entry.

    Return `values`, and whether it may disagree with them for another reason.
    """
    probe, rows, columns, probed = plan.probe, plan.rows, plan.columns, products[-1]
    if plan.probe_at_slots is not None and products.shape[0] > plan.count and not is_traced():
        terms = products[:-1].detach() * plan.probe_at_slots  # Quicker than by the indices.
        if not anywhere(
            (probed.detach() - terms.sum(0)).abs() > _tolerance(eps) * terms.abs().sum(0)
        ):
            return values, False
    suspicion = disagreement(values, probed, probe, rows, columns, _tolerance(eps))
    if suspicion is None:
        return values, False
    gap, noise = suspicion
    suspect = gap > noise
    # Not the largest gap: that may be the rounding of a block of huge entries, as under TF32.
    worst = torch.where(suspect, gap / noise, 0).argmax()
    known = summed((columns == worst).to(probe.dtype), rows, probe.shape[0])
    outside = product(torch.where(known > 0, 0, probe)).detach().abs()
    at_worst = torch.arange(plan.width, device=values.device) == worst
    return require(values, at_worst & suspect & (outside > noise), missing(plan.kind)), True


def check_lacking(
    lacking: Tensor, columns: Tensor, magnitudes: Callable[[], Tensor], eps: float
) -> Tensor:
    """Raise if an entry that a pattern lacks is large, and give those that are small but not noise.

    `columns` and `magnitudes()`, the sums of the absolute values of what was added up, are those
    of all entries. The lacking ones come last.
    """
    if anywhere(lacking != 0):
        sizes, own = magnitudes(), columns[-len(lacking) :]
        sums = summed(sizes, columns, int(columns.max()) + 1)
        noise = with_spill(_tolerance(eps) * sums).gather(0, own)
        checked(lacking, lacking.abs() > noise, own, missing("rows"), error="MissingEntryError")
        return torch.where(lacking.abs() > _tolerance(eps) * sizes[-len(lacking) :], lacking, 0)
    return lacking


def missing(kind: str) -> str:
    """The message for an entry that a plan of this kind lacks."""
    line = "row" if kind == "columns" else "column"
    return f"pattern misses an entry in {line} {{value}}; detect it again for these arguments"


def _tolerance(eps: float) -> float:
    """How small an entry may be, beside the others of its column, and pass for rounding."""
    return min(64 * eps, eps**0.5)


def disagreement(
    values: Tensor, actual: Tensor, weights: Tensor, rows: Tensor, columns: Tensor, rtol: float
) -> tuple[Tensor, Tensor] | None:
    """How far the weighted sum of the rows is from `actual`, and how far rounding may put it.

    Both are per column, and a gap is 0 wherever something is not finite. The result is None if it
    is known that no gap is too large.
    """
    if 0 in (actual.shape[0], weights.shape[0]):
        return None
    # The weights are float32, so these products are no narrower.
    terms = values.detach() * taken(weights.float(), rows)
    zeros = terms.new_zeros(actual.shape)
    gap = (actual.detach() - zeros.scatter_add(0, columns, terms)).abs()
    noise = rtol * zeros.scatter_add(0, columns, terms.abs())
    if not (is_traced() or anywhere(gap > noise)):
        return None
    noise = with_spill(noise)
    return (gap.nan_to_num(0, 0), noise) if is_traced() or anywhere(gap > noise) else None


def with_spill(noise: Tensor) -> Tensor:
    """Each column's rounding error, and what may spill over from other columns, as in an FFT.

    Their geometric mean measures that without letting one huge entry hide what is missing.
    """
    filled = (noise > 0) & noise.isfinite()
    return noise + (torch.where(filled, noise, 1).log().sum() / filled.sum()).exp().nan_to_num(0)


def spoiled(values: Tensor, sums: Tensor, rows: Tensor) -> bool:
    """Whether a value is not finite although the weighted sum of its row is.

    A backward pass that masks a `0 / 0`, as that of `std` does, has a NaN for its derivative.
    """
    if is_traced() or not anywhere(~values.detach().sum().isfinite()):
        return False
    return anywhere(~values.isfinite() & sums.isfinite().gather(0, rows))


def require(values: Tensor, bad: Tensor, message: str) -> Tensor:
    """Return `values`, or raise with the first position at which `bad` is true."""
    places = torch.arange(bad.shape[0], device=bad.device)
    return checked(values, bad, places, message, error="MissingEntryError")
