"""Selecting outputs so that the backward pass skips the rest of a wide last layer.

`call_and_select(f, mask)` equals `select(f(), mask)`. Call it where derivatives are recorded,
that is inside the function given to `vjp` or `grad`, and under any `vmap`s:

    vjp(lambda params: call_and_select(lambda: model(params, x), mask)[0], params)

`f` runs in full, while a `TorchFunctionMode` notes a recipe for each tensor that comes from a
*head*, a matrix product with many columns, through a few rearrangements and elementwise steps.
The selected entries of an output that has a recipe are computed again from just the rows of the
weight that they need, with `F.embedding` and `F.linear`. The full product is then no part of
their graph, so eight logits cost an eight-wide backward pass. A mode that was entered outside the
call sees both products.

Anything else keeps the plain graph: another operation on the way (a softmax mixes the columns), an
in-place write, a hook, a custom Function, a step under `no_grad`, and the compiler.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from functx._core.checks import describe
from functx._core.private import is_traced
from functx._core.private_masked import version_of
from functx._core.pytree import Tree
from functx._masked.masks import Choice, Chosen, Mask, choose
from functx._masked.positions import take

_MIN_WIDTH = 64  # A narrower head costs less than pruning it.
_MIN_SAVING = 4  # Prune when the head is this many times wider than the selection.
_MAX_STEPS = 12  # A recipe keeps its operands alive, so a long elementwise loop is not followed.


def call_and_select(f: Callable[[], Any], mask: Mask, has_aux: bool = False) -> tuple[Tree, Any]:
    """`select(f(), mask)`, and the second thing that `f` returns if `has_aux`, or else None."""
    chosen, values, aux = call_and_choose(f, mask, has_aux)
    return chosen.tree(values), aux


def call_and_choose(
    f: Callable[[], Any], mask: Mask, has_aux: bool, prune: bool = True
) -> tuple[Chosen, list[Tensor], Any]:
    """`call_and_select`, with the selected outputs as a list."""
    recorder = _Recorder() if prune and mask is not None and not is_traced() else None
    if recorder is None:
        output = f()
    else:
        with recorder:
            output = f()
    if has_aux and not (isinstance(output, tuple) and len(output) == 2):
        raise TypeError(
            f"with has_aux=True, f must return a tuple (output, aux), got {describe(output)}"
        )
    output, aux = output if has_aux else (output, None)
    chosen = choose(output, mask)
    return chosen, [_selected(choice, recorder) for choice in chosen.choices], aux


def _selected(choice: Choice, recorder: "_Recorder | None") -> Tensor:
    if recorder is not None and choice.positions is not None:
        recipe = recorder.recipe_of(choice.leaf)
        count = choice.positions.numel()
        if recipe is not None and 0 < count * _MIN_SAVING <= recipe.width and recipe.holds():
            return recipe.entries(choice.positions.flatten()).reshape(choice.shape)
    return take(choice.leaf, choice.positions)


@dataclass
class _Recipe:
    """How to compute some entries of a tensor again. It holds no reference to that tensor."""

    entries: Callable[[Tensor], Tensor]  # from flat positions [N] to values [N]
    operands: Sequence[Tensor]  # what `entries` reads
    width: int  # of the head
    previous: "_Recipe | None" = None
    hooked: bool = False

    def __post_init__(self) -> None:
        self.steps: int = 0 if self.previous is None else self.previous.steps + 1
        self.states = [_state(x) for x in self.operands]

    def holds(self) -> bool:
        """Whether following it now gives what `f` computed, with the same derivatives."""
        unchanged = not self.hooked and self.states == [_state(x) for x in self.operands]
        return unchanged and (self.previous is None or self.previous.holds())


def _state(x: Tensor) -> tuple[Any, ...]:
    """What must not change between an operation on `x` and its repetition."""
    kind = x.device.type
    casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return version_of(x), x.grad_fn, x.requires_grad, casting and torch.get_autocast_dtype(kind)


class _Recorder(TorchFunctionMode):
    """Notes a recipe for each tensor that has one, for as long as the tensor lives."""

    def __init__(self) -> None:
        super().__init__()
        self.noted = WeakIdKeyDictionary()  # tensor -> (recipe, the tensor's state when made)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        rule = _RULES.get(func)
        if rule is not None:
            # A result that is its own argument was either left alone or written to.
            fresh = _is_plain(result) and not any(result is arg for arg in args)
            if fresh and torch.is_grad_enabled() and result.grad_fn is not None:
                recipe = rule(self, func, args, kwargs, result)
                if recipe is not None and recipe.steps <= _MAX_STEPS:
                    self.noted[result] = recipe, _state(result)
        elif func in _HOOKS and args[0] in self.noted:
            self.noted[args[0]][0].hooked = True
        elif func in _UNTRACKED_WRITES:
            self.noted.clear()
        return result

    def recipe_of(self, x: object) -> _Recipe | None:
        """The recipe of `x`, unless `x` has changed since it was made."""
        if not isinstance(x, Tensor) or x not in self.noted:
            return None
        recipe, state = self.noted[x]
        return recipe if state == _state(x) else None


def _head(
    _: _Recorder, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
) -> _Recipe | None:
    """`F.linear(x, w, b)`, `addmm(b, x, w)`, `x @ w`, or `w @ x` for a vector `x`."""
    if func is F.linear and len(args) >= 2:
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias")
    elif kwargs or len(args) != (3 if func in _ADDMM else 2):
        return None
    else:
        x, weight, bias = args[-2], args[-1], args[0] if func in _ADDMM else None
    operands = [x, weight] if bias is None else [x, weight, bias]
    if not all(_is_plain(t) and t.is_floating_point() for t in operands):
        return None
    by_columns = func is not F.linear and weight.ndim != 1
    if func is not F.linear and weight.ndim == 1:
        x, weight = weight, x
    if weight.ndim != 2 or result.numel() == 0 or (width := result.shape[-1]) < _MIN_WIDTH:
        return None
    if bias is not None and bias.shape != (width,):
        return None
    rows = result.numel() // width

    def entries(positions: Tensor) -> Tensor:
        positions = positions.to(x.device)
        columns = positions % width
        narrow = F.embedding(columns, weight.T if by_columns else weight)  # [N, features]
        product = F.linear(x, narrow, None if bias is None else take(bias, columns))
        product = product.reshape(rows, len(columns))
        return (product if rows == 1 else product.gather(0, positions[None] // width)).squeeze(0)

    return _Recipe(entries, operands, width)


def _rearranged(
    recorder: _Recorder, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
) -> _Recipe | None:
    """An operation that only moves entries: doing it to their positions shows where they went."""
    previous = recorder.recipe_of(args[0]) if args else None
    if previous is None or result.dtype != args[0].dtype:
        return None
    shape, rest = args[0].shape, args[1:]
    indices: list[Tensor] = []
    if not _is_constant((*rest, *kwargs.values()), indices):
        return None
    if func in _RESHAPES:
        return _Recipe(previous.entries, [], previous.width, previous)

    def entries(positions: Tensor) -> Tensor:
        moved = func(_numbered(shape, positions), *rest, **kwargs)
        return previous.entries(take(moved, positions).long())

    return _Recipe(entries, indices, previous.width, previous)


def _elementwise(
    recorder: _Recorder, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
) -> _Recipe | None:
    """An activation, a cast, or arithmetic with a number or another tensor."""
    shape = result.shape
    for at, arg in enumerate(args):  # noqa: B007
        previous = recorder.recipe_of(arg)
        if previous is not None and arg.shape == shape != ():
            break
    else:
        return None
    others = (*args[:at], *args[at + 1 :])
    tensors: list[Tensor] = []
    if not _is_constant(others, tensors) or not _is_constant(tuple(kwargs.values()), None):
        return None

    def entries(positions: Tensor) -> Tensor:
        picked = [_broadcast_entries(other, shape, positions) for other in others]
        return func(*picked[:at], previous.entries(positions), *picked[at:], **kwargs)

    return _Recipe(entries, tensors, previous.width, previous)


def _broadcast_entries(x: Any, shape: torch.Size, positions: Tensor) -> Any:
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


def _is_plain(x: object) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested  # type: ignore[attr-defined]


def _is_constant(value: Any, tensors: list[Tensor] | None) -> bool:
    """Whether `value` cannot change unseen. Its tensors, which show changes, go to `tensors`."""
    if isinstance(value, Tensor):
        if tensors is not None:
            tensors.append(value)
        return tensors is not None and _is_plain(value)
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
_ELEMENTWISE = _named(
    "add sub mul div neg pow square __rsub__ __rtruediv__ __pow__ exp sin cos sigmoid tanh relu "
    "leaky_relu elu gelu silu softplus logsigmoid contiguous clone float double to"
)
_RULES = {
    **dict.fromkeys(_named("linear matmul mm mv __matmul__") | _ADDMM, _head),
    **dict.fromkeys(_RESHAPES | _MOVES, _rearranged),
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
}
_HOOKS = {Tensor.register_hook, Tensor.retain_grad, Tensor.grad_fn.__get__}  # type: ignore[union-attr]
_UNTRACKED_WRITES = {Tensor.data.__get__, Tensor.data.__set__}  # type: ignore[attr-defined]
