"""The branch not taken: `where(x > 1, x.sqrt(), 3 * x)` has the derivative of `3 * x` below 1.

A selection hands the entries that it drops a zero cotangent, and a singular step multiplies that
by NaN. So the steps from a singular one on are remembered, and a selection takes them again with
each operand `x` replaced by `where(live, x, x.detach())`, which stops the NaN at every order. The
zero thus comes from a mask: a cotangent that merely is zero, as at a kink, still gives NaN.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from functx._core.dtypes import cast
from functx._portable.followers import Follower, follows
from functx._portable.special.memory import Memory
from functx._portable.special.overwriting import overwrite
from functx._portable.special.singular import (
    can_overflow,
    is_singular,
    may_be_at_pole,
    may_overflow,
    singular_functions,
)
from functx._portable.special.steps import (
    BY_MASK,
    BY_VALUE,
    CASTS,
    ELEMENTWISE,
    LOSSES,
    MOVES,
    Call,
    call_of,
    is_floating,
    names,
)
from functx._portable.whole import refuses_functions
from functx._torch.calls import CallHandler, map_tensors, tensors_in
from functx._torch.questions import may_be_differentiated
from functx._torch.spellings import spellings
from functx._torch.trees import torch_pytree
from functx._torch.watched import writes_to

_STEPS = ELEMENTWISE | LOSSES | MOVES
_TESTS = names("isfinite isinf isnan")  # Who asks has gaps in the data, where any step is singular.
# A loop that selects in every round would take its whole history again each time.
_MOST_STEPS_REPEATED = 64


class _Step:
    """How to compute a tensor again.

    Attributes:
        call: With a `_Step` for each operand that has one, and the tensor for any other.
        taken: For a selection, the entries that come from each operand.
        writes: For each tensor that the call holds, its count of writes.
    """

    def __init__(self, call: Call, result: Tensor, taken: dict[Any, Tensor], number: int) -> None:
        self.shape, self.dtype, self.device = result.shape, result.dtype, result.device
        self.number, self.was_retaken = number, False
        self.spell(call, taken)

    def spell(self, call: Call, taken: dict[Any, Tensor]) -> None:
        self.call, self.taken = call, taken
        self.writes = [(x, writes_to(x)) for x in tensors_in(call.slots)]
        self.sources = {key: x for key, x in call.slots.items() if isinstance(x, _Step)}


@follows(*singular_functions(), *[func for name in _TESTS for func in spellings(name)])
class Branches(Follower):
    """Remembers the steps after a singular one. A constant among them has the note None."""

    def __init__(self) -> None:
        self.steps: Memory[_Step | None] = Memory()
        self.twins: Memory[list[tuple[Tensor, Tensor]]] = Memory()  # retakes, and where they live
        self.count = 0
        self.gaps: list[Any] = []  # the notes of each block that has tested for NaN

    @staticmethod
    def starts_at(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """At a singular operator whose operands may be special, or at a test for NaN."""
        call = call_of(func, args, kwargs)
        return call.name in _TESTS or (
            is_singular(call) and (can_overflow(call) or may_be_at_pole(call))
        )

    def is_idle(self) -> bool:
        """If the values were far from any singular point."""
        return not (self.steps.is_used or self.gaps)

    def run(
        self, proceed: CallHandler, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make the call, remember it if it is a step, and mend it if it is a selection."""
        call = call_of(func, args, kwargs)
        if call.name not in _STEPS:
            if call.name in _TESTS and not self._has_gaps():
                self.gaps.append(self.steps.notes())
            if func is torch.autograd.grad and self.twins.is_used:
                return self._grad(proceed, args, kwargs)
            if call.name in ("register_hook", "retain_grad"):
                self._stop_at(args[0], call.name)
            if call.name == "data" or (call.name == "detach" and call.in_place):
                self.steps.forget(args[0])  # No count of writes shows these.
            return proceed(func, args, kwargs)

        known = self.steps.recall(call.slots)
        if call.name in MOVES or call.name in CASTS:
            known = {key: step for key, step in known.items() if key == call.first}
        singular = is_singular(call)
        is_special = len(known) > 0 or (singular and may_be_at_pole(call))
        has_gaps = call.name not in MOVES and self._has_gaps()
        if not (is_special or (singular and can_overflow(call)) or has_gaps):
            return proceed(func, args, kwargs)
        steps = {key: step for key, step in known.items() if step is not None}
        before = map_tensors(torch.clone, call.slots) if call.in_place else call.slots
        result = proceed(func, args, kwargs)
        y = call.slots[call.first] if call.in_place else result
        if not (call.is_step(y) and (is_special or may_overflow(y))):
            return result
        if not (torch.is_grad_enabled() and may_be_differentiated(y)):
            self.steps.note(y, None)
            return result
        if not call.in_place and y is call.slots[call.first]:
            return result
        y = self._remember(proceed, call._replace(slots=before), steps, y)
        return result if call.in_place else y

    def returned(self, result: Any) -> Any:
        """A copy of each bypassed tensor, so that its gradient is refused and never partial."""
        if not (self.twins.is_used and self.twins.recall(dict(enumerate(tensors_in(result))))):
            return result
        return torch_pytree.tree_map(
            lambda x: x.clone() if self.twins.recall({0: x}) else x, result
        )

    def _has_gaps(self) -> bool:
        return len(self.gaps) > 0 and any(notes is self.steps.notes() for notes in self.gaps)

    def _remember(
        self, proceed: CallHandler, call: Call, steps: dict[Any, _Step], y: Tensor
    ) -> Tensor:
        selects = call.name in BY_MASK or call.name in BY_VALUE
        slots = {key: steps[key] if key in steps else _kept(x) for key, x in call.slots.items()}
        self.count += 1
        step = _Step(call._replace(slots=slots), y, call.taken(y) if selects else {}, self.count)
        history = _history(step) if steps and (selects or call.picks()) else []
        if history and _is_intact(history) and not (call.in_place and refuses_functions()):
            repeated = sum([earlier.was_retaken for earlier in history])
            again, live = _retake(proceed, history)
            y = overwrite(y, again[step]) if call.in_place else again[step]
            if not is_dynamo_compiling():
                self._note_twins(again, live)
            if repeated > _MOST_STEPS_REPEATED:
                for x, (earlier, _) in list(self.steps.notes().items()):
                    if earlier in again:
                        self.steps.forget(x)
                return y
        self.steps.note(y, step)
        return y

    def _stop_at(self, x: Tensor, method: str) -> None:
        """Have every later retake start from `x`, since `method` watches its gradient."""
        if self.twins.recall({0: x}):
            raise ValueError(
                f"{method} would miss the gradient of an earlier selection, which has taken the "
                f"tensor's steps again to keep a NaN out; call {method} before the selection"
            )
        if (step := self.steps.recall({0: x}).get(0)) is not None:
            step.spell(call_of(torch.clone, (x,), {}), {})
            self.steps.note(x, None)

    def _note_twins(self, again: dict[_Step, Tensor], live: dict[_Step, Any]) -> None:
        for x, (step, writes) in list(self.steps.notes().items()):
            if step in again and x.requires_grad and writes == writes_to(x):
                earlier = self.twins.recall({0: x}).get(0, [])
                self.twins.note(x, [*earlier, (again[step], live[step])])

    def _grad(self, proceed: CallHandler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`autograd.grad`, where the gradient of a tensor includes those of its retakes."""
        outputs, inputs = args
        twins = self.twins.recall(dict(enumerate(inputs)))
        if not twins:
            return proceed(torch.autograd.grad, args, kwargs)
        extra = [(at, twin, live) for at, pairs in twins.items() for twin, live in pairs]
        every = (*inputs, *[twin for _, twin, _ in extra])
        grads = proceed(torch.autograd.grad, (outputs, every), {**kwargs, "allow_unused": True})
        totals = list(grads[: len(inputs)])
        for (at, _, live), grad in zip(extra, grads[len(inputs) :], strict=True):
            if grad is not None:
                grad = torch.where(live, grad, 0)
                totals[at] = grad if totals[at] is None else totals[at] + grad
        if not kwargs.get("allow_unused") and any(total is None for total in totals):
            raise RuntimeError("an input of autograd.grad is not used; pass allow_unused=True")
        return tuple(totals)


def _kept(x: Any) -> Any:
    """An argument as it is now. On the CPU only singular values lead here, so copies are rare."""
    if isinstance(x, Tensor):
        return x.clone() if x.is_cpu else x
    if type(x) in (tuple, list):
        return type(x)([_kept(item) for item in x])
    return x.copy() if type(x).__name__ == "ndarray" else x


def _history(last: _Step) -> list[_Step]:
    """`last` and the steps that lead to it, in order."""
    found, pending = {last.number: last}, [last]
    while pending:
        for source in pending.pop().sources.values():
            if source.number not in found:
                found[source.number] = source
                pending.append(source)
    return [found[number] for number in sorted(found)]


def _is_intact(history: list[_Step]) -> bool:
    return all(writes_to(x) == count for step in history for x, count in step.writes)


def _retake(
    proceed: CallHandler, history: list[_Step]
) -> tuple[dict[_Step, Tensor], dict[_Step, Any]]:
    """Each step's result once more, and the entries of it that reach the last: None for all."""
    live: dict[_Step, Any] = {history[-1]: None}
    needed: dict[_Step, dict[Any, Any]] = {}
    for step in history[::-1]:
        needed[step] = _needed(proceed, step, live[step])
        for key, source in step.sources.items():
            mask = _reduced(needed[step][key], source.shape)
            live[source] = live[source] | mask if live.get(source, mask) is not mask else mask

    again: dict[_Step, Tensor] = {}
    for step in history:
        operands = {key: again[source] for key, source in step.sources.items()}
        for key, mask in needed[step].items():
            is_gated = key in step.sources and live[step.sources[key]] is mask
            if not is_gated or step.call.name in BY_VALUE:  # Their tangents multiply by a mask.
                x = operands[key] if key in operands else step.call.slots[key]
                operands[key] = _gated(x, mask, step)
        again[step] = cast(step.call.again(proceed, operands), step.dtype)
        step.was_retaken = True
    return again, live


def _needed(proceed: CallHandler, step: _Step, live: Any) -> dict[Any, Any]:
    """For each operand that may move, the entries that reach the `live` ones of the result."""
    call = step.call
    if step.taken:
        return {key: mask if live is None else mask & live for key, mask in step.taken.items()}
    if call.name in CASTS:
        return {call.first: live}
    if call.name not in MOVES:
        return {key: live for key, x in call.slots.items() if key in step.sources or is_floating(x)}
    shape = call.slots[call.first].shape
    positions = torch.arange(shape.numel() + 1, device=step.device)  # 0 stands for no entry.
    read = call.moved(proceed, positions[1:].view(shape))
    read = read if live is None else torch.where(live, read, 0)
    flags = torch.zeros_like(positions, dtype=torch.bool).scatter(0, read.flatten(), True)
    return {call.first: flags[1:].view(shape)}


def _reduced(mask: Tensor, shape: torch.Size) -> Tensor:
    """Whether `mask` is set for any of the entries to which one of `shape` is broadcast."""
    for _ in range(mask.ndim - len(shape)):
        mask = mask.any(0)
    for dim in range(-mask.ndim, 0):
        if shape[dim] == 1 and mask.shape[dim] != 1:
            mask = mask.any(dim, keepdim=True)
    return mask


def _gated(x: Tensor, live: Tensor, step: _Step) -> Tensor:
    """`x`, with derivatives only where `live`. A weight is broadcast first, and summed after."""
    if step.call.name == "masked_fill" and x.ndim == 0:  # Its value must stay a scalar.
        return x
    if not (may_be_differentiated(x) or step.call.in_place):
        return x
    if x.ndim == 0 and step.dtype.is_complex == x.is_complex():
        x = x.to(step.device, step.dtype)  # With dims, it would decide the result's type.
    return torch.where(live, x, x.detach())
