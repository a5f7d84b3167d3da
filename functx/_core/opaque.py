"""Operators that the compiler calls as they are, so that their paths may depend on values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functx._torch.running import in_forward_ad, in_transform, is_exporting

# Not `torch.library.custom_op`, whose first call spends a second importing the compiler.
_LIBRARY = torch.library.Library("functx", "FRAGMENT")


def compiles_for_autograd(x: Tensor) -> bool:
    """Whether `torch.compile` is tracing `x` on the CPU, where at most reverse mode will see it.

    Only then may an opaque operator stand for plain ones. It has no rule for a transform, which an
    exported program may yet meet, and another device is left to the fused kernels.
    """
    if not (torch.compiler.is_compiling() and x.is_cpu):
        return False
    return not (is_exporting() or in_transform() or in_forward_ad())


def define_operator(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    batching_rule: Callable[..., Any] | None = None,
) -> str:
    """Define `torch.ops.functx.<name>`, whose kernel may read values, and return its full name.

    `fake` gives empty results of the right shapes. `batching_rule` is as for `register_vmap`.
    """
    name = f"functx::{schema.partition('(')[0]}"
    _LIBRARY.define(schema, tags=[torch.Tag.cudagraph_unsafe])
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, fake, "Meta")
    if batching_rule is not None:
        torch.library.register_vmap(name, batching_rule, lib=_LIBRARY)
    return name


def define_opaque(
    schema: str,
    kernel: Callable[..., Tensor],
    shape: Callable[..., list[int]],
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> None:
    """Define an operator whose one result has the dtype and device of its first argument.

    The compiler's cache on disk does not see `backward`: rename the operator if that changes.

    Args:
        schema: Its name and signature.
        kernel: Computes it, in memory of its own.
        shape: Gives the shape of its result, from the same arguments.
        backward: As for `torch.library.register_autograd`.
        setup_context: Likewise.
    """
    name = define_operator(
        schema,
        lambda *args: kernel(*args).contiguous(),
        lambda *args: args[0].new_empty(shape(*args)),
    )
    if backward is not None:
        torch.library.register_autograd(name, backward, setup_context=setup_context, lib=_LIBRARY)
