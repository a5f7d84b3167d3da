"""Functions of a norm `r` where it is zero.

There autograd takes `r` for a constant, which loses the even powers of a smooth function of it.
A power `(k r)ⁿ` gets its term back as `kⁿ Sⁿᐟ²`, from the sum of squares `S`. Where the slope in
`r` may cancel in another way, as in `(1 + r) exp(-r)`, the second derivative raises. Any other
function of `r` has a kink, at which torch's convention stands.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functx._portable.followers import Follower, follows
from functx._portable.operators.distances import squared_distances
from functx._portable.operators.norms import MEASURES, Vectors, listed, power
from functx._portable.rules import widened
from functx._portable.special.memory import Memory
from functx._portable.special.missing import missing, odd_weights, probe_of
from functx._portable.special.steps import (
    BY_MASK,
    BY_VALUE,
    CASTS,
    LOSSES,
    MOVES,
    Call,
    call_of,
    is_floating,
    names,
)
from functx._portable.whole import refuses_functions
from functx._torch.calls import CallHandler, map_tensors, tensors_in
from functx._torch.questions import anywhere, can_read_values, may_be_differentiated
from functx._torch.running import in_forward_ad, is_traced, outside_transforms
from functx._torch.signatures import bind
from functx._torch.spellings import spellings
from functx._torch.watched import extremes, may_be_set
from functx._torch.wrappers import is_recorded, whole_batch

_CURVATURE = (
    "a second derivative is taken where a norm, distance or absolute value is zero, through a "
    "function of it that is no plain even power, such as a Matérn kernel; its curvature there "
    "cannot be had. Give those entries a series in the sum of squares s, as in "
    "torch.where(s == 0, 1 - s / 2, kernel), or mask them"
)
_EVEN = names("bessel_j0 cos cosh i0 modified_bessel_i0 sinc spherical_bessel_j0")
_LINEAR = CASTS | names("add conj neg real rsub sub")
_JOINS = names("cat concat concatenate hstack stack vstack")
_PRODUCTS = names("bmm dot einsum inner matmul mm mv outer tensordot vdot linalg_vecdot")
_LAYERS = _PRODUCTS | names("""
    addmm addmv avg_pool1d avg_pool2d avg_pool3d baddbmm conv1d conv2d conv3d cumsum diag diag_embed
    index_add linear pad rmatmul scatter_add trace
""")
_ROOTS = [func for name in ("abs", "absolute", "sqrt") for func in spellings(name)]
_STARTS = dict.fromkeys([*MEASURES, *_ROOTS, Tensor.__abs__, torch.cdist, *spellings("cdist")])


class _Power(NamedTuple):
    """A tensor is `factor * r**degree`, and `r**p` is `total` where `r` is zero, which is `at`."""

    at: Tensor
    total: Tensor
    factor: Tensor
    p: int
    degree: int = 1


class _Kink(NamedTuple):
    """How a tensor depends on norms that are zero.

    Attributes:
        probe: Zeros, which move where such a norm's vector does. None after a `sqrt`, whose
            derivatives are NaN there.
        is_curved: Whether it is more than a linear function of them.
    """

    probe: Tensor | None
    power: _Power | None = None
    is_curved: bool = False


@follows(*_STARTS)
class Vanishing(Follower):
    """Remembers what is computed from a norm, a distance, `abs` or `sqrt` that has a zero."""

    def __init__(self) -> None:
        self.kinks: Memory[_Kink] = Memory()
        self._zeros: list[Tensor] = []  # for each norm, whether it has one

    @staticmethod
    def starts_at(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """At any of them that may be differentiated."""
        return in_forward_ad() or is_traced() or any(map(is_recorded, tensors_in(args, kwargs)))

    def is_idle(self) -> bool:
        """If it had no zero."""
        return not self.kinks.is_used

    def is_among(self, tensors: Callable[[], list[Any]]) -> bool:
        """Whether any of `tensors()` is a function of a norm that really is zero."""
        found = self.kinks.notes() and self.kinks.recall(dict(enumerate(tensors())))
        return bool(found) and any(map(anywhere, self._zeros))

    def run(
        self, proceed: CallHandler, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make the call, and add to its result the term that it lacks."""
        call = call_of(func, args, kwargs)
        known = self.kinks.recall(call.slots)
        if call.in_place and known:
            call = call._replace(slots=map_tensors(torch.clone, call.slots))
        result = proceed(func, args, kwargs)
        y = args[0] if call.name == "setitem" else result
        if known and isinstance(y, tuple | list):  # as from `unbind` or `sort`
            for part in [x for x in y if is_floating(x) and may_be_differentiated(x)]:
                if (kink := _through_layer(proceed, call, known, part)) is not None:
                    self.kinks.note(part, kink)
        if not (known or func in _STARTS or call.name in _JOINS) or not is_floating(y):
            return result
        if func in _STARTS and not (known and call.is_step(y)):
            mended, kink = _norm(call, args, kwargs, y) if _may_vanish(y) else (y, None)
            if kink is not None and can_read_values(y):
                self._zeros.append(_is_any_zero(y))
            if known and func in MEASURES:
                mended = _of_norms(proceed, call, args, kwargs, known, mended)
        elif not may_be_differentiated(y) or y is call.slots[call.first]:
            return result
        elif call.name in _JOINS:
            mended, kink = y, self._joined(proceed, call)
        else:
            mended, kink = _after(proceed, call, known, y)
        if kink is not None and (kink.probe is not None or kink.power is not None):
            self.kinks.note(mended, kink)
        return result if call.in_place else mended

    def _joined(self, proceed: CallHandler, call: Call) -> _Kink | None:
        parts = call.slots[call.first]
        known = self.kinks.recall(dict(enumerate(parts)))
        probes = {at: kink.probe for at, kink in known.items() if kink.probe is not None}
        if not probes:
            return None
        zeros = [torch.zeros_like(x.detach().real) for x in parts]
        every = [x + probes[at] if at in probes else x for at, x in enumerate(zeros)]
        return _Kink(call.again(proceed, {call.first: every}))


def _may_vanish(r: Tensor) -> bool:
    if refuses_functions() and can_read_values(r) and not anywhere(r == 0):
        return False
    found = extremes(r)
    return not (found is not None and found[0] > 0) and may_be_differentiated(r)


def _is_any_zero(r: Tensor) -> Tensor:
    every = whole_batch(r)
    with outside_transforms():
        return (every == 0).any()


def _vectors(call: Call, args: Any, kwargs: Any) -> Vectors | None:
    """What one of the `MEASURES` takes the norms of, unless it is another kind of norm."""
    rule, vectors = MEASURES[call.func]
    args, kwargs = bind(rule.signature, args, kwargs)
    if rule.only is not None and not rule.only(*args, **kwargs):
        return None
    return vectors(*args, **{name: x for name, x in kwargs.items() if name != "dtype"})


def _of_norms(
    proceed: CallHandler, call: Call, args: Any, kwargs: Any, known: dict[Any, _Kink], y: Tensor
) -> Tensor:
    """The norm `y` of other norms, which squares them."""
    found = _vectors(call, args, kwargs)
    if found is None or found.p != 2 or call.name == "pdist":
        return y
    for kink in known.values():
        if kink.probe is not None:
            probe = torch.where(found.x == 0, kink.probe, 0)
            y = _added(proceed, call, y, missing(_CURVATURE, probe, probe).sum())
    return y


def _norm(call: Call, args: Any, kwargs: Any, r: Tensor) -> tuple[Tensor, _Kink | None]:
    """The result `r` of a norm, with derivatives that are finite at its zeros, and its kink."""
    at, x = r == 0, call.slots[call.first]
    p: float = 2
    if "out" in kwargs or not is_floating(x):
        return r, None
    if call.name == "sqrt":
        total, probe = x, None
    elif call.name == "abs":
        total, probe = power(x, 2), probe_of(x, [])
    elif call.name == "cdist":
        x1, x2 = (widened(x) for x in tensors_in(call.slots)[:2])
        if call.slots.get(2, call.slots.get("p", 2)) != 2:
            return r, None
        if x is call.slots.get(1) and not may_be_set(at.triu(1) | at.tril(-1)):
            return r, None
        total = squared_distances(x1, x2)
        probe = probe_of(x1, [-1]).unsqueeze(-1) - probe_of(x2, [-1]).unsqueeze(-2)
    else:
        if (found := _vectors(call, args, kwargs)) is None:
            return r, None
        (x, p, dim), rule = found, MEASURES[call.func][0]
        if 1 < p < float("inf") and not rule.when(tensors_in(args, kwargs)):
            args, kwargs = bind(rule.signature, args, kwargs)
            r = rule.run(call.func, *args, **kwargs)  # torch's second derivative is 0 / 0.
        if not (p > 0 and p % 2 == 0):
            return r, None
        dims = listed(dim, x)
        total, probe = power(x, p).sum(dims).reshape(r.shape), probe_of(x, dims).reshape(r.shape)
    total = torch.where(at, total - total.detach(), 0)
    probe = None if probe is None else torch.where(at, probe, 0)
    return r, _Kink(
        probe, _Power(at, total, torch.ones((), dtype=r.dtype, device=r.device), int(p))
    )


def _after(
    proceed: CallHandler, call: Call, known: dict[Any, _Kink], y: Tensor
) -> tuple[Tensor, _Kink | None]:
    """The result `y` of a call on tensors with kinks, with what it lacks, and its own kink."""
    first = known.get(call.first)
    probes = {key: kink.probe for key, kink in known.items() if kink.probe is not None}
    is_curved = any(kink.is_curved for kink in known.values())
    if call.name in MOVES:
        return y, _moved(proceed, call, first) if first and call.is_step(y) else None
    if call.name in ("sum", "mean") and call.first in probes:
        whole = probes[call.first].expand(call.slots[call.first].shape)
        return y, _Kink(call.again(proceed, {call.first: whole}))
    if not (call.is_step(y) or call.name in LOSSES):
        if call.name in _PRODUCTS and len(probes) > 1 and not is_curved:
            terms = [missing(_CURVATURE, probe, probe).sum() for probe in probes.values()]
            return _added(proceed, call, y, sum(terms[1:], terms[0])), None
        return y, _through_layer(proceed, call, known, y)
    if call.name in CASTS:
        return y, first
    if call.name in BY_MASK or call.name in BY_VALUE:
        return y, _selected(call.taken(y), known, is_curved)

    if (raised := _power_after(proceed, call, known)) is not None and raised.degree % raised.p == 0:
        return _smooth(proceed, call, raised, y, finite=len(probes) > 0), None
    if not probes:
        return y, _Kink(None, raised)
    probe = sum(list(probes.values())[1:], next(iter(probes.values())))
    is_scaled = len(known) == 1 and (
        call.name == "mul" or (call.name == "div" and first is not None)
    )
    if raised is None and (factors := _lost_factors(call, probes, is_curved)):
        term = missing(_CURVATURE, *factors)
        y = _added(proceed, call, y, term if call.is_step(y) else term.sum())
    if is_scaled and call.name == "mul":
        for key, x in call.slots.items():
            if key not in known and isinstance(x, Tensor) and not may_be_differentiated(x):
                probe = torch.where(x != 0, probe, 0)  # a mask
    kink = _Kink(probe, raised, is_curved or not (is_scaled or call.name in _LINEAR))
    return y, kink if call.is_step(y) else None


def _through_layer(
    proceed: CallHandler, call: Call, known: dict[Any, _Kink], y: Tensor
) -> _Kink | None:
    """The kink after any other call. Only at an entry of zero can a later square cancel its slope.

    A trace cannot see whether there is one, and goes on as long as all steps are linear.
    """
    probes = {key: kink.probe for key, kink in known.items() if kink.probe is not None}
    is_curved = any(kink.is_curved for kink in known.values())
    if not probes or not (anywhere(y == 0) if can_read_values(y) else not is_curved):
        return None
    if call.name in _LAYERS:
        slots = map_tensors(Tensor.detach, call.slots)
        slots.update({key: slots[key] + x.to(slots[key].dtype) for key, x in probes.items()})
        moved = call.again(proceed, slots)
        probe = probe_of(moved, [])
    else:
        # The compiler fails on `mul` under two forward passes.
        each = [x.flatten() @ odd_weights(x.flatten()) for x in probes.values()]
        probe = sum(each[1:], each[0])
    return _Kink(torch.where(y == 0, probe, 0), None, is_curved or call.name not in _LAYERS)


def _lost_factors(call: Call, probes: dict[Any, Tensor], is_curved: bool) -> list[Tensor]:
    """The two factors of a term in `r²`, if the slope in `r` may cancel in this step."""
    probe, x = next(iter(probes.values())), call.slots[call.first]
    if call.name in LOSSES:
        probe = torch.where(x == tensors_in(call.slots)[1], probe, 0)
        return [] if call.name == "l1_loss" else [probe, probe]
    if len(probes) > 1:
        return list(probes.values())[:2] if is_curved or call.name not in _LINEAR else []
    if call.name in _EVEN or (call.name in ("pow", "square") and call.first in probes):
        probe = probe if call.name in _EVEN else torch.where(x == 0, probe, 0)
        return [probe, probe] if call.name in _EVEN or _exponent(call) in (2, None) else []
    return []


def _exponent(call: Call) -> Any:
    """That of a power, if it is a Python number."""
    exponent = 2 if call.name == "square" else call.slots.get(1, call.slots.get("exponent"))
    return exponent if isinstance(exponent, int | float) else None


def _power_after(proceed: CallHandler, call: Call, known: dict[Any, _Kink]) -> _Power | None:
    """The result of an elementwise step as a power of one norm, if it is one."""
    powers = {key: kink.power for key, kink in known.items() if kink.power is not None}
    if len(powers) < len(known):
        return None
    one, *others = powers.values()
    factors = {key: item.factor for key, item in powers.items()}
    degree, first_only = one.degree, list(known) == [call.first]
    if call.name == "mul" and all(other.total is one.total for other in others):
        degree = sum([item.degree for item in powers.values()])
    elif call.name in ("pow", "square") and first_only and (n := _exponent(call)) is not None:
        if n <= 0 or n % 1:
            return None
        degree *= int(n)
    elif not (call.name in ("div", "neg") and first_only and not call.slots.get("rounding_mode")):
        return None
    plain = getattr(torch, call.name)
    return one._replace(
        factor=call._replace(func=plain, in_place=False).again(proceed, factors), degree=degree
    )


def _smooth(proceed: CallHandler, call: Call, raised: _Power, y: Tensor, finite: bool) -> Tensor:
    """An even power `y`, with its term at the zeros. `finite` is of its derivatives there."""
    n = raised.degree // raised.p
    term = proceed(torch.mul, (raised.factor, raised.total if n == 1 else raised.total**n), {})
    term = proceed(torch.where, (raised.at, term, 0), {})
    if not finite:
        y = proceed(
            Tensor.masked_fill_ if call.in_place else Tensor.masked_fill, (y, raised.at, 0), {}
        )
    return _added(proceed, call, y, term)


def _added(proceed: CallHandler, call: Call, y: Tensor, zeros: Tensor) -> Tensor:
    zeros = proceed(Tensor.to, (zeros, y.dtype), {})
    return proceed(Tensor.add_ if call.in_place else torch.add, (y, zeros), {})


def _moved(proceed: CallHandler, call: Call, kink: _Kink) -> _Kink:
    def move(x: Tensor) -> Tensor:
        return call.moved(proceed, x.expand(call.slots[call.first].shape))

    raised = kink.power
    if raised is not None:
        factor = move(raised.factor) if raised.factor.ndim else raised.factor
        raised = raised._replace(at=move(raised.at), total=move(raised.total), factor=factor)
    return _Kink(None if kink.probe is None else move(kink.probe), raised, kink.is_curved)


def _selected(taken: dict[Any, Tensor], known: dict[Any, _Kink], is_curved: bool) -> _Kink:
    probes = [torch.where(taken[k], x.probe, 0) for k, x in known.items() if x.probe is not None]
    (key, kink), *others = known.items()
    raised = None if others else kink.power
    raised = None if raised is None else raised._replace(at=raised.at & taken[key])
    return _Kink(sum(probes[1:], probes[0]) if probes else None, raised, is_curved)
