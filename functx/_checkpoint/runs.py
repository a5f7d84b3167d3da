"""What the first run of a function and its later ones share: telling which tensors it reads.

A tensor is from outside if no operator of the run made it. A function mode sees each one as it is
passed to torch, and a dispatch mode sees what the operators make.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from functx._torch.running import running_transforms
from functx._torch.settings import eager_stance
from functx._torch.substituting import ENDED, address_of, level_of, substitute_of, unwrappings

# A tensor and its substitute have one shape, so asking for that is no read.
SHAPE_QUERIES = {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "is_nested")}
SHAPE_QUERIES |= {Tensor.size, Tensor.dim, Tensor.numel}
# These are reads, but no use: whether a module makes them can depend on its caches.
QUERIES = {getattr(Tensor, n).__get__ for n in ("dtype", "device", "is_cuda", "requires_grad")}
QUERIES |= {substitute_of}


@contextmanager
def as_written() -> Iterator[None]:
    """Run uncompiled, and all in this thread, so that each run numbers its nodes in one order.

    A device would give a backward pass inside `f` to a thread of its own.
    """
    with eager_stance(), torch.autograd.set_multithreading_enabled(False):
        yield


@dataclass(eq=False)
class Read:
    """An outside tensor, as the first run met it. It keeps no tensor alive."""

    original: weakref.ref[Tensor]
    shape: torch.Size
    requires_grad: bool
    is_argument: bool
    first_use: Any = None  # the first function that it was passed to, other than the `QUERIES`


class Run:
    """What one run has made and read. Reading an address must be hidden from function modes.

    Attributes:
        level: That of the innermost transform around the run.
        outside: By address, the outside tensors that have been met.
        made: The addresses of the plain tensors that operators returned. Many have been freed, but
            a tensor from before the run cannot have the address of one.
    """

    def __init__(self) -> None:
        self.level = len(running_transforms())
        self.outside: dict[int, Read] = {}
        self.made: set[int] = set()

    def peel(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """The wrappers that transforms inside the run have put on `x`, and what is under them."""
        if ENDED < level_of(x) <= self.level:
            return [], x
        layers = unwrappings(x)
        inner = [ENDED, *range(self.level + 1, len(running_transforms()) + 1)]
        # The level of a tensor that an earlier run has read is not that of a running transform.
        ends = [level_of(y) not in inner or address_of(y) in self.outside for y in layers]
        count = ends.index(True)
        return layers[:count], layers[count]
