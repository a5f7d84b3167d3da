"""A tensor's class and Python attributes, which a substitute for it must have too."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.func import debug_unwrap

from functx._torch.questions import is_plain
from functx._torch.wrappers import is_batched


class Guise(NamedTuple):
    """Those of one tensor."""

    kind: type[Tensor]
    attributes: dict[str, Any]


def guise_of(x: Tensor) -> Guise | None:
    """None for a bare tensor."""
    return Guise(type(x), dict(vars(x))) if type(x) is not Tensor or vars(x) else None


def show_attributes(x: Tensor) -> None:
    """Give a wrapper those of the tensor that it stands for, which `grad` and `jvp` hide."""
    if (
        (plain := debug_unwrap(x)) is not x
        and vars(plain)
        and is_plain(plain)
        and not is_batched(x)
    ):
        vars(x).update(vars(plain) | vars(x))


def dressed(x: Tensor, guise: Guise | None) -> Tensor:
    """`x`, a new tensor, in `guise`. A subclass that handles operators has seen to that itself."""
    if guise and guise.kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        x.__class__ = guise.kind
        vars(x).update(guise.attributes)
    return x
