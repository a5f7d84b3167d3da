"""Who may differentiate a tensor, which decides the kernels that can be used on it."""

import torch
from torch import Tensor

from functx._core.checks import is_inexact
from functx._core.private import (
    derivatives_of,
    in_forward_ad,
    in_transform,
    is_exporting,
    is_legacy_batched,
    is_traced,
)


def only_autograd(x: Tensor) -> bool:
    """Whether at most plain reverse mode sees `x`, so that a `backward` rule alone will do."""
    return not (is_traced() or in_transform() or in_forward_ad() or is_legacy_batched(x))


def may_be_differentiated(x: Tensor) -> bool:
    """False only if no derivative can pass through `x`, now or in a later run of a trace."""
    if not is_inexact(x.dtype):
        return False
    if torch.compiler.is_compiling() and not is_exporting():
        return x.requires_grad or in_transform() or in_forward_ad()  # A change recompiles.
    return is_traced() or torch.jit.is_tracing() or is_legacy_batched(x) or any(derivatives_of(x))
