"""The function mode in which `f` runs: `transformable`, and what else a schedule needs to know."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from torch.compiler import is_dynamo_compiling

from functx._core.agreement import agreed, is_innermost, require_all_present
from functx._core.dtypes import is_inexact
from functx._effects.draws import Draw
from functx._effects.writes import NORMS, finder_of, written_by
from functx._portable import UNINITIALIZED, PortableKernels, Views, is_ordinary
from functx._torch.calls import in_python, is_control_flow, map_tensors, tensors_in
from functx._torch.constants import only_inlined
from functx._torch.frames import asks_for_a_shortcut
from functx._torch.functions import apply_function
from functx._torch.questions import can_read_values
from functx._torch.redirecting import set_
from functx._torch.running import in_transform, outside_transforms
from functx._torch.saved import is_packing
from functx._torch.substituting import batched_by_all
from functx._torch.wrappers import (
    batch_levels,
    is_batched,
    is_batched_at,
    is_view,
    storage_id,
    whole_batch,
)
from functx._vmap.branches import Branches
from functx._vmap.fresh import BatchingFresh, batched_as, is_fresh
from functx._vmap.interruption import Interruption
from functx._vmap.randomness import Randomness
from functx._vmap.state import State

_LOOKS = {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")}
_LOOKS |= {Tensor.size, Tensor.dim}
_PRODUCTS = {F.linear, torch.addmm}  # for which a subclass may have a quicker kernel
# Python's protocols and `hasattr` work by the first two, which no sample's values cause.
_NOT_OF_VMAP = (TypeError, AttributeError, torch.OutOfMemoryError, MemoryError)


class Watcher(PortableKernels):
    """Watches all runs of one call.

    Attributes:
        branches: Of the current run, or None if that is of one sample without `vmap`.
        interruption: The first of the current run.
        is_on: Whether the call is still going. A checkpoint may use this mode again later.
        checkpoints: Whether torch's checkpoint will run a part of this run again.
        wrote_to_a_view: If so, a backward pass will write into its cotangent.
    """

    def __init__(self, randomness: Randomness) -> None:
        super().__init__()
        self.randomness, self.state = randomness, State()
        self.branches: Branches | None = None
        self.interruption: Interruption | None = None
        self.is_on, self._was_packing = True, is_packing()
        self._batched_makers: set[Any] = set()  # of fresh tensors that get a sample's values
        self._spared: set[int] = set()  # the levels of outer `vmap`s that need not batch them

    def start_run(self, branches: Branches | None) -> None:
        """Forget the last run. Call it inside the `vmap`, if there is one."""
        PortableKernels.__init__(self)
        self.branches, self.checkpoints, self.wrote_to_a_view = branches, False, False
        self._marker = batched_by_all(self._spared) if branches and self._batched_makers else None

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _LOOKS or is_dynamo_compiling():  # The first `torch.cond` loads the compiler.
            return func(*args, **kwargs or {})
        kwargs = kwargs or {}
        is_special = self.followers or _is_special(func, self.branches is None) or self.sees_all()
        is_special = is_special or not is_ordinary(func, args, kwargs)
        if not self.is_on:
            return self.run(func, types, args, kwargs)
        try:
            result = (
                self._special(func, types, args, kwargs) if is_special else func(*args, **kwargs)
            )
        except Exception as error:
            if self.branches is None or isinstance(error, _NOT_OF_VMAP):
                raise
            result = self._recovered(error, func, args, kwargs)
        if type(result) is Tensor and (  # Either shows that the run has made it.
            is_batched_at(result, self.state.level) if self.branches else result.grad_fn
        ):
            return result
        return self._noted(result, func, args, kwargs)

    def sees_all(self) -> bool:
        """Whether `run` must now get every call, and not only those that have a rule."""
        return is_packing()

    def _special(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (method := _method_for(func)) is not None:
            if (known := getattr(self, method)(func, args, kwargs)) is not None:
                return known
        elif "out" in kwargs or "inplace" in kwargs:
            self.on_write(func, args, kwargs)
        if type(own := kwargs.get("generator", args[-1] if args else None)) is Generator:
            self.randomness.notice(Draw("", own.device, own))
        if is_packing() and not self._was_packing:
            return self._under_torchs_checkpoint(func, args, kwargs)
        return self.run(func, types, args, kwargs)

    def run(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `func`, or what stands in for it."""
        return super().__torch_function__(func, types, args, kwargs)

    def again(self) -> PortableKernels:
        if self.branches is not None and self._batched_makers:
            return BatchingFresh(self._batched_makers)
        return PortableKernels()

    def batched(self, x: Tensor) -> Tensor:
        """A copy of `x` for each sample, into which that can write its own values."""
        if self.branches is None or self.state.batches(x):
            return x
        return batched_as(batched_by_all() if self._marker is None else self._marker, x)

    def _noted(self, result: Any, func: Any, args: Any, kwargs: Any) -> Any:
        """`result`, once its fresh tensors are known as such, and batched if they need to be."""
        state = self.state
        if not isinstance(result, Tensor):
            for y in tensors_in(result) if isinstance(result, tuple | list) else ():
                self._noted(y, None, args, kwargs)
            return result
        if storage_id(result) in state.made if self.branches is None else state.batches(result):
            return result
        if is_fresh(result, args, kwargs):
            state.made[storage_id(result)] = maker = func and (func, result.dtype)
            return self.batched(result) if maker in self._batched_makers else result
        source = args[0] if self.branches is None and args else None
        is_alias = isinstance(source, Tensor) and storage_id(source) == storage_id(result)
        if is_alias and state.has_made(args[0]):  # as after `detach`, which hides the graph
            state.made[storage_id(result)] = None
        return result

    def _recovered(self, error: Exception, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of a call that failed under `vmap`, or an interruption.

        `f` must not catch the error, which may be of one sample only, or of none.
        """
        state, tensors = self.state, tensors_in(args, kwargs)
        if self.branches is None or not is_innermost(self.branches):
            raise error
        targets = self._targets(func, args, kwargs)
        shared = [storage_id(x) for x in targets if not state.batches(x)]
        if makers := {state.made.get(own) for own in shared} - {None, *self._batched_makers}:
            if not self._batched_makers:  # A needless level would spread, and fail other writes.
                self._spared = set(range(state.level)).difference(*map(batch_levels, tensors))
            self._batched_makers |= makers
            raise Interruption(self)
        if targets and self._spared & batch_levels(batched_by_all()):
            self._spared = set()
            raise Interruption(self)
        if not any(map(is_batched, tensors)):
            raise error
        if any(map(state.batches, tensors)):
            changes = state.journal.changes
            state.tainted += [changes[own] for own in shared if own in changes]

        def with_integers(read: Any) -> Any:
            def shared(x: Tensor) -> Tensor:
                return read(x) if is_batched(x) and not is_inexact(x.dtype) else x

            return self.run(func, (), map_tensors(shared, args), map_tensors(shared, kwargs))

        discrete = any(is_batched(x) and not is_inexact(x.dtype) for x in tensors)
        if discrete and not targets and can_read_values(*tensors):  # They may set a shape.
            with suppress(RuntimeError, ValueError, IndexError):  # The loop will raise its own.
                with_integers(_of_first_sample)
                return with_integers(agreed)
        raise Interruption(self, failure=error)

    def _under_torchs_checkpoint(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Its second run will be outside this mode and this `vmap`, and must save the same."""
        if self.branches is not None:
            failure = RuntimeError("f uses torch.utils.checkpoint; use functx.checkpoint")
            raise Interruption(self, failure=failure)
        self.checkpoints = True
        return func(*args, **kwargs)

    def _targets(self, func: Any, args: Any, kwargs: Any) -> list[Tensor]:
        targets, views = written_by(func, args, kwargs), self.followers.get(Views)
        if isinstance(views, Views):
            targets += [base for x in targets for base in views.bases_of(x)]
        return targets

    def before_module(self, module: nn.Module) -> None:
        """`module` is about to run."""
        self.state.journal.before_module(module)

    def before_write(self, x: Tensor) -> None:
        """`x` is about to be written in place."""
        if not self.state.has_made(x) and can_read_values(x):
            self.state.before_write(x)
        elif x.requires_grad and is_view(x):
            self.wrote_to_a_view = True

    # The rest run before a call, as `_method_for` says. A result other than None stands for its.

    def on_write(self, func: Any, args: Any, kwargs: Any) -> None:
        targets = self._targets(func, args, kwargs)
        for x in targets:
            self.before_write(x)
        is_norm = getattr(func, "__name__", "").startswith(NORMS)
        if is_norm and not all(map(self.state.has_made, targets)):
            raise ValueError(
                "f updates running statistics, as BatchNorm does in training mode, which mixes "
                "the samples; call .eval() on the model, or use GroupNorm"
            )

    def on_numpy(self, func: Any, args: Any, kwargs: Any) -> None:
        """No mode sees a write to the array."""
        if not self.state.has_made(args[0]) and can_read_values(args[0]):
            self.state.before_exposing(args[0])

    def on_new_data(self, func: Any, args: Any, kwargs: Any) -> None:
        if nn.parameter.is_lazy(args[0]):
            raise Interruption(self, error=NotImplementedError(UNINITIALIZED))
        if in_transform():  # torch lets it corrupt a tensor that no transform wraps.
            raise RuntimeError("f calls set_ or assigns to .data, which no transform supports")
        if not self.state.has_made(args[0]):
            self.state.journal.before_new_data(args[0])

    def on_bool(self, func: Any, args: Any, kwargs: Any) -> bool | None:
        if self.randomness.option != "different" or asks_for_a_shortcut():
            return None
        self.randomness.is_deciding = True
        try:
            outcome = self.run(func, (), args, kwargs)
        finally:
            self.randomness.is_deciding = False
        if not self.randomness.follows(outcome):
            raise Interruption(self, redrawn=True)
        return outcome

    def on_control_flow(self, func: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return in_python(func, *args)

    def on_function(self, *_: Any) -> None:
        """A custom Function may run any code on each sample, as `custom_root` does."""
        require_all_present()

    def on_autograd(self, func: Any, args: Any, kwargs: Any) -> Any:
        """`f` takes a derivative itself."""

    def on_requires_grad(self, func: Any, args: Any, kwargs: Any) -> None:
        """It is about to."""


_METHODS = {
    Tensor.__bool__: "on_bool",
    Tensor.numpy: "on_numpy",
    Tensor.__array__: "on_numpy",
    Tensor.data.__set__: "on_new_data",  # type: ignore[attr-defined]
    set_: "on_new_data",
    Tensor.requires_grad_: "on_requires_grad",
    Tensor.requires_grad.__set__: "on_requires_grad",  # type: ignore[attr-defined]
    Tensor.backward: "on_autograd",
    torch.autograd.backward: "on_autograd",
    torch.autograd.grad: "on_autograd",
    apply_function: "on_function",
}


@lru_cache(maxsize=4096)
def _method_for(func: Any) -> str | None:
    """The method of `Watcher` that must run before `func` does."""
    if is_control_flow(func):
        return "on_control_flow"
    return _METHODS.get(func) or ("on_write" if finder_of(func) else None)


@lru_cache(maxsize=4096)
def _is_special(func: Any, is_alone: bool) -> bool:
    """Whether a call of `func` needs more than its rules, whatever its arguments."""
    if (func in _PRODUCTS and not is_alone) or _method_for(func):
        return True
    return getattr(func, "__name__", "") in ("poisson", "binomial")  # These take a generator.


def _of_first_sample(x: Tensor) -> Tensor:
    values = whole_batch(x)
    with outside_transforms():
        return values[(0,) * (values.ndim - x.ndim)]
