"""Who is watching an operation, which decides the kernels that segments and patches may use."""

import torch
from torch import Tensor
from torch._C import _functorch

from functx._core.private import in_forward_ad, in_transform, is_traced


def is_observed() -> bool:
    """Whether a tracer or any other dispatch mode sees each operation.

    What it learns must hold for other values too. torch has no public view of its stack of modes.
    """
    return is_traced() or torch._C._len_torch_dispatch_stack() > 0


def only_autograd() -> bool:
    """Whether at most plain reverse mode is at work, so that a `backward` rule alone will do."""
    return not (is_observed() or in_transform() or in_forward_ad())


def may_be_differentiated(x: Tensor) -> bool:
    """False only if no derivative can pass through `x`.

    A batched tensor never says that it requires grad, so this looks under the wrappers.
    """
    if not (x.is_floating_point() or x.is_complex()):
        return False
    if torch.compiler.is_compiling():
        return x.requires_grad or in_transform()
    while _functorch.is_batchedtensor(x):
        x = _functorch.get_unwrapped(x)
    if _functorch.is_functorch_wrapped_tensor(x) or in_forward_ad():
        return True
    return x.requires_grad and torch.is_grad_enabled()
