"""Work that the compiler does once, while it traces, and leaves out of the graph."""

from collections.abc import Callable
from typing import TypeVar

_F = TypeVar("_F", bound=Callable[..., None])


def while_tracing(method: _F) -> _F:
    """Have the compiler run `method` on the real object, without a graph break.

    It suits a method that fills a cache. `torch.compiler.assume_constant_result` sets the same
    mark, but loads the compiler to do so.
    """
    method._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return method
