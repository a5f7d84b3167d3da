"""The one module that touches torch's private API.

Each name says why the public API does not do, and has a test in `tests/core/test_private.py` that
fails when torch changes it.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import torch
import torch.utils._pytree
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack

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


class Derivatives(NamedTuple):
    """Who is taking derivatives with respect to a tensor."""

    autograd: bool  # `requires_grad`, underneath all transforms
    levels: set[int]  # the levels of `torch.func` transforms, and 0 for `forward_ad`


def derivatives_of(x: Tensor) -> Derivatives:
    """Who differentiates `x`. Its own attributes speak only of the innermost transform."""
    recording, stack, levels = torch.is_grad_enabled(), running_transforms(), set()
    for transform, view in layers(x):
        if transform.kind == "Jvp":
            tracked = _has_tangent(view, inner_transforms=len(stack) - 1 - stack.index(transform))
        else:
            tracked = transform.kind == "Grad" and recording and view.requires_grad
        if tracked:
            levels.add(transform.level)
    x = torch.func.debug_unwrap(x)
    if in_forward_ad() and _has_tangent(x, inner_transforms=len(stack)):
        levels.add(0)
    return Derivatives(recording and x.requires_grad, levels)


def _has_tangent(x: Tensor, inner_transforms: int) -> bool:
    with ExitStack() as suspended:
        for _ in range(inner_transforms):
            suspended.enter_context(temporarily_pop_interpreter_stack())
        return torch.autograd.forward_ad.unpack_dual(x).tangent is not None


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


def mixes_the_batch(module: nn.Module) -> bool:
    """Whether `module` itself takes statistics over its batch.

    The public normalisation layers share only private base classes.
    """
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return module.training or module.running_mean is None
    if isinstance(module, nn.modules.instancenorm._InstanceNorm):
        return module.training and module.track_running_stats
    return False


@contextmanager
def before_each_module(inspect: Callable[[nn.Module], None]) -> Iterator[None]:
    """Call `inspect` on every module that this thread is about to run eagerly.

    `register_module_forward_pre_hook` files each hook under a new key, which would recompile any
    compiled module on every call.
    """
    hooks: dict[Any, Any] = nn.modules.module._global_forward_pre_hooks
    thread = threading.get_ident()
    key = f"functx {thread}"

    def hook(module: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            inspect(module)

    outer = hooks.get(key)
    hooks[key] = hook
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            yield
    finally:
        if outer is None:
            del hooks[key]
        else:
            hooks[key] = outer
