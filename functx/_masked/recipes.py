"""How to compute some entries of a tensor again, for the operations that end a network.

`RULES` maps an operation to a function that gives the recipe of its result, or None.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from functx._masked.positions import take
from functx._torch.questions import is_plain
from functx._torch.wrappers import version_of

MIN_WIDTH = 64  # A narrower head costs less than pruning it.
MIN_SAVING = 4  # Prune when the head is this many times wider than the selection.


@dataclass
class Recipe:
    """How to compute some entries of a tensor again. It holds no reference to that tensor."""

    values_at: Callable[[Tensor], Tensor]  # from flat positions [N] to values [N]
    operands: Sequence[Tensor]  # what `values_at` reads
    width: int  # of the head
    previous: "Recipe | None" = None
    hooked: bool = False

    def __post_init__(self) -> None:
        self.steps: int = 0 if self.previous is None else self.previous.steps + 1
        self.states = [state_of(x) for x in self.operands]

    def holds(self) -> bool:
        """Whether following it now gives what `f` computed, with the same derivatives."""
        unchanged = not self.hooked and self.states == [state_of(x) for x in self.operands]
        return unchanged and (self.previous is None or self.previous.holds())


def state_of(x: Tensor) -> tuple[Any, ...]:
    """What must not change between an operation on `x` and its repetition."""
    kind = x.device.type
    casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return version_of(x), x.grad_fn, x.requires_grad, casting and torch.get_autocast_dtype(kind)


Lookup = Callable[[Any], Recipe | None]  # the recipe of an argument, if it has one


def _head(
    _: Lookup, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
) -> Recipe | None:
    """`F.linear(x, w, b)`, `addmm(b, x, w)`, `x @ w`, or `w @ x` for a vector `x`."""
    if result.ndim == 0 or (width := result.shape[-1]) < MIN_WIDTH:
        return None
    if func is F.linear and len(args) >= 2:
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias")
    elif kwargs or len(args) != (3 if func in _ADDMM else 2):
        return None
    else:
        x, weight, bias = args[-2], args[-1], args[0] if func in _ADDMM else None
    operands = [x, weight] if bias is None else [x, weight, bias]
    if not all(is_plain(t) and t.is_floating_point() for t in operands):
        return None
    by_columns = func is not F.linear and weight.ndim != 1
    if func is not F.linear and weight.ndim == 1:
        x, weight = weight, x
    if weight.ndim != 2 or x.numel() == 0:
        return None
    if bias is not None and bias.shape != (width,):
        return None
    rows = result.numel() // width

    def values_at(positions: Tensor) -> Tensor:
        positions = positions.to(x.device)
        columns = positions % width
        narrow = F.embedding(columns, weight.T if by_columns else weight)  # [N, features]
        product = F.linear(x, narrow, None if bias is None else take(bias, columns))
        product = product.reshape(rows, len(columns))
        return (product if rows == 1 else product.gather(0, positions[None] // width)).squeeze(0)

    return Recipe(values_at, operands, width)


def _rearranged(
    recipe_of: Lookup, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
) -> Recipe | None:
    """An operation that only moves entries: doing it to their positions shows where they went."""
    previous = recipe_of(args[0]) if args else None
    if previous is None or result.dtype != args[0].dtype:
        return None
    shape, rest = args[0].shape, args[1:]
    indices: list[Tensor] = []
    if not _is_constant((*rest, *kwargs.values()), indices):
        return None
    if func in _RESHAPES:
        return Recipe(previous.values_at, [], previous.width, previous)

    def values_at(positions: Tensor) -> Tensor:
        moved = func(_numbered(shape, positions), *rest, **kwargs)
        return previous.values_at(take(moved, positions).long())

    return Recipe(values_at, indices, previous.width, previous)


def _elementwise(
    recipe_of: Lookup, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
) -> Recipe | None:
    """An activation, a cast, or arithmetic with a number or another tensor."""
    shape = result.shape
    recipes = [recipe_of(arg) for arg in args]
    found = [(at, r) for at, r in enumerate(recipes) if r is not None and args[at].shape == shape]
    if not found or result.ndim == 0:
        return None
    at, previous = found[0]
    others = (*args[:at], *args[at + 1 :])
    tensors: list[Tensor] = []
    if not _is_constant(others, tensors) or not _is_constant(tuple(kwargs.values()), None):
        return None
    if func is Tensor.to and tensors:  # `x.to(other)` does not broadcast `other`.
        return None

    seen = None if func in _LINEAR else args[at]

    def values_at(positions: Tensor) -> Tensor:
        picked = [_broadcast_values(other, shape, positions) for other in others]
        operand = previous.values_at(positions)
        if seen is not None:
            operand = _with_values_of(take(seen.detach(), positions), operand)
        return func(*picked[:at], operand, *picked[at:], **kwargs)

    return Recipe(
        values_at, tensors if seen is None else [*tensors, seen], previous.width, previous
    )


def _with_values_of(seen: Tensor, repeated: Tensor) -> Tensor:
    """The values that `f` saw, with the derivatives of `repeated`.

    A narrower product rounds differently, which could move a value across a kink such as `relu`'s.
    """
    return torch.where(repeated.isfinite(), seen - (repeated.detach() - repeated), repeated)


def _broadcast_values(x: Any, shape: torch.Size, positions: Tensor) -> Any:
    """`take(x.expand(shape), positions)`, without a backward pass as large as `shape`."""
    if not isinstance(x, Tensor) or x.ndim == 0:
        return x
    if x.shape != shape:
        positions = take(_numbered(x.shape, positions).expand(shape), positions).long()
    return take(x, positions.to(x.device))


def _numbered(shape: torch.Size, positions: Tensor) -> Tensor:
    size = math.prod(shape)
    dtype = torch.int32 if size < 2**31 else torch.int64
    return torch.arange(size, dtype=dtype, device=positions.device).view(shape)


def _is_constant(value: Any, tensors: list[Tensor] | None) -> bool:
    """Whether `value` cannot change unseen. Its tensors, which show changes, go to `tensors`."""
    if isinstance(value, Tensor):
        if tensors is not None:
            tensors.append(value)
        return tensors is not None and is_plain(value)
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, tuple):
        return all(_is_constant(item, tensors) for item in value)
    return value is None or value is ... or isinstance(value, int | float | str | torch.dtype)


def _named(names: str) -> set[Any]:
    """Each spelling of the operations: as a function, as a method and in `torch.nn.functional`."""
    owners = (torch, Tensor, F)
    found = [getattr(owner, name, None) for name in names.split() for owner in owners]
    return {func for func in found if callable(func)}


_ADDMM = _named("addmm")
_RESHAPES = _named("view reshape flatten unflatten squeeze unsqueeze")  # Flat positions stay.
_MOVES = _named("__getitem__ select narrow transpose t permute movedim")
_LINEAR = _named("add sub neg __rsub__ contiguous clone float double to")
_NONLINEAR = _named(
    "mul div pow square __rtruediv__ __pow__ exp sin cos sigmoid tanh relu leaky_relu elu gelu "
    "silu softplus logsigmoid"
)
RULES = {
    **dict.fromkeys(_named("linear matmul mm mv __matmul__") | _ADDMM, _head),
    **dict.fromkeys(_RESHAPES | _MOVES, _rearranged),
    **dict.fromkeys(_LINEAR | _NONLINEAR, _elementwise),
}
