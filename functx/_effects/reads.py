"""Which tensors a call reads from outside, and how it is handed others in their place.

A tensor is from outside if no operator of the call made it. A function mode sees each one as it is
passed to torch, perhaps inside the wrappers of transforms that the call itself has started.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap

from functx._torch.calls import Calls, map_tensors
from functx._torch.running import running_transforms
from functx._torch.substituting import ENDED, address_of, level_of, substitute_of, unwrappings
from functx._torch.wrappers import storage_id

# A tensor and its substitute have one shape, so asking for that is no read.
SHAPE_QUERIES = {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "is_nested")}
SHAPE_QUERIES |= {Tensor.size, Tensor.dim, Tensor.numel}
# These are reads, but no use: whether a module makes them can depend on its caches.
QUERIES = {getattr(Tensor, n).__get__ for n in ("dtype", "device", "is_cuda", "requires_grad")}
QUERIES |= {substitute_of}


def peel(
    x: Tensor, level: int, is_outside: Callable[[Tensor], bool]
) -> tuple[list[Tensor], Tensor]:
    """The wrappers that a call, begun at `level`, has put on `x`, and the tensor under them.

    Levels are used again, so a wrapper that looks like the call's own may be known to be outside.
    """
    if ENDED < level_of(x) <= level:
        return [], x
    layers, deepest = unwrappings(x), len(running_transforms())
    for at, layer in enumerate(layers[:-1]):
        own = level_of(layer)
        if is_outside(layer) or not (own == ENDED or level < own <= deepest):
            return layers[:at], layer
        deepest = deepest if own == ENDED else own - 1
    return layers[:-1], layers[-1]


def substituting(substitute: Callable[[Tensor], Tensor]) -> Calls:
    """A context in which each call gets `substitute(x)` for each of its tensors."""

    def call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*map_tensors(substitute, args), **map_tensors(substitute, kwargs))

    return Calls(call)


@dataclass(eq=False)
class Read:
    """An outside tensor, as a call first met it. It keeps no tensor alive."""

    original: weakref.ref[Tensor]
    shape: torch.Size
    requires_grad: bool
    is_argument: bool
    is_exposed: bool = False  # to a transform or an operator, past any function mode
    first_use: Any = None  # the first function that it was passed to, other than the `QUERIES`


class Reads:
    """What one call has made and read. Reading an address must be hidden from function modes.

    Attributes:
        level: That of the innermost transform around the call.
        outside: By address, the outside tensors that have been met.
        sharing: By storage, the outside tensors that view it.
    """

    def __init__(self) -> None:
        self.level = len(running_transforms())
        self.outside: dict[int, Read] = {}
        self.sharing: dict[int | None, list[Read]] = {}
        # The plain tensors that operators returned, and their memory. An address is used again.
        self._made: dict[int | None, weakref.ref[Any]] = {}

    def note_result(self, y: Tensor, is_view: bool) -> None:
        """An operator has returned the plain tensor `y`."""
        self._made[address_of(y)] = weakref.ref(y)
        if not is_view and (own := storage_id(y)) is not None and own not in self.sharing:
            self._made[own] = weakref.ref(y.untyped_storage())

    def has_made(self, x: Tensor) -> bool:
        """Also true of an alias that took no operator, such as `nn.Parameter(2 * x)`."""
        x = debug_unwrap(x)
        return self._lives(address_of(x)) or self.has_allocated(x)

    def has_allocated(self, x: Tensor) -> bool:
        """Whether the memory of `x` is the call's own."""
        return self._lives(storage_id(x))

    def _lives(self, address: int | None) -> bool:
        return (known := self._made.get(address)) is not None and known() is not None

    def peel(self, x: Tensor, func: Any) -> tuple[list[Tensor], Tensor]:
        """`peel`, less the wrappers whose transform has ended, which only a pullback still sees."""
        wrappers, outside = peel(x, self.level, lambda y: address_of(y) in self.outside)
        if func is not torch.autograd.grad:
            wrappers = [y for y in wrappers if level_of(y) != ENDED]
        return wrappers, outside
