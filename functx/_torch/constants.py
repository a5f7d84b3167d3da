"""Work that the compiler does once, while it traces, and leaves out of the graph."""

from collections.abc import Callable
from typing import TypeVar

from functx._torch.running import in_forward_ad

_F = TypeVar("_F", bound=Callable[..., object])


def while_tracing(method: _F) -> _F:
    """Have the compiler run `method` on the real object, without a graph break.

    It suits one that fills a cache, or asks what is running.
    `torch.compiler.assume_constant_result` sets the same mark, but loads the compiler to do so.
    """
    method._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return method


@while_tracing
def in_forward_pass() -> bool:
    """`in_forward_ad`, asked each time. A trace reads that once, and so misses a later `jvp`."""
    return in_forward_ad()
