"""What a Jacobian remembers of the parameters, and trees and vectors that are like them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functx._core import pytree
from functx._core.checks import as_tensor, describe
from functx._core.dtypes import cast
from functx._core.pytree import Skeleton, Tree
from functx._trees import Unravel, ravel_pytree


class Layout(NamedTuple):
    """The structure of the parameters, and the shape and type of each."""

    skeleton: Skeleton
    shapes: list[tuple[int, ...]]
    dtypes: list[torch.dtype]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    def tree(
        self, parts: Sequence[Tensor | None], dtypes: Sequence[torch.dtype], device: torch.device
    ) -> Tree:
        """The tree of one flat tensor for each parameter, where None stands for zeros."""
        leaves = [
            torch.zeros(shape, dtype=dtype, device=device)
            if x is None
            else cast(x.reshape(shape), dtype)
            for x, shape, dtype in zip(parts, self.shapes, dtypes, strict=True)
        ]
        return pytree.unflatten(self.skeleton, leaves)

    def vector(self, v: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The argument `v`, a tree like the parameters or a flat vector, as the latter."""
        size = sum(self.sizes)
        is_list = isinstance(v, list) and len(v) == size and all(type(x) in (int, float) for x in v)
        is_array = is_list or hasattr(v, "__array__")
        if is_array:
            v = as_tensor(v, "v", device, meets=dtype)
        if not is_array or (isinstance(self.skeleton, int) and v.shape == self.shapes[0]):
            v = ravel_pytree(v, like=Unravel(*self, dtype))[0]
        if v.shape != (size,):
            raise ValueError(
                f"v must be a tree like params, or a flat vector of shape ({size},), got "
                f"{describe(v)}; use vmap for several"
            )
        return v.to(device)

    def positions_in(self, other: "Layout") -> list[int]:
        """Where each of these parameters is among those of `other`."""
        ours, theirs = (
            dict(zip(pytree.paths(x.skeleton), x.shapes, strict=True)) for x in (self, other)
        )
        for path in [*ours, *theirs]:
            if ours.get(path) != theirs.get(path):
                raise ValueError(
                    f"the Jacobians are of different parameters: '{pytree.dotted(path)}' has the "
                    f"shape {ours.get(path)} in one and {theirs.get(path)} in the other; linearize "
                    "both at parameters of the same structure and shapes"
                )
        positions = {path: at for at, path in enumerate(theirs)}
        return [positions[path] for path in ours]
