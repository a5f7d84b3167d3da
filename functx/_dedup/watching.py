"""Watching `f`: refusing one that cannot be deduplicated, and stopping one that has to see all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from functx._core.dtypes import is_inexact
from functx._effects.draws import Draw, watching_draws
from functx._effects.stopping import Stop
from functx._effects.writes import written_by
from functx._torch.calls import Calls, tensors_in
from functx._torch.modules import before_each_module, mixes_the_batch
from functx._torch.wrappers import batch_levels, is_recorded, layers


class NeedsAll(Stop):
    """Says why `f` has to run on all slices."""


@contextmanager
def refusing_batch_norm(
    f: Callable[..., Any], on_lazy: Callable[[nn.Module], None]
) -> Iterator[None]:
    """Raise before `f` takes statistics over its batch, and tell of a module without weights."""

    def inspect(module: nn.Module, name: str = "") -> None:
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
            on_lazy(module)

    for name, module in f.named_modules() if isinstance(f, nn.Module) else ():
        inspect(module, name)
    with nullcontext() if isinstance(f, nn.Module) else before_each_module(inspect):
        yield


def refuse_draw(draw: Draw) -> None:
    """Raise for a draw from a default generator."""
    if draw.generator is None:
        raise ValueError(
            f"f draws random numbers ({draw.name}), as dropout does in training mode, so "
            "duplicates would share a draw; call .eval() on the model, or pass "
            "allow_random=True if sharing is wanted"
        )


@contextmanager
def refusing_as_with_repeats(f: Callable[..., Any], allow_random: bool) -> Iterator[None]:
    """For a run on all slices, so that whether `f` is refused does not depend on the data."""
    lazy: list[nn.Module] = []

    def notice(draw: Draw) -> None:
        if not lazy:  # Those are the draws of its first weights.
            refuse_draw(draw)

    draws = nullcontext() if allow_random else watching_draws(notice)
    with refusing_batch_norm(f, lazy.append), draws:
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
        for y in written_by(func, args, kwargs) if merged else ():
            if any(merged & (batch_levels(x) - batch_levels(y)) for x in tensors):
                raise NeedsAll("f writes a batched tensor into one that the examples would share")
        result = func(*args, **kwargs)
        if forward and not torch.is_grad_enabled() and any(map(is_recorded, tensors)):
            made = tensors if func is Tensor.__setitem__ else tensors_in(result)
            if any(is_inexact(y.dtype) for y in made):
                raise NeedsAll("f computes under no_grad, which only forward mode differentiates")
        return result

    return Calls(run)
