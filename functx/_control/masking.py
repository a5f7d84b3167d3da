"""Running a function on all samples of a `vmap`, when only some of them are live.

Each masked sample becomes a copy of one live sample, its *stand-in*: a batched `x` from outside
enters as `where(live, x, stand_in_of_x.detach())`. So a masked sample meets no NaN, bad index or
endless loop of its own, agrees on every value that is read, and passes no derivative back. Inside,
the batch is an ordinary one, and masks nest with no further ado.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from functx._control.forms import beside
from functx._control.gates import gated, refuse_write
from functx._effects.reads import QUERIES, SHAPE_QUERIES
from functx._effects.writes import finder_of, written_by
from functx._torch.calls import Calls, is_control_flow, map_tensors, tensors_in, unseen
from functx._torch.constants import only_inlined
from functx._torch.control import back_at, one_sample
from functx._torch.running import running_transforms, transform_count
from functx._torch.substituting import level_of, substitute_of, unwrappings
from functx._torch.wrappers import batch_levels, derivatives_of, storage_id, version_of

_LOOKS = (SHAPE_QUERIES | QUERIES) - {substitute_of}
# These are about a tensor itself, and would be lost on a copy.
_TRACKING = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_NUMBERS = (int, float)


class Mask(Calls):
    """Calls functions for the samples that are `live`, of which `stand_in` is one.

    What one call has made is fit for the next, as the carry of a loop is.
    """

    def __init__(self, live: Tensor, stand_in: dict[int, int]) -> None:
        self.substitutes, self.live, self.stand_in = True, live, stand_in
        self._level, self._is_recording = transform_count(), torch.is_grad_enabled()
        self._inside: dict[int, ref[Tensor]] = {}  # by id, the tensors that need no masking
        self._inner_storages: set[int | None] = set()  # of those that inner transforms made
        self._entered: dict[int, tuple[Tensor, Tensor]] = {}  # by id, a tensor and what entered
        self._read_only: set[int | None] = set()  # the storages of both
        self._copies: list[Tensor] = []

    def call(self, f: Callable[..., Any], args: Sequence[Any]) -> Any:
        """`f(*args)`, of which only the live samples' results mean anything."""
        with self:
            result = f(*args)
        with unseen():
            if any(map(version_of, self._copies)):  # by a write that no mode has seen
                refuse_write()
        return result

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """`handler`, with a shortcut for most calls: a step of a solver is many small ones."""
        if kwargs or not _only_computes(func) or transform_count() != self._level:
            return super().__torch_function__(func, types, args, kwargs)
        inside = self._inside
        for x in args:
            if type(x) not in _NUMBERS and not ((own := inside.get(id(x))) and own() is x):
                args = map_tensors(self._enter, args)
                break
        result = func(*args)
        if type(result) is not Tensor:
            return self._noted(result)
        inside[id(result)] = ref(result)
        return result

    def handler(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call on masked tensors."""
        if func in _LOOKS:
            return func(*args, **kwargs)
        kwargs = map_tensors(self._enter, kwargs)
        if func is torch.autograd.grad:  # It gives the masked samples zeros.
            return self._noted(map_tensors(self._masked, func(*args, **kwargs)))
        if func in _TRACKING:
            self._entered.pop(id(args[0]), None)
            return func(*args, **kwargs)
        args = map_tensors(self._enter, args)
        if any(storage_id(x) in self._read_only for x in written_by(func, args, kwargs)):
            refuse_write()
        return self._noted(func(*args, **kwargs))

    def _noted(self, result: Any) -> Any:
        for y in tensors_in(result):
            self._inside[id(y)] = ref(y)
            if transform_count() > self._level and storage_id(y) not in self._read_only:
                self._inner_storages.add(storage_id(y))
        return result

    def _is_inside(self, x: Tensor) -> bool:
        return (own := self._inside.get(id(x))) is not None and own() is x

    def _enter(self, x: Tensor) -> Tensor:
        if self._is_inside(x):
            return x
        if (known := self._entered.get(id(x))) is not None:
            return known[1]
        # No mode sees a transform wrap its arguments, or unwrap its results.
        is_inner, storage = level_of(x) > self._level, storage_id(x)
        if storage in self._inner_storages or (is_inner and self._wraps_inside(x)):
            return x
        given = substitute_of(x)
        if transform_count() == self._level and torch.is_grad_enabled() == self._is_recording:
            masked = self._masked(given)
        else:  # The next use may not be under this `no_grad`, or inside this transform.
            level = max(level_of(x), self._level)
            with back_at(level), torch.set_grad_enabled(self._is_recording or is_inner):
                masked = self._masked(given)
        own, own_of_given = storage_id(masked), storage if given is x else storage_id(given)
        if own != own_of_given:
            self._copies.append(torch.func.debug_unwrap(masked))
        self._read_only.update((storage, own_of_given, own))
        self._entered[id(x)] = x, masked
        if masked is not x:
            self._inside[id(masked)] = ref(masked)
        return masked

    def _wraps_inside(self, x: Tensor) -> bool:
        return any(map(self._is_inside, unwrappings(x)))

    def _masked(self, x: Tensor) -> Tensor:
        with unseen():
            is_shared = batch_levels(x).isdisjoint(self.stand_in)
            if is_shared and not self._needs_a_gate(x):
                return x
            filler = None if is_shared else one_sample(x, self.stand_in)
        live = beside(self.live, x)
        return gated(x, live) if filler is None else torch.where(live, x, filler)

    def _needs_a_gate(self, x: Tensor) -> bool:
        """Whether the shared `x`, or its tangent, may have a gradient for each sample.

        A masked sample's would be the stand-in's slopes times zero, so NaN where those are
        infinite. In a gradient of the whole batch, the stand-in itself already has that effect.
        """
        outermost, around = min(self.stand_in), running_transforms()[: self._level]
        if not any(transform.kind == "Grad" for transform in around[outermost:]):
            return False
        return any(not 0 < level < outermost for level in derivatives_of(x).levels)


@lru_cache(maxsize=4096)
def _only_computes(func: Any) -> bool:
    """Whether `handler` does no more for `func` than mask its arguments and note its result."""
    is_special = func in _LOOKS or func in _TRACKING or func is torch.autograd.grad
    return not (is_special or is_control_flow(func) or finder_of(func))
