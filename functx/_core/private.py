"""The one module that touches torch's private API.

Each name says why the public API does not do, and has a test in `tests/core/test_private.py` that
fails when torch changes it.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, NamedTuple

import torch
import torch.utils._pytree
from torch import Tensor
from torch._C import _functorch

# What `torch.func` takes as a tree is defined by this module's registry, which is where libraries
# such as transformers put their containers. It is also the flattener that the compiler traces.
torch_pytree = torch.utils._pytree


class Transform(NamedTuple):
    """A running `torch.func` transform. Levels count from 1, the outermost."""

    kind: Literal["Vmap", "Grad", "Jvp", "Functionalize"]
    level: int


def in_transform() -> bool:
    """Whether any `torch.func` transform is running, which torch has no public way to ask."""
    return torch._C._are_functorch_transforms_active()


def running_transforms() -> list[Transform]:
    """The running transforms, outermost first: they decide which fast paths are exact."""
    stack = _functorch.get_interpreter_stack() or []
    return [Transform(entry.key().name, entry.level()) for entry in stack]  # type: ignore[arg-type]


def layers(x: Tensor) -> Iterator[tuple[Transform, Tensor]]:
    """Each transform that wraps `x`, innermost first, with `x` as that transform sees it.

    Only the wrappers tell whether a tensor is batched or tracked by an outer transform.
    """
    kinds = {transform.level: transform for transform in running_transforms()}
    while _functorch.is_functorch_wrapped_tensor(x):
        transform = kinds.get(_functorch.maybe_get_level(x))
        if transform is not None:  # A wrapper can outlive its transform, and is then inert.
            yield transform, x
        x = _functorch.get_unwrapped(x)


def is_batched(x: Tensor) -> bool:
    """Whether any running `vmap` batches `x`."""
    return any(transform.kind == "Vmap" for transform, _ in layers(x))


def whole_batch(x: Tensor) -> Tensor:
    """The plain tensor under all of `x`'s wrappers, with the dims of every `vmap` in front.

    The outermost `vmap` comes first. Use it under `outside_transforms`, for values that carry no
    derivative: it is how a size that depends on data is read where `.item()` is forbidden.
    """
    batch_dims = []
    while _functorch.is_functorch_wrapped_tensor(x):
        if _functorch.is_batchedtensor(x):
            batch_dims.append(_functorch.maybe_get_bdim(x))
        elif _functorch.is_functionaltensor(x):
            torch._sync(x)
        x = _functorch.get_unwrapped(x)
    with outside_transforms():
        for done, dim in enumerate(reversed(batch_dims)):
            x = x.movedim(done + dim, done)
        return x.detach()


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Run operations on plain tensors without `grad` and `jvp` wrapping their results."""
    with torch._C._DisableFuncTorch():
        yield


def forward_grad_enabled() -> AbstractContextManager[None]:
    """Let an outer forward pass differentiate the `jvp` rule of a custom Function.

    torch switches forward mode off inside such a rule, so `jacfwd(jacfwd(f))` is silently zero.
    """
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def in_forward_ad() -> bool:
    """Whether a `forward_ad.dual_level` is open, so that any plain tensor may carry a tangent."""
    return torch.autograd.forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether operations are being recorded or faked, so that values must not steer Python.

    `torch.compiler.is_compiling` misses `make_fx`, on which `torch.func.linearize` is built.
    """
    if torch.compiler.is_compiling():
        return True
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))
