"""Running `f` on the distinct slices, once a run on a few of them has shown that to be right.

The *probe* has another length than the distinct slices, another order, and a duplicate. It runs
first and uncompiled, so that all of its operators are seen, and whatever it changes is undone.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from functx._dedup.comparing import any_differ
from functx._dedup.cotangents import has_own_rules, require_linear, zero_factors
from functx._dedup.mixing import Slices
from functx._dedup.overflow import widened
from functx._dedup.rows import take_rows
from functx._dedup.runs import Runs
from functx._dedup.watching import NeedsAll
from functx._effects.hooks import watch_for_hooks
from functx._torch.graph import nodes_so_far
from functx._torch.intercepting import handlers
from functx._torch.running import outside_transforms
from functx._torch.saved import is_packing
from functx._torch.settings import eager_stance
from functx._torch.subgraph import Edge, recorded_layers

Function: TypeAlias = Callable[[list[Tensor]], list[Tensor]]


class _Passed(NamedTuple):
    """A run that has passed its checks, and in which the slices were followed to the outputs."""

    trace: list[Any]
    stamp: int | None  # that of the weights, unless the operators prove enough at any values
    twice: bool  # whether the run before was the same, so that the next will go without a probe


_PASSED: WeakKeyDictionary[Any, _Passed] = WeakKeyDictionary()  # by module, or function's code


class _Run(NamedTuple):
    """What a run of `f` gave and showed."""

    outputs: list[Tensor]
    slices: Slices
    state: list[Tensor]
    start: int  # the `nodes_so_far` before it
    hooked: bool

    @property
    def eps(self) -> float:
        """That of the narrowest type that it computed in."""
        floats = [dtype for dtype in self.slices.dtypes if dtype.is_floating_point]
        return max([torch.finfo(dtype).eps for dtype in floats], default=0)

    def hiding_weights(self) -> set[Edge]:
        """The weights of zero that could keep out of the values what their gradients would show."""
        certain = self.slices.certain and self.slices.follows(self.outputs)
        narrow = torch.float16 in self.slices.dtypes
        return set() if certain or narrow else zero_factors(self.outputs, self.start)

    def differs_from(self, outputs: list[Tensor], slices: Slices) -> bool:
        """In its values, or in a number that the same operators got, which a zero can hide."""
        own, other = self.slices.trace, slices.trace
        alike = own != other and [op for op, *_ in own] == [op for op, *_ in other]
        if alike and repr(own) != repr(other):  # A NaN equals nothing.
            return True
        return any_differ([y.detach() for y in self.outputs], outputs, self.eps)


class Probed:
    """`f`, for the distinct ones of `total` slices. It raises `NeedsAll` if `f` is unfit for that.

    Attributes:
        merged: Whether the slices are those of several examples of a `vmap`. The caller sets it.
        mixing: Why `f` seems to mix its slices. That raises too, unless the caller will `check`.
        hooked: Whether it has put a hook on its graph.
        intact: Whether it is known to have overwritten nothing that its graph has saved.
        dtypes: Those that it computes in.
    """

    def __init__(self, runs: Runs, total: int, elementwise: bool, check: bool) -> None:
        self._runs, self._total, self._elementwise, self._check = runs, total, elementwise, check
        self.merged = False
        self.mixing: str | None = None
        self.hooked, self.intact, self.dtypes = False, False, set[torch.dtype]()
        self._start, self._read = nodes_so_far(), list[Tensor]()

    def __call__(self, f: Function, keys: list[Tensor]) -> list[Tensor]:
        owner = _remembered_as(self._runs.f)
        last = None if owner is None else _PASSED.pop(owner, None)
        if last and last.stamp is not None and last.stamp != self._runs.stamp():
            last = None
        main = self._run(f, keys, compiled=True) if last and last.twice else None
        if main and last and main.slices.trace == last.trace and self._is_transparent(main):
            passed = True
        else:
            if main:
                self._runs.undo()
            main, agrees = self._after_probe(f, keys)
            passed = agrees and self._is_transparent(main)
        slices = main.slices
        if passed and owner is not None:
            stamp = None if slices.certain else self._runs.stamp()
            twice = last is not None and last.trace == slices.trace
            _PASSED[owner] = _Passed(slices.trace, stamp, twice)
        self.hooked, self.intact, self._read = main.hooked, passed and not slices.wrote, slices.read
        self.dtypes |= slices.dtypes
        return main.outputs

    def _after_probe(self, f: Function, keys: list[Tensor]) -> tuple[_Run, bool]:
        """The run on `keys`, and whether it had the probe's trace."""
        chosen = self._chosen(len(keys[0]), keys[0].device)
        probe = self._probe(f, keys, chosen)
        self.dtypes |= probe.slices.dtypes
        rules = has_own_rules(probe.outputs, probe.start)
        only = None if probe.hooked or rules else probe.hiding_weights()
        if only is None or only:
            self._check_backward(probe, lambda: self._probe(f, keys, chosen[:-1]), only)
        main = self._run(f, keys, compiled=True)
        if main.hooked > probe.hooked:  # The compiler uses hooks too, while it compiles.
            self._runs.undo()
            main = self._run(f, keys, compiled=True)
        if main.hooked > probe.hooked or has_own_rules(main.outputs, main.start, False) > rules:
            raise NeedsAll("f has a backward rule or a hook for some of them only")
        if not self._runs.drew:
            wanted = [take_rows(y.detach(), chosen.to(y.device)) for y in main.outputs]
            if probe.differs_from(wanted, main.slices):
                self._explain(probe, lambda: self._probe(f, keys, chosen))
            with outside_transforms():
                if any_differ(probe.state, main.state):
                    raise NeedsAll("f keeps a tensor that depends on them, or on their number")
        return main, probe.slices.trace == main.slices.trace

    def _is_transparent(self, run: _Run) -> bool:
        """Whether its trace shows all that it did."""
        if run.state or run.hooked or self.mixing or self._runs.drew:
            return False
        return run.slices.follows(run.outputs) and not has_own_rules(run.outputs, run.start)

    def summable(self, tables: Sequence[Tensor]) -> Sequence[Tensor]:
        """An output and its derivatives, fit to be given the sum of its duplicates' cotangents."""
        narrow = torch.float16 in self.dtypes
        return widened(tables, self._start, self._total, self._read) if narrow else tables

    def _chosen(self, distinct: int, device: torch.device) -> Tensor:
        """Positions from the last to the first, which comes twice. Values are cheaper than rows."""
        count = min(max(distinct // 16, 16 * self._elementwise), self._total // 16, distinct, 64)
        count = max(count, 3) + (max(count, 3) == distinct)
        steps = torch.arange(count - 2, -2, -1, device=device).clamp(min=0)
        return steps * (distinct - 1) // (count - 2)

    def _probe(self, f: Function, keys: list[Tensor], chosen: Tensor) -> _Run:
        with eager_stance():
            probe = self._run(f, [take_rows(key, chosen.to(key.device)) for key in keys])
        self._runs.undo()
        return probe

    def _run(self, f: Function, keys: list[Tensor], compiled: bool = False) -> _Run:
        slices, has_hooked, start = Slices(keys), watch_for_hooks(), nodes_so_far()
        with self._runs.watching(slices, compiled):
            outputs = f(keys)
        for y in outputs:
            if operator := slices.mixer_of(y):
                self._mixes(f"f mixes them, in {operator}")
        if operator := slices.mixer_of_a_branch(self.merged):
            self._mixes(f"f mixes them, in {operator}, and reads the result in Python")
        return _Run(outputs, slices, self._runs.state(), start, has_hooked())

    def _check_backward(
        self, probe: _Run, without_duplicate: Callable[[], _Run], only: set[Edge] | None
    ) -> None:
        if not recorded_layers(probe.outputs):
            return
        if torch.float16 in probe.slices.dtypes:
            raise NeedsAll("float16 is too narrow to show that f's own backward code is linear")
        fewer = [] if self._runs.drew else without_duplicate().outputs
        with self._runs.aside(), self._runs.watching(Slices([])):
            require_linear(probe.outputs, fewer, self._start, probe.eps, only)

    def _explain(self, probe: _Run, again: Callable[[], _Run]) -> None:
        """The probe differs from the main run. Either `f` mixes, or it is not repeatable."""
        if not (self._check or self._runs.allow_random):
            self._runs.undo()
            second, ends = again(), [[y.detach()[at] for y in probe.outputs] for at in (-1, -2)]
            per_slice = probe.slices.foreign or any_differ(ends[0], ends[1])  # as draws are
            changed = probe.differs_from([y.detach() for y in second.outputs], second.slices)
            if changed and not per_slice:
                raise ValueError(
                    "f gives other results each time that it gets the same input, through state "
                    "that dedup cannot put back, such as an iterator or a growing list, and dedup "
                    "calls it more than once; take that value outside f and pass it in"
                )
        self._mixes("f's result for one depends on the others, their number or its position")

    def _mixes(self, reason: str) -> None:
        if not self._check:
            raise NeedsAll(reason)
        self.mixing = reason


def _remembered_as(f: Any) -> Any:
    """Its key in `_PASSED`, or None. Checkpointing counts on the same operators each time."""
    owner = f if isinstance(f, nn.Module) else getattr(f, "__code__", None)
    return owner if isinstance(owner, Hashable) and not (is_packing() or handlers()) else None
