"""Where labels are kept: one array for each storage, so that views and writes need no rules."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from functx._sparse.detection.graph import FIXED, VARYING, Graph

_FIXED = torch.tensor(FIXED, device="cpu")


@dataclass
class Shadow:
    """What is known of one storage.

    Attributes:
        labels: One for every `unit` bytes.
        unit: The size of the smallest element that the storage has been viewed as.
        source: The operator that wrote into it last.
        chosen: Whether it holds the indices that a selection, such as `max` or `sort`, keeps for
            its own backward pass.
        options: `[len(labels), K]`, the values that each of those indices can take, unless it can
            take all.
    """

    labels: Tensor
    unit: int
    source: str = ""
    chosen: bool = False
    options: Tensor | None = None


class Shadows:
    """The labels of all tensors. One that has never been written is `FIXED` throughout."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._of_storage: WeakKeyDictionary[torch.UntypedStorage, Shadow] = WeakKeyDictionary()
        # A sparse tensor has no storage and takes one label. Holding it keeps its id unique.
        self._of_sparse: dict[int, tuple[Tensor, Shadow]] = {}

    def find(self, x: Tensor) -> Shadow | None:
        """The shadow of the storage of `x`, if it has one."""
        if x.layout == torch.strided:
            return self._of_storage.get(x.untyped_storage())
        return self._of_sparse.get(id(x), (x, None))[1]

    def read(self, x: Tensor) -> Tensor:
        """The labels of `x`, in its shape. They may be a view, which the caller must not change."""
        shadow = self.find(x)
        if shadow is None or x.layout != torch.strided:
            return (_FIXED if shadow is None else shadow.labels).expand(x.shape)
        units = self._units(shadow, x)
        return (units if units.shape[-1] == 1 else self._graph.union_over(units, [-1]))[..., 0]

    def write(self, x: Tensor, labels: Tensor, source: str) -> None:
        """Give `x` these labels, which broadcast to its shape."""
        if x.layout != torch.strided:
            self._of_sparse[id(x)] = x, Shadow(self._graph.union_over(labels).clone(), 0, source)
            return
        shadow = self._of_storage.setdefault(
            x.untyped_storage(), Shadow(_FIXED.new_zeros(0), x.element_size())
        )
        shadow.source, shadow.chosen, shadow.options = source, False, None
        # NumPy, unlike torch, assigns between overlapping views and into expanded ones.
        self._units(shadow, x).numpy()[...] = labels.unsqueeze(-1).numpy()

    def mark_varying(self, x: Tensor) -> None:
        """Leave no label of the storage of `x` `FIXED`, outside the view either."""
        self.write(x, self.read(x), "a tensor from outside")
        shadow = self.find(x)
        assert shadow is not None
        shadow.labels.clamp_(min=VARYING)

    def choose(self, indices: Tensor, options: Tensor | None) -> None:
        """Note that `indices` come from a selection, and can take `options`, `[*shape, K]`."""
        shadow = self.find(indices)
        assert shadow is not None
        shadow.chosen = True
        if options is not None:
            shadow.options = options.new_zeros(len(shadow.labels), options.shape[-1])
            _view(shadow.options, indices, options.shape[-1]).copy_(options)

    def options(self, indices: Tensor) -> Tensor | None:
        """`[*shape, K]`, the values that `indices` can take, if `choose` was told them."""
        shadow = self.find(indices)
        if shadow is None or shadow.options is None:
            return None
        return _view(shadow.options, indices, shadow.options.shape[-1])

    def _units(self, shadow: Shadow, x: Tensor) -> Tensor:
        """`[*x.shape, k]`, the labels of the `k` units of each element: 2 for a complex number."""
        if x.element_size() < shadow.unit:
            shadow.labels = shadow.labels.repeat_interleave(shadow.unit // x.element_size())
            shadow.unit, shadow.options = x.element_size(), None
        missing = x.untyped_storage().nbytes() // shadow.unit - len(shadow.labels)
        if missing > 0:  # The storage is new, or was resized.
            shadow.labels = torch.nn.functional.pad(shadow.labels, (0, missing), value=FIXED)
        return _view(shadow.labels, x, x.element_size() // shadow.unit)


def _view(array: Tensor, x: Tensor, width: int) -> Tensor:
    """`[*x.shape, width]`: `array`, which has `width` items per element, laid out like `x`."""
    strides = [stride * width for stride in x.stride()]
    return array.as_strided((*x.shape, width), (*strides, 1), int(x.storage_offset()) * width)
