"""A norm that is zero at the edge of a block that will run again, where no note can follow it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from functx._portable.mode import PortableKernels
from functx._portable.special.vanishing import Vanishing
from functx._torch.calls import function_modes


def zero_norm_enters(reached: Callable[[], list[Any]]) -> bool:
    """Whether a function of one is among the objects that the block has `reached()`."""
    return any(follower.is_among(reached) for follower in _followers())


def zero_norm_leaves(results: list[Tensor]) -> bool:
    """Whether one is among its `results`. They are then followed, if they keep their graph."""
    for follower in _followers():
        follower.kinks.take_from_block(results)
    return zero_norm_enters(lambda: results)


def _followers() -> list[Vanishing]:
    modes = [mode for mode in function_modes() if isinstance(mode, PortableKernels)]
    return [x for mode in modes for x in mode.followers.values() if isinstance(x, Vanishing)]
