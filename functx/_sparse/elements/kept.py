"""The layouts that a pattern keeps, so that a later call works only on numbers."""

import math
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from functx._core.dtypes import accumulation_dtype
from functx._sparse.elements.chain import Chain
from functx._sparse.elements.costs import expected_size
from functx._sparse.elements.layout import Layout, TooLargeError, laid_out, multiplied_out
from functx._sparse.setting import Kept, plain_tensors
from functx._torch.running import outside_transforms

_KEPT = 4  # chains for each pattern

# Only numbers and tensors pass through a compiled graph. It knows a chain by its position here,
# and a pattern's layouts by their `handle`.
COMPILED_CHAINS: list[Chain] = []
BY_HANDLE: "WeakValueDictionary[int, Layouts]" = WeakValueDictionary()


class Layouts(Kept):
    """Those of the pattern with these row and column indices."""

    def __init__(self, rows: Tensor, columns: Tensor) -> None:
        self._pattern, self.handle = (rows, columns), torch.tensor(id(self))
        self._known: dict[Any, tuple[list[Tensor], Layout]] = {}
        BY_HANDLE[id(self)] = self

    def of(
        self,
        chain: Chain,
        indices: list[Tensor],
        dtype: torch.dtype,
        device: torch.device,
        limited: bool = True,
    ) -> Layout | None:
        """The layout of a chain with these plain `indices`, for an input of this type and device.

        It is None if it is `limited`, and would be far larger than the shapes suggest.
        """
        key = chain, dtype, device, *[(x.dtype, x.device) for x in indices]
        with outside_transforms():
            if (last := self._known.get(key)) and all(map(torch.equal, indices, last[0])):
                return last[1]
        limit = 8 * expected_size(chain).entries + 2**20 if limited else math.inf
        with plain_tensors():
            on_host = {number: x.cpu() for number, x in zip(chain.indices, indices, strict=True)}
            try:
                terms = multiplied_out(chain, on_host, limit)
            except TooLargeError:
                return None
            layout = laid_out(chain, terms, *self._pattern, accumulation_dtype(dtype), device)
            last = [x.clone() for x in indices], layout
        # A new dict, as another thread may be reading the old one.
        self._known = dict([*list(self._known.items())[1 - _KEPT :], (key, last)])
        return layout

    def fixed(self, number: int, x: Tensor) -> tuple[Any, ...]:
        """The fields of a compiled chain's layout if that needs no indices and no check, or ()."""
        return self._kept(f"{number}_{x.dtype.itemsize}_{x.device}")

    def _make(self, key: str) -> tuple[Any, ...]:
        number, itemsize, device = key.split("_", 2)
        chain, dtype = (
            COMPILED_CHAINS[int(number)],
            torch.float64 if itemsize == "8" else torch.float32,
        )
        layout = None if chain.indices else self.of(chain, [], dtype, torch.device(device))
        return tuple(layout) if layout and layout.columns is None else ()
