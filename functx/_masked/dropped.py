"""Keeping a NaN or an infinite slope in what a mask drops out of what it keeps.

The products are taken in the ordinary way. Only if a NaN shows are they taken again, with
structural zeros. Compiled code cannot go back, and raises then.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from functx._core.guards import checked
from functx._core.log import log_slow_path
from functx._core.zeros import is_spoiled, keep_zeros_structural
from functx._masked.positions import take
from functx._torch.questions import can_read_values
from functx._torch.wrappers import is_recorded

Positions = Sequence[Tensor | None]
_FEW = 2**8  # entries, which take less time to sum than to slice


def kept_and_totals(products: Sequence[Tensor], kept: Positions) -> list[Tensor]:
    """The `kept` positions of each of `products`, and then some of their sums, to look for NaN in.

    A later backward pass gives the other positions a cotangent of 0, and so meets their slopes.
    """
    pairs = list(zip(products, kept, strict=True))
    cut = [x for x, own in pairs if own is not None and can_read_values() and is_recorded(x)]
    return [take(*pair) for pair in pairs] + [x.detach().sum(dtype=torch.float32) for x in cut]


def mended(found: list[Tensor], again: Callable[[], list[Tensor]], start: int) -> list[Tensor]:
    """`found`, unless they or their derivatives may meet 0 × NaN.

    Args:
        found: What `kept_and_totals` gave, stacked over the seeds.
        again: Gives the same with structural zeros.
        start: `nodes_so_far()` before the run of `f` that `again` differentiates.
    """
    firsts = [x[:1] if x.numel() > _FEW else x for x in found]
    if not (can_read_values(*found) and is_spoiled(firsts)):
        return found
    log_slow_path("a Jacobian is taken again, as its products meet a NaN or an infinite slope")
    found = [x + 0.0 for x in again()]  # which leaves no -0.0
    keep_zeros_structural(found, start)
    return found


def refusing_nan(found: list[Tensor], outputs: Sequence[Tensor], rows: Positions) -> list[Tensor]:
    """`found`, in a trace, unless it holds a NaN and the `rows` of `outputs` hold none."""
    nans = [
        take(y, own).isnan().any().to(found[0].device) for y, own in zip(outputs, rows, strict=True)
    ]
    defined = ~torch.stack(nans).any()
    message = (
        "the Jacobian holds a NaN, which may come from an output or an input that a mask drops; "
        "compiled or traced code cannot keep that out, so wrap this call in "
        "torch.compiler.disable, or leave what is dropped out of f"
    )
    flags = [x.isnan().any() & defined.to(x.device) for x in found]
    return [checked(x, bad, bad, message) for x, bad in zip(found, flags, strict=True)]
