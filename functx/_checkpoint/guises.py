"""A tensor's class and Python attributes, which a substitute for it must have too."""

from typing import Any, NamedTuple

from torch import Tensor


class Guise(NamedTuple):
    """Those of one tensor."""

    kind: type[Tensor]
    attributes: dict[str, Any]


def guise_of(x: Tensor) -> Guise | None:
    """None for a bare tensor."""
    return Guise(type(x), dict(vars(x))) if type(x) is not Tensor or vars(x) else None


def dressed(x: Tensor, guise: Guise | None) -> Tensor:
    """`x`, a new tensor, in `guise`. A subclass that handles operators has seen to that itself."""
    if guise and guise.kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        x.__class__ = guise.kind
        vars(x).update(guise.attributes)
    return x
