"""Looking at the modules that a function runs, and at their own tables of tensors."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from functx._torch.settings import ignoring_warning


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

    def hook(module: nn.Module, args: Any) -> None:
        if outer is not None:
            outer(module, args)
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            inspect(module)

    outer = hooks.get(key)
    hooks[key] = hook
    try:
        with ignoring_warning("Using `torch.compile.module.` when there are global"):
            yield
    finally:
        if outer is None:
            del hooks[key]
        else:
            hooks[key] = outer


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict that `functional_call` swaps parameters in. `setattr` takes only a `Parameter`."""
    return module._parameters


def child_table(module: nn.Module) -> dict[str, Any]:
    """Its submodules, which `children()` takes ten times as long to list."""
    return module._modules


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The same for buffers, with those that are None."""
    return module._buffers
