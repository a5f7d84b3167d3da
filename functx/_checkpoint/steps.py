"""The calls that a run makes, with their Python numbers, and which result went into which.

Two runs that take the same steps from the same tensors have the same derivatives. Equal results
would not show that: `0 * scale` is 0 for every scale.
"""

import gc
import math
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Number
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.func import debug_unwrap

from functx._checkpoint.fingerprints import checksums, has_values
from functx._effects.reach import is_installed, named_globals
from functx._effects.reads import Read
from functx._effects.writes import written_by
from functx._torch.autocast import is_any_autocast
from functx._torch.calls import tensors_in, unseen
from functx._torch.functions import apply_function
from functx._torch.operators import Operator, name_of
from functx._torch.running import in_transform
from functx._torch.substituting import address_of, unwrappings

Source: TypeAlias = int | Read | None  # the position of a step, or an input

_CONSTANTS = {int, float, complex, bool, str, type(None), torch.dtype, torch.device}
_SAMPLE = 2**17  # entries of an array, of which a step may well use only a row
_ROUNDING = 1e-6  # of a Python number that comes out of a float32 computation


class Step(NamedTuple):
    """A call. `func` is None for one that only passes tensors on, or that no function mode saw."""

    func: Any
    constants: list[Any]
    sources: list[Source]


class Steps:
    """The record of one run. It holds no tensor.

    Attributes:
        inputs: By address, the tensors that the run was given.
        answers: The Python values that calls returned, which may have steered the run.
        in_call: Whether an operator that runs now is part of a call.
    """

    def __init__(self, inputs: dict[int, Read]) -> None:
        self.inputs, self.in_call = inputs, False
        self.answers: list[Any] = []
        self._steps: list[Step] = []
        self._makers: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by a plain tensor's address

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Note a call, and make it."""
        # Whether `contiguous` copies depends on strides, which a transform may choose.
        modes = [torch.is_grad_enabled(), is_any_autocast()]
        step = Step(None if func is Tensor.contiguous else func, modes, [])
        with unseen():
            self._take_apart((*args, *kwargs, *kwargs.values()), step)
            self._steps.append(step)
            for x in written_by(func, args, kwargs):
                self._made(debug_unwrap(x))
        if func is Tensor.register_hook and in_transform():  # Otherwise the first run's is used.
            step.constants.extend(_numbers_of(*args[1:], *kwargs.values()))
        elif func is apply_function:
            for code in (args[0].forward, args[0].setup_context, vars(args[0])):
                step.constants.extend(_numbers_of(code))
        self.in_call = True
        try:
            result = func(*args, **kwargs)
        finally:
            self.in_call = False
        if type(result) is not Tensor:
            with unseen():
                self._take_apart([result], answer := Step(None, self.answers, []))
                if isinstance(result, Tensor) and answer.sources == [None]:
                    self._made(result)  # A subclass makes its alias of a result with no operator.
        return result

    def operator(self, op: Operator, args: tuple[Any, ...], results: list[Tensor]) -> None:
        """Note an operator that has run."""
        if not self.in_call:
            if name_of(op) == "aten::lift_fresh":  # as in `torch.from_numpy`
                sums = checksums([x for x in results if x.is_cpu and has_values(x)], _SAMPLE)
                self._steps.append(Step(op, [int(x) for x in sums.values()], []))
            else:
                self._steps.append(Step(None, [], [self.source_of(x) for x in tensors_in(args)]))
        for y in results:
            self._made(y)

    def source_of(self, x: Tensor) -> Source:
        """Where the present value of `x` comes from."""
        addresses = [address_of(layer) for layer in unwrappings(x)]
        if (maker := self._makers.get(addresses[-1])) and maker[0]() is not None:
            return maker[1]
        return next(filter(None, map(self.inputs.get, addresses)), None)

    def differentiated_by(self, ends: Sequence[Source]) -> set[Source]:
        """The sources to which `ends` pass a gradient on."""
        found: set[Source] = set()
        for at, (func, constants, sources) in reversed(list(enumerate(self._steps))):
            is_cut = func in (Tensor.detach, torch.detach) or constants[:1] == [False]
            if (at in found or at in ends) and not is_cut:
                found.update(sources)
        return found

    def hooked(self) -> set[Source]:
        """The steps on whose results the run put a hook."""
        hooks = [step for step in self._steps if step.func is Tensor.register_hook]
        return {step.sources[0] for step in hooks if isinstance(step.sources[0], int)}

    def _leading_to(self, ends: Sequence[Source]) -> list[Step]:
        """The steps on which `ends` or their derivatives depend, numbered afresh."""
        needed, live = set(ends), []
        for at, step in reversed(list(enumerate(self._steps))):
            if at in needed or step.func is Tensor.register_hook:
                needed.update(step.sources)
                live.append(at)
        found: list[Step] = []
        names: dict[Source, Iterable[Source]] = {}

        def renamed(sources: Iterable[Source]) -> list[Source]:
            return [name for source in sources for name in names.get(source, [source])]

        for at in reversed(live):
            func, constants, sources = self._steps[at]
            names[at] = [len(found)] if func else dict.fromkeys(renamed(sources))
            if func:
                found.append(Step(func, constants, renamed(sources)))
        return [*found, Step(None, [], renamed(ends))]

    def difference(
        self, ends: list[Source], first: "Steps", first_ends: list[Source], strictly: bool
    ) -> str | None:
        """What this run did that the `first` did not, or None.

        Unless `strictly`, what rounding or another stack of transforms can explain is allowed.
        """
        if (self._steps, ends) == (first._steps, first_ends):
            return None
        if not strictly and not _are_close(self.answers, first.answers, 0):
            return None
        own, theirs = self._leading_to(ends), first._leading_to(first_ends)
        if [(s.func, s.sources) for s in own] != [(s.func, s.sources) for s in theirs]:
            # functx's own code chooses its operators by the transforms that are running.
            asks = any(_is_of_functx(step.func) for step in self._steps + first._steps)
            return None if asks and not strictly else "ran other operations"
        for step, other in zip(own, theirs, strict=True):
            if not _are_close(step.constants, other.constants, 0 if strictly else _ROUNDING):
                return f"gave {getattr(step.func, '__name__', step.func)} other Python values"
        return None

    def _made(self, y: Tensor) -> None:
        self._makers[address_of(y)] = weakref.ref(y), len(self._steps) - 1

    def _take_apart(self, values: Iterable[Any], step: Step) -> None:
        for x in values:
            if type(x) in _CONSTANTS:
                step.constants.append(x)
            elif isinstance(x, Tensor):
                step.sources.append(self.source_of(x))
            elif isinstance(x, tuple | list):
                self._take_apart(x, step)
            elif type(x) is slice:
                self._take_apart((x.start, x.stop, x.step), step)
            else:
                step.constants.append(_digest(x))


def _digest(x: Any) -> Any:
    """Something that can be compared, and that keeps nothing alive."""
    if isinstance(x, Number | range):
        return x
    if (numpy := sys.modules.get("numpy")) and isinstance(x, numpy.ndarray):
        return hash(x.flat[:: x.size // _SAMPLE + 1].tobytes())
    return x.__qualname__ if isinstance(x, type) else None


def _numbers_of(code: Any) -> list[Any]:
    """Those that a hook or a custom Function may keep for the backward pass, unseen by any mode."""
    bound: list[Any] = []
    if isinstance(code, Mapping):
        bound += code.values()
    elif isinstance(code, partial):
        bound += [*code.args, *code.keywords.values()]
    elif isinstance(code, FunctionType) and not is_installed(code.__module__):
        bound += [*(code.__defaults__ or ()), *(space[name] for space, name in named_globals(code))]
        bound += gc.get_referents(*code.__closure__ or ())
    return [x for x in bound if isinstance(x, Number)]


def _is_of_functx(func: Any) -> bool:
    return str(getattr(func, "__module__", "")).startswith("functx.")


def _are_close(own: list[Any], theirs: list[Any], tolerance: float) -> bool:
    def is_close(a: Any, b: Any) -> bool:
        if isinstance(a, float) and isinstance(b, float):
            return math.isclose(a, b, rel_tol=tolerance) or (a != a and b != b)
        return bool(a == b)

    return len(own) == len(theirs) and all(map(is_close, own, theirs))
