"""Catching an `f` whose result for one slice depends on more than that slice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from functx._core.checks import accumulation_dtype, is_inexact
from functx._core.guards import checked
from functx._torch.modules import before_each_module, mixes_the_batch


@contextmanager
def refusing_dependence(
    f: Callable[..., Any], device: torch.device, allow_random: bool
) -> Iterator[None]:
    """Raise if `f` takes statistics over its batch or draws from the default generator."""
    if isinstance(f, nn.Module):
        for name, module in f.named_modules():
            _refuse_batch_statistics(module, name)
    # A function hides its modules, so they are looked at as they run.
    watching = (
        nullcontext() if isinstance(f, nn.Module) else before_each_module(_refuse_batch_statistics)
    )
    generators = [] if allow_random else _default_generators(device)
    before = [generator.get_state() for generator in generators]
    with watching:
        yield
    if any(not torch.equal(g.get_state(), old) for g, old in zip(generators, before, strict=True)):
        for generator, old in zip(generators, before, strict=True):
            generator.set_state(old)
        raise ValueError(
            "f drew random numbers, as dropout does in training mode, so duplicates would share "
            "a draw; call .eval() on the model, or pass allow_random=True if sharing is wanted"
        )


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
            tolerance = torch.finfo(wanted.dtype).eps ** 0.6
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


def _default_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    return [torch.default_generator]
