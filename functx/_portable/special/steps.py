"""The calls in which each entry of the result comes from one entry of each operand."""

from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from functx._core.dtypes import is_inexact
from functx._torch.calls import CallHandler, tensors_in
from functx._torch.constants import while_tracing
from functx._torch.questions import is_plain
from functx._torch.running import is_traced

Slots: TypeAlias = dict[int | str, Any]  # the arguments of a call, by position or by name


def names(text: str) -> frozenset[str]:
    """The words of `text`."""
    return frozenset(text.split())


CASTS = names("bfloat16 clone contiguous double float half positive to type type_as")
# Which operand each entry comes from is decided by a mask, or by the operands' values.
BY_MASK = names("where masked_fill")
BY_VALUE = names("clamp clamp_max clamp_min fmax fmin maximum minimum nan_to_num")
_ELEMENTWISE = names("""
    abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bessel_j0 bessel_j1
    bessel_y0 bessel_y1 ceil celu conj copysign cos cosh deg2rad digamma div elu entr erf erfc erfcx
    erfinv exp exp2 expit expm1 float_power floor fmod frac gammaln gelu hardshrink hardsigmoid
    hardswish hardtanh hypot i0 i0e i1 i1e imag ldexp leaky_relu lerp lgamma log log10 log1p log2
    log_ndtr log_sigmoid logaddexp logaddexp2 logit mish modified_bessel_i0 modified_bessel_i1
    modified_bessel_k0 modified_bessel_k1 mul ndtr ndtri neg polygamma pow psi rad2deg rdiv real
    reciprocal relu relu6 remainder round rpow rsqrt rsub selu sgn sigmoid sign silu sin sinc sinh
    softplus softshrink softsign spherical_bessel_j0 sqrt square sub tan tanh tanhshrink threshold
    trunc xlog1py xlogy
""")
ELEMENTWISE = _ELEMENTWISE | CASTS | BY_MASK | BY_VALUE
LOSSES = names("huber_loss l1_loss mse_loss smooth_l1_loss")  # elementwise without a reduction
# These only move the entries of their first argument, drop them, or put their last in their place.
FILLS = names("fill_diagonal index_fill setitem")
PICKS = FILLS | names("gather getitem index_select masked_select take take_along_dim tril triu")
MOVES = PICKS | names("""
    T broadcast_to diagonal expand expand_as flatten flip mT movedim narrow permute repeat reshape
    reshape_as roll select squeeze t transpose unflatten unsqueeze view view_as
""")
_ALIASES = {
    "absolute": "abs",
    "clip": "clamp",
    "divide": "div",
    "multiply": "mul",
    "negative": "neg",
    "radd": "add",
    "rmul": "mul",
    "rtruediv": "rdiv",
    "subtract": "sub",
    "true_divide": "div",
    "truediv": "div",
}


class Call(NamedTuple):
    """A call of torch's API.

    Attributes:
        name: One for all spellings of an operator, and empty for a function that is not torch's.
    """

    name: str
    in_place: bool
    func: Any
    slots: Slots

    def again(self, proceed: CallHandler, changes: Slots) -> Tensor:
        """The result for other arguments, which are left as they are."""
        slots = {**self.slots, **changes}
        if self.in_place:
            slots[self.first] = slots[self.first].clone()
        func = {"view": Tensor.reshape, "view_as": Tensor.reshape_as}.get(self.name, self.func)
        args = tuple([x for key, x in slots.items() if isinstance(key, int)])
        result = proceed(func, args, {key: x for key, x in slots.items() if isinstance(key, str)})
        return slots[self.first] if self.in_place else result

    def moved(self, proceed: CallHandler, x: Tensor) -> Tensor:
        """`x` in the place of the first argument of a move, with zeros for what is filled in."""
        changes: Slots = {self.first: x}
        if self.name in FILLS:
            at = 1 if self.name == "fill_diagonal" else len(self.slots) - 1
            changes[list(self.slots)[at]] = 0
        return self.again(proceed, changes)

    @property
    def first(self) -> int | str:
        """The slot of the first argument."""
        return "input" if "input" in self.slots else next(iter(self.slots), 0)

    def is_step(self, result: Any) -> bool:
        """Whether the call is elementwise or a move, and has given the floating tensor `result`."""
        first: Any = self.slots.get(self.first)
        if "out" in self.slots or not isinstance(result, Tensor):
            return False
        if self.name in MOVES:  # A mask may leave no entry.
            return is_floating(first) and first.dtype == result.dtype
        if not is_floating(result):
            return False
        if self.name in CASTS:
            return bool(first.device == result.device)
        return self.name in ELEMENTWISE or (self.name in LOSSES and result.ndim > 0)

    def picks(self) -> bool:
        """Whether the call is a move that may drop entries, and whose result is no view."""
        if self.name not in ("getitem", "setitem"):
            return self.name in PICKS
        parts = self.slots[1] if isinstance(self.slots[1], tuple) else (self.slots[1],)
        return self.in_place or any(isinstance(i, list) or getattr(i, "ndim", 0) for i in parts)

    def taken(self, result: Tensor) -> dict[int | str, Tensor]:
        """For each operand of a selection, the entries that come from it."""
        operands = {key: x for key, x in self.slots.items() if is_floating(x)}
        if self.name in BY_VALUE:
            return {key: (x == result) | result.isnan() for key, x in operands.items()}
        mask = next(x for x in tensors_in(self.slots) if x.dtype in (torch.bool, torch.uint8)) != 0
        return {
            key: mask if (key in (2, "other", "value")) == (self.name == "masked_fill") else ~mask
            for key in operands
        }


def call_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """The call `func(*args, **kwargs)`."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", "")
    name, in_place = _named(name, getattr(func, "__module__", None) or "torch")
    slots: Slots = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
    return Call(name, in_place or kwargs.get("inplace") is True, func, slots)


@while_tracing
def _named(name: str, module: str) -> tuple[str, bool]:
    return _cached_name(name, module)


@lru_cache(maxsize=4096)
def _cached_name(name: str, module: str) -> tuple[str, bool]:
    home = module.split(".")
    if home[0] != "torch" or (home[1:2] == ["_ops"] and home[2:] != ["aten"]):
        return "", False
    name = name.split(".")[0].removeprefix("special_").replace("arc", "a")
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"):
        name, in_place = name[3:], True
    name = name.strip("_")
    return _ALIASES.get(name, name), in_place


def is_floating(x: Any) -> bool:
    """Whether `x` is an ordinary tensor that has entries, of a type that can carry derivatives."""
    if not (isinstance(x, Tensor) and is_inexact(x.dtype)):
        return False
    if torch.jit.is_tracing():  # Its trace would keep the sizes of the masks for other inputs.
        return False
    is_dense = is_plain(x) or (is_traced() and x.layout == torch.strided and not x.is_nested)
    return is_dense and 0 not in [size for size in x.shape if isinstance(size, int)]
