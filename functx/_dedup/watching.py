"""Watching `f`: refusing one that mixes its slices, and stopping one that has to see them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from functx._core.devices import product_eps
from functx._core.dtypes import accumulation_dtype, is_inexact
from functx._core.guards import checked
from functx._core.modes import is_autocast
from functx._effects.draws import Draw, watching_draws
from functx._torch.calls import Calls, tensors_in
from functx._torch.modules import before_each_module, mixes_the_batch
from functx._torch.wrappers import batch_levels, is_recorded, layers


class NeedsAll(BaseException):
    """Says why `f` has to run on all slices. It is no `Exception`, so `f` does not catch it."""


@contextmanager
def refusing_dependence(
    f: Callable[..., Any], allow_random: bool, distinct: bool
) -> Iterator[None]:
    """Raise before `f` takes statistics over its batch or draws from a default generator.

    Other draws may or may not be one for each slice, so they stop a run on the `distinct` slices.
    """
    initializing = False

    def inspect(module: nn.Module, name: str = "") -> None:
        nonlocal initializing
        if mixes_the_batch(module):
            fix = (
                "call .eval() on it" if module.track_running_stats else "use GroupNorm or LayerNorm"
            )
            which = f"{type(module).__name__} '{name}'" if name else type(module).__name__
            raise ValueError(
                f"f runs {which}{' in training mode' * module.training}, whose statistics over the "
                f"batch would change without the duplicates; {fix}"
            )
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            if distinct:
                raise NeedsAll(f"{type(module).__name__} is about to draw its first weights")
            initializing = True

    def notice(draw: Draw) -> None:
        if draw.generator is None and not initializing:
            raise ValueError(
                f"f draws random numbers ({draw.name}), as dropout does in training mode, so "
                "duplicates would share a draw; call .eval() on the model, or pass "
                "allow_random=True if sharing is wanted"
            )
        if distinct:
            raise NeedsAll(
                "f draws from its own generator; allow_random=True would share the draws"
            )

    for name, module in f.named_modules() if isinstance(f, nn.Module) else ():
        inspect(module, name)
    modules = nullcontext() if isinstance(f, nn.Module) else before_each_module(inspect)
    with modules, nullcontext() if allow_random else watching_draws(notice):
        yield


def stopping(merged: set[int], outgrown: bool, own: int | None, forward: bool) -> Calls:
    """Stop `f` on the distinct values once a running transform makes that slow or wrong.

    Args:
        merged: The levels of the `vmap`s whose examples were searched together. They batch the keys
            of plain `f`, and not the distinct values.
        outgrown: Whether there are more distinct values than one example has values.
        own: The level at which the values require grad, if any. That of plain autograd is 0.
        forward: Whether forward mode differentiates the values.
    """

    def is_per_example(x: Tensor) -> bool:
        inside = range(min(merged), own or 2**31)  # Gradients at these levels are per example.
        return any(
            by.level in merged or (by.level in inside and view.requires_grad)
            for by, view in layers(x)
        )

    def run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not merged and torch.is_grad_enabled():
            return func(*args, **kwargs)
        tensors = tensors_in(args, kwargs)
        if outgrown and any(map(is_per_example, tensors)):
            raise NeedsAll("each example of a vmap would work on the values of all the others too")
        writes = merged and _writes(getattr(func, "__name__", ""))
        if writes and any(merged & (batch_levels(x) - batch_levels(tensors[0])) for x in tensors):
            raise NeedsAll("f writes a batched tensor into one that the examples would share")
        result = func(*args, **kwargs)
        if forward and not torch.is_grad_enabled() and any(map(is_recorded, tensors)):
            made = tensors if func is Tensor.__setitem__ else tensors_in(result)
            if any(is_inexact(y.dtype) for y in made):
                raise NeedsAll("f computes under no_grad, which only forward mode differentiates")
        return result

    return Calls(run)


def check_against_plain(outputs: list[Tensor], plain: list[Tensor]) -> None:
    """Raise if the outputs differ by more than kernels do between batch sizes."""
    advice = (
        "so f does not treat its slices independently; move whatever mixes them, such as a mean "
        "or a softmax over the batch, outside dedup"
    )
    shapes = [[tuple(y.shape) for y in side] for side in (outputs, plain)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"check=True: dedup(f) has shapes {shapes[0]} and f {shapes[1]}, {advice}")
    for got, wanted in zip(outputs, plain, strict=True):
        differs, gap = got != wanted, got
        if is_inexact(wanted.dtype):
            tolerance = _tolerance(wanted.dtype, wanted.device)
            wanted = wanted.to(accumulation_dtype(wanted.dtype))
            size, gap = wanted.abs().nan_to_num(0, 0), (got - wanted).abs()
            close = (gap <= tolerance * (size + size.mean())) | (got.isnan() & wanted.isnan())
            differs = differs & ~close
        what = "differs from f by" if is_inexact(wanted.dtype) else "differs from f in giving"
        checked(got, differs, gap, f"check=True: dedup(f) {what} {{value}}, {advice}")


def _writes(name: str) -> bool:
    """Whether a function of torch changes its first argument, by its name."""
    return name.startswith(("__i", "__setitem__")) if name.endswith("__") else name.endswith("_")


def _tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """A result can be wider than the products that made it, with TF32 or under autocast."""
    eps = product_eps(dtype, device)
    if is_autocast(device) and dtype == torch.float32:
        eps = torch.finfo(torch.get_autocast_dtype(device.type)).eps
    return max(torch.finfo(dtype).eps ** 0.6, 4 * eps)
