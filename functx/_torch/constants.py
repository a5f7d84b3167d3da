"""Marks that tell the compiler how to treat a function, set without loading the compiler."""

from collections.abc import Callable
from typing import TypeVar

from torch._C._dynamo import eval_frame

_F = TypeVar("_F", bound=Callable[..., object])


def while_tracing(method: _F) -> _F:
    """Have the compiler run `method` on the real object, without a graph break.

    It suits one that fills a cache, or asks what is running.
    `torch.compiler.assume_constant_result` sets the same mark, but loads the compiler to do so.
    """
    method._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return method


def only_inlined(handler: _F) -> _F:
    """Keep the compiler from compiling a mode's handler by itself, after a graph break.

    It would not tell two attribute getters apart, and answer `x.dtype` with the last `x.ndim`.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(handler.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return handler
