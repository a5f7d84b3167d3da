"""A differentiated scalar that is passed where torch wants a Python number.

torch refuses one that requires a gradient. But it reads one that has a tangent, or that only an
outer transform tracks, and so loses the derivative: `jacfwd(lambda t: torch.full((3,), t))` is 0.
"""

from functools import lru_cache
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from functx._torch.running import in_forward_ad, in_transform
from functx._torch.signatures import signature_of
from functx._torch.spellings import body_of
from functx._torch.wrappers import derivatives_of

# The first copies by design. The numbers of the others move no result, or only a draw.
_HARMLESS = {"tensor", "eq", "ne", "isclose", "allclose", "histc", "uniform_", "normal_"}


def moves_a_number(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call has a differentiated tensor at a place that is meant for a number."""
    if not (places := places_of_numbers(func)) or not (in_transform() or in_forward_ad()):
        return False
    for place in places:
        x = kwargs.get(place) if isinstance(place, str) else args[place] if place < len(args) else 0
        if isinstance(x, Tensor) and x.is_floating_point() and derivatives_of(x).levels:
            return True
    return False


def run_with_moving_number(
    mode: TorchFunctionMode, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A Python function may well compute with the tensor, so the calls inside it decide."""
    if isinstance(func, FunctionType):
        with mode:
            return body_of(func, compilable=False)(*args, **kwargs)
    raise TypeError(
        f"{func.__name__} reads a differentiated tensor as a Python number, which would lose its "
        "derivative; spell the step in tensor arithmetic, or detach that argument"
    )


@lru_cache(4096)
def places_of_numbers(func: Any) -> tuple[int | str, ...]:
    """Positions and names, from the schemas or, in torch's Python, annotations and defaults."""
    if not isinstance(func, FunctionType):
        return () if getattr(func, "__name__", None) in _HARMLESS else signature_of(func).reals
    if func.__module__ not in ("torch.nn.functional", "torch.functional"):
        return ()
    defaults = zip(signature_of(func).optional, func.__defaults__ or (), strict=True)
    kinds = {name: type(x).__name__ for name, x in defaults}
    kinds |= {name: str(kind) for name, kind in func.__annotations__.items() if name != "return"}
    names = [name for name, kind in kinds.items() if "float" in kind and "Tensor" not in kind]
    return (*names, *map(func.__code__.co_varnames.index, names))
