"""Following the slices through the operators of `f`, to see one that combines them.

This needs no tolerance, and also sees mixing that the present values hide, as behind a weight of
zero or a clamp. It is not complete: where it loses the slices, only the probe's values tell.

Memory that holds `n` slices has a *step*: its byte `b` belongs to slice `b // step % n`. So views
need no rules, and a tensor's strides show which of its dims runs through the slices.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from functx._core.dtypes import is_inexact
from functx._torch.calls import tensors_in
from functx._torch.operators import Operator, name_of, named_arguments
from functx._torch.questions import is_plain


class Axis(NamedTuple):
    """Entry `i` along `dim` belongs to slice `i // inner % n`. `dim` is negative."""

    dim: int
    inner: int


# What memory holds: its step, one of these, or as a string the operator that mixed the slices.
Content: TypeAlias = int | str
_OUTSIDE, _CONSTANT, _LOST = -2, -1, 0

# From a call, its result and its operands that hold slices, to the result's axis.
Operands: TypeAlias = list[tuple[Tensor, Axis]]
Call: TypeAlias = tuple[Operator, tuple[Any, ...], dict[str, Any]]
Rule: TypeAlias = Callable[[Call, Tensor, Operands], Axis | Content]
_MIXED = "mixed"
# Counts, as of a packed sequence or of each expert's tokens, often only say where a slice goes.
# So they count as mixing only as far as pointwise operators carry them.
_COUNTED = "a reduction of integers or flags"
# `f` may branch on these. Duplicates change no extreme, and a count mostly stands for `all`.
_EXTREMES = {_COUNTED, *(f"aten::{name}" for name in ("max", "min", "amax", "amin", "aminmax"))}
_NUMBERS = (int, float)
_HELD = 2**23  # bytes, of the results that wait

# These lack the tag `pointwise`.
_BROADCASTING = {"_to_copy", "clone", "copy_", "masked_fill", "masked_fill_"}
# Like reductions, these combine the entries along `dim` or `dims`, or all of them.
_COMBINING = {"_softmax", "_log_softmax", "_safe_softmax", "_fft_c2c", "_fft_r2c", "flip", "roll"}
_COMBINING |= {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "kthvalue", "median"}
_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"}


class Slices:
    """Is told of each operator of a run of `f` on `keys`, which have the slices along dim 0.

    Attributes:
        trace: Each operator but the views, with its Python numbers if it is pointwise in floats.
        certain: Whether each had a rule that holds at any values, and kept track of the slices.
        wrote: Whether any has worked in place.
        foreign: Whether an array has come in from NumPy or Python.
        dtypes: Those of the operators' results.
        read: The tensors from outside that plain autograd has computed.
    """

    def __init__(self, keys: Sequence[Tensor]) -> None:
        self._count = len(keys[0]) if keys else 0
        self.wrote, self.foreign, self.certain = False, False, True
        self.trace: list[tuple[Any, ...]] = []
        self.dtypes = {key.dtype for key in keys}
        self.read: list[Tensor] = []
        self._branches: list[str] = []  # the mixers of the numbers that Python has read
        self._contents: WeakKeyDictionary[Any, Content] = WeakKeyDictionary()
        # Pointwise operators alone mix nothing, so they wait until another kind comes.
        self._waiting: list[tuple[Call, Tensor]] | None = [] if keys else None
        for key in map(torch.func.debug_unwrap, keys):
            if is_plain(key):
                step = key.stride(0) * key.itemsize if self._count > 1 else _LOST
                self._contents[key.untyped_storage()] = step

    def is_outside(self, x: Tensor) -> bool:
        """Whether the memory of `x` was there before the run, or was allocated unseen."""
        self._catch_up()
        return self._content(x) == _OUTSIDE

    def holds_any(self, x: Tensor) -> bool:
        """Whether `x` was computed from the keys, as far as is known."""
        return self._content(x) not in (_OUTSIDE, _CONSTANT)

    def mixer_of(self, x: Tensor) -> str | None:
        """The operator that combined several slices on the way to `x`, if one is known to."""
        content = self._content(torch.func.debug_unwrap(x))
        return content if isinstance(content, str) else None

    def mixer_of_a_branch(self, merged: bool) -> str | None:
        """The same for a number that Python has read. `merged` examples differ in extremes too."""
        return next((mixer for mixer in self._branches if merged or mixer not in _EXTREMES), None)

    def follows(self, outputs: Sequence[Tensor]) -> bool:
        """Whether the slices have been followed all the way to `outputs`."""

        def is_followed(y: Tensor) -> bool:
            if self._waiting is not None:
                return any(y is result for _, result in reversed(self._waiting))
            return isinstance(content := self._content(y), int) and content > 0

        return not self.foreign and all(is_followed(torch.func.debug_unwrap(y)) for y in outputs)

    def note(
        self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        """`op` has returned `result`."""
        rule, writes = _rule_of(op)
        if rule is _pointwise and type(result) is Tensor:
            numbers = [x for x in args if type(x) in _NUMBERS] if result.is_floating_point() else ()
            self.trace.append((op, *numbers))
            light = not writes and result.dtype != torch.float16
            if light and self._waiting is not None and len(self._waiting) * result.nbytes < _HELD:
                self.dtypes.add(result.dtype)
                self._waiting.append(((op, args, kwargs), result))
                return
        elif op is torch.ops.aten.detach.default:  # Autograd calls it on what it saves.
            return
        elif rule is not None:
            self.trace.append((op,))
        self._catch_up()
        self._follow((op, args, kwargs), result)

    def _catch_up(self) -> None:
        waiting, self._waiting = self._waiting, None
        for call, result in waiting or ():
            self._follow(call, result)

    def _follow(self, call: Call, result: Any) -> None:
        op, args, kwargs = call
        rule, writes = _rule_of(op)
        if rule is None:
            if args[0].grad_fn is not None and self.is_outside(args[0]):
                self.read.append(args[0])
            return
        self.wrote |= writes
        if name_of(op) == "aten::_local_scalar_dense" and (mixer := self.mixer_of(args[0])):
            self._branches.append(mixer)
        results = [result] if type(result) is Tensor else tensors_in(result)
        operands = [] if rule is _constant else tensors_in(*args, *kwargs.values())
        contents = [self._content(x) for x in operands]
        self.certain &= rule in (_pointwise, _product, _combining, _layer_norm, _lookup)
        if _OUTSIDE in contents:
            self.read += [x for x in operands if x.grad_fn is not None and self.is_outside(x)]
        for y in results:
            self.dtypes.add(y.dtype)
            self.foreign |= op is torch.ops.aten.lift_fresh.default and y.numel() > 1
            if is_plain(y) and not (writes and self.is_outside(y)):
                content = self._content_of_result(rule, call, y, operands, contents)
                self._contents[y.untyped_storage()] = content
                self.certain &= content != _LOST

    def _content_of_result(
        self, rule: Rule, call: Call, y: Tensor, operands: list[Tensor], contents: list[Content]
    ) -> Content:
        sliced, lost = [], False
        for x, content in zip(operands, contents, strict=True):
            if isinstance(content, str):
                if content != _COUNTED or rule is _pointwise:
                    return content
                lost = True
            elif content > 0 and (axis := self._axis(x, content)):
                sliced.append((x, axis))
            elif content >= 0:
                lost = True
        if lost or not sliced:
            return _LOST if lost else _CONSTANT
        found = rule(call, y, sliced)
        if found == _MIXED and is_inexact(y.dtype):
            return name_of(call[0])
        if type(found) is not Axis:
            return _COUNTED if found == _MIXED and y.numel() < sliced[0][0].numel() else _LOST
        if rule is _pointwise and _OUTSIDE in contents:
            for x, content in zip(operands, contents, strict=True):
                if content == _OUTSIDE and _is_cut_along(x, found.dim):
                    return f"{name_of(call[0])} of an entry for each position"
        return y.stride(found.dim) * found.inner * y.itemsize

    def _content(self, x: Tensor) -> Content:
        return self._contents.get(x.untyped_storage(), _OUTSIDE) if is_plain(x) else _LOST

    def _axis(self, x: Tensor, step: int) -> Axis | None:
        """The dim of `x` that runs through all the slices, if it is a view that has one."""
        step, dim = step // x.itemsize, -x.ndim
        for size, stride in zip(x.shape, x.stride(), strict=True):
            if 0 < stride <= step and step % stride == 0 == size * stride % (step * self._count):
                return Axis(dim, step // stride) if size > 1 else None
            dim += 1
        return None


def _is_cut_along(x: Tensor, dim: int) -> bool:
    """Whether `x` is a part of a tensor that varies along `dim`, as `positions[: len(rows)]` is."""
    varies = -x.ndim <= dim and x.shape[dim] > 1 and x.stride(dim) > 0
    return varies and x.nbytes < x.untyped_storage().nbytes()


@cache
def _rule_of(op: Operator) -> tuple[Rule | None, bool]:
    """The rule, or None for a view, and whether `op` returns memory that it was given."""
    name, tags = name_of(op).removeprefix("aten::"), {tag.name for tag in op.tags}
    given, rule = named_arguments(op, (), {}), _leading
    if name.startswith(("new_", "empty", "lift_fresh")) or name.endswith("_like"):
        return _constant, False
    if op.is_view or "inplace_view" in tags or name == "_unsafe_view":
        return None, False
    if "out" in given or op.namespace != "aten":
        rule = _unknown
    elif "pointwise" in tags or name in _BROADCASTING:
        rule = _pointwise
    elif name in _PRODUCTS:
        rule = _product
    elif "reduction" in tags or name in _COMBINING:
        rule = _combining
    elif name == "native_layer_norm":
        rule = _layer_norm
    elif name.startswith("_scaled_dot_product"):
        rule = _attention
    elif name in ("embedding", "index"):
        rule = _lookup
    elif "dim" in given:
        rule = _moving
    return rule, "out" in given or name.endswith("_")


def _constant(call: Call, y: Tensor, sliced: Operands) -> Axis | Content:
    return _CONSTANT


def _unknown(call: Call, y: Tensor, sliced: Operands) -> Axis | Content:
    return _LOST


def _pointwise(call: Call, y: Tensor, sliced: Operands) -> Axis | Content:
    axis = sliced[0][1]
    return axis if len(sliced) == 1 or all(own == axis for _, own in sliced) else _MIXED


def _product(call: Call, y: Tensor, sliced: Operands) -> Axis | Content:
    """`term + left @ right`, where the right factor may be a vector."""
    *_, right = operands = tensors_in(*call[1])
    places = [(at, axis) for at, x in enumerate(operands) for own, axis in sliced if own is x]
    shift, axes = int(right.ndim == 1), set()
    for at, axis in places:
        is_left, is_right = at == len(operands) - 2, at == len(operands) - 1
        if (is_left and axis.dim == -1) or (is_right and axis.dim == shift - 2):
            return _MIXED
        axes.add(Axis(axis.dim + shift * is_left, axis.inner))
    return axes.pop() if len(axes) == 1 else _MIXED


def _combining(call: Call, y: Tensor, sliced: Operands) -> Axis | Content:
    (x, axis), named = sliced[0], named_arguments(*call)
    dims = named.get("dim", named.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    dims = {dim % x.ndim - x.ndim for dim in dims}
    if axis.dim in dims:
        return _MIXED
    dropped = sum(dim > axis.dim for dim in dims) if y.ndim < x.ndim else 0
    return Axis(axis.dim + dropped, axis.inner)


def _moving(call: Call, y: Tensor, sliced: Operands) -> Axis | Content:
    """Such as `cat`, `stack` or `gather`, which keep the slices apart if they leave their dim."""
    (x, axis), dim = sliced[0], named_arguments(*call)["dim"]
    if not isinstance(dim, int) or any((z.ndim, own) != (x.ndim, axis) for z, own in sliced):
        return _LOST
    if y.ndim != x.ndim:
        return _leading(call, y, sliced) if 0 <= x.ndim + axis.dim < dim % max(y.ndim, 1) else _LOST
    kept = dim % x.ndim - x.ndim != axis.dim and y.shape[axis.dim] == x.shape[axis.dim]
    return axis if kept and x is tensors_in(*call[1])[0] else _LOST


def _layer_norm(call: Call, y: Tensor, sliced: Operands) -> Axis | Content:
    axis = sliced[0][1]
    return _MIXED if -axis.dim <= len(call[1][1]) else axis


def _attention(call: Call, y: Tensor, sliced: Operands) -> Axis | Content:
    """It combines the keys along their sequence."""
    along = any(x is call[1][1] and axis.dim == -2 for x, axis in sliced)
    return _MIXED if along else _leading(call, y, sliced)


def _lookup(call: Call, y: Tensor, sliced: Operands) -> Axis | Content:
    """`table[ids]`."""
    (x, axis), ids = sliced[0], call[1][1]
    ids = ids[0] if isinstance(ids, list | tuple) and len(ids) == 1 else ids
    is_rows = len(sliced) == 1 and x is ids and x.dtype != torch.bool
    return Axis(axis.dim + x.ndim - y.ndim, axis.inner) if is_rows else _LOST


def _leading(call: Call, y: Tensor, sliced: Operands) -> Axis | Content:
    """Any other operator, such as a convolution, is taken to keep the dims that it leaves alike."""
    x, axis = sliced[0]
    count = x.ndim + axis.dim + 1
    kept = x is tensors_in(*call[1])[0] and x.shape[:count] == y.shape[:count]
    return Axis(count - 1 - y.ndim, axis.inner) if kept else _LOST
