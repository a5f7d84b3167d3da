"""Catching an `f` whose result for one slice depends on more than that slice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from functx._core.devices import product_eps
from functx._core.draws import Draw, watching_draws
from functx._core.dtypes import accumulation_dtype, is_inexact
from functx._core.guards import checked
from functx._core.modes import is_autocast
from functx._dedup.stops import NeedsAll
from functx._torch.modules import before_each_module, mixes_the_batch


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
        _refuse_batch_statistics(module, name)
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

    is_module = isinstance(f, nn.Module)
    for name, module in f.named_modules() if isinstance(f, nn.Module) else ():
        inspect(module, name)
    with (
        nullcontext() if is_module else before_each_module(inspect),  # A function hides them.
        nullcontext() if allow_random else watching_draws(notice),
    ):
        yield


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


def _refuse_batch_statistics(module: nn.Module, name: str = "") -> None:
    if mixes_the_batch(module):
        fix = "call .eval() on it" if module.track_running_stats else "use GroupNorm or LayerNorm"
        where = f" '{name}'" if name else ""
        mode = " in training mode" if module.training else ""
        raise ValueError(
            f"f runs {type(module).__name__}{where}{mode}, whose statistics over the batch would "
            f"change without the duplicates; {fix}"
        )


def _tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """A result can be wider than the products that made it, with TF32 or under autocast."""
    eps = product_eps(dtype, device)
    if is_autocast(device) and dtype == torch.float32:
        eps = torch.finfo(torch.get_autocast_dtype(device.type)).eps
    return max(torch.finfo(dtype).eps ** 0.6, 4 * eps)
