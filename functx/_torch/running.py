"""What is running: `torch.func` transforms, forward mode, a trace."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch._C import _functorch

from functx._torch.constants import while_tracing

_PROXY, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
# An enum's `name` takes longer than all the rest of asking what is running.
_KINDS: dict[Any, Any] = {kind: name for name, kind in _functorch.TransformType.__members__.items()}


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
    return [Transform(_KINDS[entry.key()], entry.level()) for entry in stack]


def transform_count() -> int:
    """`len(running_transforms())`, which is the innermost level, at a fraction of the cost."""
    return _functorch.get_dynamic_layer_stack_depth()


@while_tracing
def derivative_count() -> int:
    """How many of the running transforms take a derivative."""
    return sum(transform.kind in ("Grad", "Jvp") for transform in running_transforms())


def is_functionalized() -> bool:
    """Whether `functionalize` is running, which refuses every custom Function."""
    return any(transform.kind == "Functionalize" for transform in running_transforms())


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
    # Reading the level has compiled code guard on it. But a trace reads it only once, and would
    # miss a later `jvp`, so the answer comes from a call that the compiler makes each time.
    return torch.autograd.forward_ad._current_level >= -1 and _dual_level_is_open()


@while_tracing
def _dual_level_is_open() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether operations are being recorded or faked, so that values must not steer Python.

    `torch.compiler.is_compiling` misses `make_fx`, on which `torch.func.linearize` is built.
    """
    if torch.compiler.is_compiling():
        return True
    mode = torch._C._get_dispatch_mode
    return mode(_PROXY) is not None or mode(_FAKE) is not None


_BEFORE_2_13 = torch.__version__ < "2.13"  # torch's version string compares as a version


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. In torch 2.11 the public call says so of any compile."""
    return torch.compiler._is_exporting_flag if _BEFORE_2_13 else torch.compiler.is_exporting()


def below_autograd() -> bool:
    """Whether the caller is inside a kernel written in Python, where asking for a tangent fails."""
    key = torch._C.DispatchKey.AutogradFunctionality
    return torch._C._dispatch_tls_is_dispatch_key_excluded(key)
