"""What decides a run's pattern, other than the point: its calls, indices and zeros.

A pattern that was audited for one run need not be audited for another with the same fingerprint.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.func import debug_unwrap

from functx._core.dtypes import is_inexact
from functx._portable import transformable
from functx._torch.calls import Calls, tensors_in, unseen
from functx._torch.questions import is_plain
from functx._torch.running import outside_transforms
from functx._torch.wrappers import derivatives_of

_KEPT = 8  # fingerprints for each pattern
_SUMS = {"add", "radd", "iadd", "sub", "rsub", "isub"}
_ARITHMETIC = _SUMS | {"mul", "rmul", "imul", "div", "rdiv", "truediv", "rtruediv", "itruediv"}
_BY_VALUE = (int, str, type(None), type(...), torch.dtype)


class Fingerprint:
    """The calls that one run of `f` makes on what follows from the point `x`, and their constants.

    Of an index or a mask, all counts. Of a real constant, its zeros do, and who differentiates it.
    """

    def __init__(self, x: Tensor) -> None:
        self._steps: list[Any] = [derivatives_of(x)]
        self._tensors: list[Tensor] = []
        self._varying: WeakSet[torch.UntypedStorage] = WeakSet()

    def taken_of(self, f: Callable[[list[Tensor]], Any]) -> Callable[[list[Tensor]], Any]:
        """`f`, watched. It takes the leaves of the point."""

        @transformable  # Outermost, so that only the calls of `f` itself are seen.
        def watched(inputs: list[Tensor]) -> Any:
            self._vary(inputs)
            with Calls(self._call):
                return f(inputs)

        return watched

    def is_in(self, known: list["Fingerprint"]) -> bool:
        """Whether an equal one is `known`."""
        self._varying.clear()  # A checkpoint in `f` may make its calls again.
        with unseen(), outside_transforms():
            return any(
                self._steps == other._steps and all(map(torch.equal, self._tensors, other._tensors))
                for other in known[:]
            )

    def add_to(self, known: list["Fingerprint"]) -> None:
        """Make this one `known`, with copies of its tensors."""
        with unseen(), outside_transforms():
            self._tensors = [x.clone() for x in self._tensors]
        known[:] = [self, *known[: _KEPT - 1]]

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name == "get":  # An attribute, such as `shape` or `T`, has no operand but the tensor.
            return func(*args, **kwargs)
        with unseen():
            if follows := any(map(self._varies, tensors_in(args, kwargs))):
                self._steps.append((name, self._described([*args, *kwargs.values()], name)))
        result = func(*args, **kwargs)
        if follows:
            self._vary(tensors_in(args[0] if name == "setitem" else result))
        return result

    def _varies(self, x: Tensor) -> bool:
        return is_plain(x := debug_unwrap(x)) and x.untyped_storage() in self._varying

    def _vary(self, tensors: list[Tensor]) -> None:
        with unseen():
            self._varying.update(
                x.untyped_storage() for x in map(debug_unwrap, tensors) if is_plain(x)
            )

    def _described(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            return Tensor if name in _SUMS or self._varies(value) else self._constant(value)
        if isinstance(value, list | tuple):
            return [self._described(item, name) for item in value]
        if isinstance(value, slice):
            return self._described([value.start, value.stop, value.step], name)
        if isinstance(value, float) or (isinstance(value, int) and name in _ARITHMETIC):
            return value == 0, value == 1
        if hasattr(value, "__array__"):
            return self._constant(torch.tensor(value, device="cpu"))
        if isinstance(value, _BY_VALUE):
            return value
        # A custom Function may take an object that holds its constants.
        return type(value), self._described(tensors_in(getattr(value, "__dict__", ())), name)

    def _constant(self, x: Tensor) -> Any:
        who, x = is_inexact(x.dtype) and derivatives_of(x), debug_unwrap(x)
        with outside_transforms():
            if x.layout != torch.strided:
                x = x.detach().to_sparse_coo().coalesce()
                self._tensors.append(x.indices())
                x = x.values()
            if is_plain(x) and not x.is_meta:
                self._tensors.append(x.bool() if is_inexact(x.dtype) else x)
        return who, x.dtype, x.device
