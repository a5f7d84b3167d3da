"""Catching a pattern that misses entries, without ever refusing one that does not.

The values predict the product with any seed. Where a probe's product differs, either an entry is
missing or `f` rounds badly. A second product tells which: it seeds only lines that the pattern
says have no entry at the worst place, so rounding in the true entries cannot reach it.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from functx._core.guards import checked
from functx._sparse.plan import Plan
from functx._torch.running import in_transform, is_traced, outside_transforms
from functx._torch.wrappers import whole_batch

# From a weight for each line to the weighted sum of the lines.
Product: TypeAlias = Callable[[Tensor], Tensor]


def check_complete(
    values: Tensor, probed: Tensor, product: Product, plan: Plan, eps: float
) -> Tensor:
    """Return `values`, or raise if `probed`, the product with the probe, shows a missing entry."""
    probe, lines, places = (x.to(values.device) for x in (plan.probe, plan.lines, plan.places))
    suspicion = disagreement(values, probed, probe, lines, places, min(64 * eps, eps**0.5))
    if suspicion is None:
        return values
    gap, noise = suspicion
    suspect = gap > noise
    worst = torch.where(suspect, gap, 0).argmax()
    known = torch.zeros_like(probe).scatter_add(0, lines, (places == worst).to(probe.dtype))
    outside = product(torch.where(known > 0, 0, probe)).detach().abs()
    at_worst = torch.arange(plan.width, device=values.device) == worst
    message = (
        f"pattern misses an entry in {'row' if plan.kind == 'columns' else 'column'} {{value}}; "
        "detect it again for these arguments, or pass check=False if that is meant"
    )
    return require(values, at_worst & suspect & (outside > noise), message)


def disagreement(
    values: Tensor, actual: Tensor, weights: Tensor, lines: Tensor, places: Tensor, rtol: float
) -> tuple[Tensor, Tensor] | None:
    """How far the weighted sum of the lines is from `actual`, and how far rounding may put it.

    Both are per place, and a gap is 0 wherever something is not finite. The result is None if it
    is known that no gap is too large.
    """
    if 0 in (actual.shape[0], weights.shape[0]):
        return None
    # The weights are float32, so these products are no narrower.
    terms = values.detach() * weights.float().gather(0, lines.to(values.device))
    zeros, places = terms.new_zeros(actual.shape), places.to(values.device)
    gap = (actual.detach() - zeros.scatter_add(0, places, terms)).abs()
    noise = rtol * zeros.scatter_add(0, places, terms.abs())
    if not (is_traced() or _anywhere(gap > noise)):
        return None
    # Error also spills over from other places, as in an FFT. Their geometric mean measures that
    # without letting one huge entry hide what is missing elsewhere.
    filled = (noise > 0) & noise.isfinite()
    noise = noise + (torch.where(filled, noise, 1).log().sum() / filled.sum()).exp().nan_to_num(0)
    return (gap.nan_to_num(0, 0), noise) if is_traced() or _anywhere(gap > noise) else None


def spoiled(values: Tensor, sums: Tensor, lines: Tensor) -> bool:
    """Whether a value is not finite although the weighted sum of its line is.

    A backward pass that masks a `0 / 0`, as that of `std` does, has a NaN for its derivative.
    """
    if is_traced() or not _anywhere(~values.detach().sum().isfinite()):
        return False
    return _anywhere(~values.isfinite() & sums.isfinite().gather(0, lines.to(values.device)))


def require(values: Tensor, bad: Tensor, message: str) -> Tensor:
    """Return `values`, or raise with the first position at which `bad` is true."""
    return checked(values, bad, torch.arange(bad.shape[0], device=bad.device), message)


def _anywhere(flags: Tensor) -> bool:
    """Whether any flag is set, in any example of any running `vmap`."""
    flags = whole_batch(flags) if in_transform() else flags
    with outside_transforms():
        return not flags.is_meta and bool(flags.any())
