"""Whether two results differ by more than kernels do between batch sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from functx._core.dtypes import is_inexact
from functx._core.guards import checked
from functx._core.rounding import differing
from functx._torch.questions import anywhere


def any_differ(got: Sequence[Tensor], wanted: Sequence[Tensor], eps: float = 0) -> bool:
    """`eps` is that of the narrowest type on the way to them, if that may be narrower."""
    if [(y.shape, y.dtype) for y in got] != [(y.shape, y.dtype) for y in wanted]:
        return True
    return any_set([differing(a, b, eps)[0] for a, b in zip(got, wanted, strict=True)])


def any_set(flags: Sequence[Tensor]) -> bool:
    """`anywhere` in any of `flags`, with one wait for the device."""
    if len(flags) > 1:
        flags = [torch.stack([x.any().to(flags[0].device) for x in flags])]
    return any(map(anywhere, flags))


def check_against_plain(outputs: list[Tensor], plain: list[Tensor]) -> None:
    """Raise if the outputs differ from those of `f` on everything."""
    advice = (
        "so f does not treat its slices independently; move whatever mixes them, such as a mean "
        "or a softmax over the batch, outside dedup"
    )
    shapes = [[tuple(y.shape) for y in side] for side in (outputs, plain)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"check=True: dedup(f) has shapes {shapes[0]} and f {shapes[1]}, {advice}")
    for got, wanted in zip(outputs, plain, strict=True):
        what = "differs from f by" if is_inexact(wanted.dtype) else "differs from f in giving"
        checked(got, *differing(got, wanted), f"check=True: dedup(f) {what} {{value}}, {advice}")
