"""What `f` does that its autograd graph does not show: hooks, writes, and branches on values."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Generator, Tensor
from torch.compiler import is_dynamo_compiling

from functx._core.modes import is_autocast
from functx._effects.draws import Draw
from functx._effects.writes import NORMS, finder_of, first_argument
from functx._per_sample import fused
from functx._per_sample.state import UPDATES_STATISTICS, WRITES_A_SAMPLE, State
from functx._portable import PortableKernels
from functx._torch.calls import in_python, is_control_flow, tensors_in
from functx._torch.constants import only_inlined
from functx._torch.intercepting import handlers
from functx._torch.questions import can_read_values
from functx._torch.running import in_forward_ad, in_transform, outside_transforms
from functx._torch.saved import is_packing
from functx._torch.unbatched import transform_count
from functx._torch.wrappers import batch_levels, is_view, whole_batch

_LOOKS = {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")}
_LOOKS |= {Tensor.size, Tensor.dim}
_SHORTCUTS = {
    ("transformers.masking_utils", f"_ignore_{kind}_mask_sdpa")
    for kind in ("causal", "bidirectional")
}


@dataclass(eq=False)
class Interruption(BaseException):  # so that no `except Exception` in `f` swallows it
    """Ends the run that `mode` watches, for the one reason that is given."""

    mode: "Watching"
    flags: list[bool] | None = None  # of a condition on which the samples disagree
    redrawn: bool = False  # A condition has come out otherwise than in an earlier run.
    portable: bool = False  # The graph will be differentiated more than once.
    loop_because: str | None = None  # The samples had better run one at a time.
    error: Exception | None = None  # which would be the outcome on any route


class Watching(PortableKernels):
    """Watches one run of `f`.

    Attributes:
        notice: Told of each draw from a generator that `f` passes.
        portable: Whether to use only kernels that are right under every transform.
        first_order: Whether it has used a kernel that is right for one backward pass only.
        saw_hook: Whether a hook may change a gradient between a layer's result and its weight.
    """

    def __init__(self, state: State, notice: Callable[[Draw], None], portable: bool) -> None:
        super().__init__()
        self.state, self.notice, self.portable = state, notice, portable
        self.first_order = self.saw_hook = self.wrote_to_a_view = False

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _LOOKS or is_dynamo_compiling():  # The first `torch.cond` loads the compiler.
            return func(*args, **kwargs)
        if (method := _method_for(func)) is not None:
            known = getattr(self, method)(func, args, kwargs)
            if known is not None:
                return known
        if kwargs and (kwargs.get("out") is not None or kwargs.get("inplace")):
            self.before_write(args[0] if kwargs.get("inplace") else kwargs["out"], args)
        if type(own := kwargs.get("generator", args[-1] if args else None)) is Generator:
            self.notice(Draw("", own.device, own))
        result = self.run(func, types, args, kwargs)
        if isinstance(result, Tensor) and result.is_leaf:
            self.state.note_made(result, first_argument(args, kwargs))
        return result

    def run(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `func`, or what stands in for it."""
        return super().__torch_function__(func, types, args, kwargs)

    def before_write(self, targets: Any, args: tuple[Any, ...]) -> None:
        """Values computed from `args` are about to be written to the tensors in `targets`."""
        for x in tensors_in(targets):
            if self.state.is_outside(x) and can_read_values(x):
                self.write_outside(x, args)
            elif x.requires_grad and is_view(x):
                self.wrote_to_a_view = True

    def write_outside(self, x: Tensor, args: tuple[Any, ...]) -> None:
        """The same for one tensor that `f` may not have made."""
        self.state.note_write(x)

    def needs_higher_orders(self, *_: Any) -> None:
        """The graph will be differentiated more than once."""
        if self.first_order:
            raise Interruption(self, portable=True)
        self.portable = True

    # The rest run before a call, as `_method_for` says. A result other than None stands for its.

    def on_write(self, func: Any, args: Any, kwargs: Any) -> None:
        targets = finder_of(func)(args, kwargs)  # type: ignore[misc]
        if func.__name__.startswith(NORMS) and any(map(self.state.is_outside, targets or ())):
            raise ValueError(UPDATES_STATISTICS)
        self.before_write(targets, args)

    def on_new_data(self, func: Any, args: Any, kwargs: Any) -> None:
        if in_transform():  # torch lets it corrupt a tensor that no transform wraps.
            raise RuntimeError("f assigns to a tensor's .data, which no transform supports")
        if self.state.is_outside(args[0]):
            self.state.note_new_data(args[0])

    def on_hook(self, *_: Any) -> None:
        self.saw_hook = True

    def on_control_flow(self, func: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return in_python(func, *args)

    def on_bool(self, func: Any, args: Any, kwargs: Any) -> bool | None:
        return None

    def on_experts(self, *_: Any) -> None:
        """A product is about to give each token the weights of its own expert."""


class WatchingAll(Watching):
    """For the `vmap` over the samples, which must be the next transform to start.

    Attributes:
        expected: How the first conditions on these samples came out in an earlier run.
        taken: How those of this run have come out.
    """

    def __init__(self, *args: Any, expected: tuple[bool, ...]) -> None:
        super().__init__(*args)
        self.expected, self.taken = expected, list[bool]()
        self.level = transform_count() + 1

    def run(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rule = fused.EXACT.get(func) or fused.FIRST_ORDER.get(func)
        if rule and self._may_fuse() and (result := rule(*args, **kwargs)) is not None:
            self.first_order = self.first_order or func in fused.FIRST_ORDER
            return result
        return super().run(func, types, args, kwargs)

    def _may_fuse(self) -> bool:
        """Not inside a transform of `f`'s own, nor inside a checkpoint, which watches operators."""
        if self.portable or in_forward_ad() or is_autocast(self.state.params[0].device):
            return False
        return transform_count() == 2 and not handlers()

    def write_outside(self, x: Tensor, args: tuple[Any, ...]) -> None:
        from_sample = any(self.level in batch_levels(value) for value in tensors_in(args))
        if from_sample and self.state.belongs_to_the_model(x):
            raise Interruption(self, error=ValueError(WRITES_A_SAMPLE))
        if self.level not in batch_levels(x):
            super().write_outside(x, args)

    def on_bool(self, func: Any, args: Any, kwargs: Any) -> bool | None:
        condition, levels = args[0], batch_levels(args[0])
        if not levels or condition.numel() != 1 or not can_read_values(condition):
            return None
        values = whole_batch(condition)
        with outside_transforms():
            flags = (values.flatten() != 0).tolist()
        if _only_asks_for_a_shortcut():
            return all(flags)
        at = len(self.taken)
        if at < len(self.expected) and (not self.expected[at]) in flags:
            raise Interruption(self, redrawn=True)
        if all(flags) or not any(flags):
            self.taken.append(all(flags))
            return self.taken[-1]
        if levels == {self.level}:
            raise Interruption(self, flags=flags)
        return None

    def on_experts(self, *_: Any) -> None:
        if self.level == 1:
            reason = "vmap has no rule for the product of a mixture of experts"
            raise Interruption(self, loop_because=reason)


class WatchingOne(Watching):
    """For one sample under plain autograd, which keeps torch's own kernels unless `portable`.

    Attributes:
        unrecorded: The tensors that were read without a graph, as reentrant checkpointing does.
        checkpoints: Whether any tensor that the backward pass needs is to be computed again.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.unrecorded: dict[int, Tensor] = {}
        self.checkpoints, self.first_order = False, not self.portable

    def run(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            self.unrecorded |= {id(x): x for x in tensors_in(args, kwargs) if x.requires_grad}
        elif is_packing():  # The second run will be outside this mode, and must save the same.
            self.checkpoints = True
        elif self.portable or in_transform() or in_forward_ad():
            return super().run(func, types, args, kwargs)
        return func(*args, **kwargs)


_METHODS = {
    Tensor.__bool__: "on_bool",
    Tensor.data.__set__: "on_new_data",  # type: ignore[attr-defined]
    Tensor.register_hook: "on_hook",
    Tensor.grad_fn.__get__: "on_hook",  # type: ignore[union-attr]
    Tensor.backward: "needs_higher_orders",
    torch.autograd.backward: "needs_higher_orders",
    torch.autograd.grad: "needs_higher_orders",
}


@lru_cache(maxsize=4096)
def _method_for(func: Any) -> str | None:
    """The method of `Watching` that must run before `func` does."""
    if is_control_flow(func):
        return "on_control_flow"
    if "grouped_mm" in getattr(func, "__name__", ""):
        return "on_experts"
    return _METHODS.get(func) or ("on_write" if finder_of(func) else None)


def _only_asks_for_a_shortcut() -> bool:
    """Whether the condition being decided is Hugging Face's, of whether to leave out a mask.

    No is right for any sample, and is what it answers in a trace. Splitting would run the longest
    sample of nearly every padded batch on its own.
    """
    frame: Any = inspect.currentframe()
    while frame.f_globals is globals() or frame.f_code.co_name in ("__torch_function__", "handle"):
        frame = frame.f_back
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) in _SHORTCUTS
