"""What a transform asks before it chooses a path."""

import torch
from torch import Tensor, nn

from functx._torch.running import (
    in_forward_ad,
    in_transform,
    is_exporting,
    is_traced,
    outside_transforms,
)
from functx._torch.wrappers import derivatives_of, is_legacy_batched, whole_batch


def is_replayed() -> bool:
    """Whether any tracer, TorchScript's too, will run these operations again on other values."""
    return is_traced() or torch.jit.is_tracing()


def can_read_values(*tensors: Tensor) -> bool:
    """Whether the values of `tensors` may steer Python. Under `vmap`, read the `whole_batch`."""
    return not (is_replayed() or any(x.is_meta or is_legacy_batched(x) for x in tensors))


def can_read_graph() -> bool:
    """Whether `grad_fn` leads to real nodes. It does under `make_fx`, which hides only values."""
    return not torch.compiler.is_dynamo_compiling()


def is_eager() -> bool:
    """Whether no transform or trace is running, so that a tensor is just its values."""
    return not (is_replayed() or in_transform())


def only_autograd(x: Tensor) -> bool:
    """Whether at most plain reverse mode sees `x`, so that a `backward` rule alone will do."""
    return is_eager() and not (in_forward_ad() or is_legacy_batched(x))


def may_be_differentiated(x: Tensor) -> bool:
    """False only if no derivative can pass through `x`, now or in a later run of a trace."""
    if not (x.dtype.is_floating_point or x.dtype.is_complex):
        return False
    if torch.compiler.is_compiling() and not is_exporting():
        return x.requires_grad or in_transform() or in_forward_ad()  # A change recompiles.
    return is_replayed() or is_legacy_batched(x) or any(derivatives_of(x))


def is_plain(x: object) -> bool:
    """Whether `x` is a dense tensor of a class that leaves torch's operations as they are."""
    if not isinstance(x, Tensor):
        return False
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested


def anywhere(flags: Tensor) -> bool:
    """Whether any flag is set, in any example of any running `vmap`. Meta tensors have none."""
    if not in_transform():
        return not flags.is_meta and bool(torch.func.debug_unwrap(flags).any())
    flags = whole_batch(flags)
    with outside_transforms():
        return not flags.is_meta and bool(flags.any())


def examples_of(*tensors: Tensor) -> int:
    """How many examples the running `vmap`s give the most batched of `tensors`."""
    counts = [torch.func.debug_unwrap(x).numel() // x.numel() for x in tensors if x.numel()]
    return max(counts, default=1)
