"""The arguments of a transform itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from functx._core.checks import check_callable
from functx._core.chunking import check_chunk_size
from functx._masked import Mask, check_mask
from functx._per_sample.arguments import modules
from functx._vmap import Setbacks, check_randomness


class Request(NamedTuple):
    """What a transform was asked to differentiate, and how. Only messages read `name`."""

    name: str
    f: Callable[..., Any]
    mask: Mask = None
    has_aux: bool = False
    chunk_size: int | None = None
    randomness: str = "error"
    progress: bool = False
    one_output: bool = True  # whether `f` and `mask` must give one tensor
    of_loss: bool = False  # whether that must be a scalar, or the entry "loss" of a mapping
    reduces: bool = False  # whether the result is much smaller than the Jacobian
    repeats: bool = False  # whether a sample may be differentiated more than once
    is_rehearsal: bool = False  # whether to leave the state as it was
    setbacks: Any = None  # of earlier calls

    def checked(self) -> "Request":
        """The request, unless an argument is bad."""
        check_callable(self.f, self.name)
        check_randomness(self.randomness)
        if not callable(self.mask):
            check_mask(self.mask)
        if isinstance(self.f, nn.Module):
            modules.check_batch_first(self.f)
        return self._replace(chunk_size=check_chunk_size(self.chunk_size), setbacks=Setbacks())
