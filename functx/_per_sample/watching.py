"""What `f` does that its autograd graph does not show: hooks, writes, and branches on values."""

import inspect
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Self

import torch
from torch import Tensor

from functx._core.modes import is_autocast
from functx._per_sample.fused import KEEPS_KERNEL
from functx._per_sample.state import UPDATES_STATISTICS, WRITES_A_SAMPLE, State
from functx._portable import PortableKernels
from functx._torch.constants import only_inlined
from functx._torch.operators import written_positions
from functx._torch.questions import can_read_values
from functx._torch.running import in_transform, outside_transforms, running_transforms
from functx._torch.saved import is_packing
from functx._torch.settings import ignoring_warning
from functx._torch.wrappers import batch_levels, is_view, whole_batch

_WAYS_TO_HOOK = {Tensor.register_hook, Tensor.grad_fn.__get__}  # type: ignore[union-attr]
_SHORTCUTS = {
    ("transformers.masking_utils", f"_ignore_{kind}_mask_sdpa")
    for kind in ("causal", "bidirectional")
}
_IN_PLACE = re.compile(
    r"(?!requires_grad_).*[^_]_|__setitem__"
    r"|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift)__"
)


class Interruption(BaseException):  # so that no `except Exception` in `f` swallows it
    """Ends the run that `mode` watches."""

    def __init__(self, mode: "Watching") -> None:
        super().__init__()
        self.mode = mode


class Diverged(Interruption):
    """The samples disagree on a condition, whose truth for each is in `flags`."""

    def __init__(self, mode: "Watching", flags: list[bool]) -> None:
        super().__init__(mode)
        self.flags = flags


class Redrawn(Interruption):
    """A condition has come out otherwise than in an earlier run, so it depends on a draw."""


class LoopIsCheaper(Interruption):
    """The samples had better run one at a time, because of `reason`."""

    def __init__(self, mode: "Watching", reason: str) -> None:
        super().__init__(mode)
        self.reason = reason


class NeedsPortableKernels(Interruption):
    """The graph will be differentiated more than once, which torch's own kernels may get wrong."""


class Refused(Interruption):
    """`error` is the outcome on any route."""

    def __init__(self, mode: "Watching", error: Exception) -> None:
        super().__init__(mode)
        self.error = error


class Watching(PortableKernels):
    """Notes what one run of `f` writes, and whether it hooks a gradient.

    Attributes:
        portable: Whether to use only kernels that are right under every transform.
        presumed: Whether it has used another, which presumes that there is one backward pass.
        differentiates: Whether `f` has taken a gradient of its own with plain autograd.
    """

    def __init__(self, state: State, portable: bool = True) -> None:
        super().__init__()
        self.state, self.portable = state, portable
        self.presumed = self.differentiates = self.wrote_to_a_view = False
        self.saw_hook = (
            False  # A hook can change a gradient between a layer's result and its weight.
        )

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (rule := _rule_for(func)) is not None and (
            known := rule(self, args, kwargs)
        ) is not None:
            return known
        if kwargs and (kwargs.get("out") is not None or kwargs.get("inplace")):
            self.before_write(args[0] if kwargs.get("inplace") else kwargs["out"], args)
        result = self.run(func, types, args, kwargs)
        if isinstance(result, Tensor) and result.is_leaf:
            self.state.note_made(result, args[0] if args else None)
        return result

    def owning(self, sample: list[Tensor]) -> Self:
        """This mode, which takes the tensors of `sample` to be made by `f`."""
        for x in sample:
            self.state.note_made(x, None)
        return self

    def run(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `func`, or what stands in for it."""
        return super().__torch_function__(func, types, args, kwargs)

    def before_write(self, target: Any, args: tuple[Any, ...]) -> None:
        """Values computed from `args` are about to be written to one tensor or several."""
        for x in target if isinstance(target, list | tuple) else [target]:
            if self.state.is_outside(x) and can_read_values(x):
                self.write_outside(x, args)
            elif isinstance(x, Tensor) and x.requires_grad and is_view(x):
                self.wrote_to_a_view = True

    def write_outside(self, x: Tensor, args: tuple[Any, ...]) -> None:
        """The same for one tensor that `f` may not have made."""
        self.state.note_write(x)

    def decide(self, condition: Tensor) -> bool | None:
        """The truth of `condition`, where `vmap` would refuse it. None leaves it to torch."""
        return None

    def before_experts(self) -> None:
        """A product is about to give each token the weights of its own expert."""


class WatchingAll(Watching):
    """For the `vmap` over the samples, which must be the next transform to start.

    Attributes:
        expected: How the first conditions on these samples came out in an earlier run.
        taken: How those of this run have come out.
    """

    def __init__(self, state: State, portable: bool, expected: tuple[bool, ...]) -> None:
        super().__init__(state, portable)
        self.expected, self.taken = expected, list[bool]()
        self.level = len(running_transforms()) + 1

    def run(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in KEEPS_KERNEL and not self.portable and KEEPS_KERNEL[func](*args, **kwargs):
            x = args[0] if args else next(iter(kwargs.values()))
            in_own_transform = len(running_transforms()) > self.level + 1
            if not (in_own_transform or is_autocast(x.device)):
                self.presumed = True
                return func(*args, **kwargs)
        return super().run(func, types, args, kwargs)

    def decide(self, condition: Tensor) -> bool | None:
        levels = batch_levels(condition)
        if not levels or condition.numel() != 1 or not can_read_values(condition):
            return None
        values = whole_batch(condition)
        with outside_transforms():
            flags = (values.flatten() != 0).tolist()
        if _only_asks_for_a_shortcut():
            return all(flags)
        at = len(self.taken)
        if at < len(self.expected) and (not self.expected[at]) in flags:
            raise Redrawn(self)
        if all(flags) or not any(flags):
            self.taken.append(all(flags))
            return self.taken[-1]
        if levels == {self.level}:
            raise Diverged(self, flags)
        return None

    def write_outside(self, x: Tensor, args: tuple[Any, ...]) -> None:
        values = [a for a in args if isinstance(a, Tensor)]
        from_sample = any(self.level in batch_levels(a) for a in values)
        if from_sample and self.state.belongs_to_the_model(x):
            raise Refused(self, ValueError(WRITES_A_SAMPLE))
        if self.level not in batch_levels(x):
            super().write_outside(x, args)

    def before_experts(self) -> None:
        if self.level == 1:
            raise LoopIsCheaper(self, "vmap has no rule for the product of a mixture of experts")


class WatchingOne(Watching):
    """For one sample under plain autograd, which keeps torch's own kernels unless `portable`.

    Attributes:
        unrecorded: The leaves that were read without a graph, as reentrant checkpointing does.
        checkpoints: Whether any tensor that the backward pass needs is to be computed again.
    """

    def __init__(self, state: State, portable: bool) -> None:
        super().__init__(state, portable)
        self.unrecorded: dict[int, Tensor] = {}
        self.checkpoints, self.presumed = False, not portable

    def run(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            self.unrecorded |= {id(x): x for x in tensors if x.requires_grad}
        elif is_packing():  # The second run will be outside this mode, and must save the same.
            self.checkpoints = True
        elif self.portable or in_transform():
            return super().run(func, types, args, kwargs)
        return func(*args, **kwargs)


class WatchingHooks(PortableKernels):
    """What is left of `Watching` for the compiler, which handles writes and branches itself."""

    def __init__(self) -> None:
        super().__init__()
        self.saw_hook = False

    def owning(self, sample: list[Tensor]) -> Self:
        return self

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.register_hook:
            self.saw_hook = True
        return super().__torch_function__(func, types, args, kwargs)


def _only_asks_for_a_shortcut() -> bool:
    """Whether the condition being decided is Hugging Face's, of whether to leave out a mask.

    No is right for any sample, and is what it answers in a trace. Splitting would run the longest
    sample of nearly every padded batch on its own.
    """
    frame = inspect.currentframe()
    while frame is not None and (
        frame.f_globals is globals() or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return (
        frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _SHORTCUTS
    )


_Rule = Callable[[Watching, tuple[Any, ...], dict[str, Any]], Any]


@lru_cache(maxsize=4096)
def _rule_for(func: Any) -> _Rule | None:
    """What to do before `func` runs. A rule that returns anything but None stands in for it."""
    name = getattr(func, "__name__", "").split(".")[0]
    if func in _WAYS_TO_HOOK:
        return lambda mode, *_: setattr(mode, "saw_hook", True)
    if func is torch.autograd.grad:
        return lambda mode, *_: setattr(mode, "differentiates", True)
    if func is Tensor.__bool__:
        return lambda mode, args, _: mode.decide(args[0])
    if func == Tensor.data.__set__:  # type: ignore[attr-defined]
        return _before_new_data
    if "grouped_mm" in name:
        return lambda mode, *_: mode.before_experts()
    if name == "histc":
        return partial(_quietly, func)
    if name in ("batch_norm", "instance_norm", "native_batch_norm"):
        return partial(_refuse_statistics, func is getattr(torch, name))
    if name in ("embedding", "embedding_bag"):
        return _before_renorm
    if name == "fused_moving_avg_obs_fake_quant":
        return lambda mode, args, _: mode.before_write(args[3:7], args)
    written = written_positions(func)
    if written is None and _IN_PLACE.fullmatch(name):
        written = [(0, "tensor")]  # which is how `nn.init` passes it
    return partial(_before_write, written) if written else None


def _before_write(
    written: list[tuple[int, str]], mode: Watching, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    for at, name in written:
        mode.before_write(args[at] if at < len(args) else kwargs.get(name), args)


def _before_new_data(mode: Watching, args: tuple[Any, ...], _: Any) -> None:
    if in_transform():  # torch lets it corrupt a tensor that no transform wraps.
        raise RuntimeError("f assigns to a tensor's .data, which no transform supports")
    if mode.state.is_outside(args[0]):
        mode.state.note_new_data(args[0])


def _quietly(func: Any, _: Watching, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A mixture of experts counts its tokens just before it sends the samples to the loop."""
    with ignoring_warning("There is a performance drop"):
        return func(*args, **kwargs)


def _before_renorm(mode: Watching, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if kwargs.get("max_norm") is not None:
        mode.before_write(args[1], args)


def _refuse_statistics(
    is_kernel: bool, mode: Watching, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    at = 3 if is_kernel else 1  # The kernels take the weight and the bias first.
    mean = args[at] if len(args) > at else kwargs.get("running_mean")
    updates = args[5] if len(args) > 5 else kwargs.get("training", kwargs.get("use_input_stats"))
    if updates and mode.state.is_outside(mean):
        raise ValueError(UPDATES_STATISTICS)
