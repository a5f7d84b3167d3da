"""Who may differentiate a tensor, which decides the kernels that segments and patches can use."""

import torch
from torch import Tensor
from torch._C import _functorch

from functx._core.checks import is_inexact
from functx._core.private import derivatives_of, in_forward_ad, in_transform, is_traced


def only_autograd(x: Tensor) -> bool:
    """Whether at most plain reverse mode sees `x`, so that a `backward` rule alone will do."""
    return not (is_traced() or in_transform() or in_forward_ad() or _in_batched_backward(x))


def may_be_differentiated(x: Tensor) -> bool:
    """False only if no derivative can pass through `x`, now or in a later run of a trace."""
    if not is_inexact(x.dtype):
        return False
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        return x.requires_grad or in_transform() or in_forward_ad()  # A change recompiles.
    return (
        is_traced() or torch.jit.is_tracing() or _in_batched_backward(x) or any(derivatives_of(x))
    )


def _in_batched_backward(x: Tensor) -> bool:
    """Whether `x` is batched by `is_grads_batched` or `vectorize`, which use an older `vmap`.

    Such a tensor hides its `requires_grad`, so a custom Function would silently cut its graph.
    """
    return _functorch.is_legacy_batchedtensor(x)
