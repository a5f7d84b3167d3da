"""`vmap` of lists of tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.vmap import lazy_load_decompositions, vmap_increment_nesting


def over_first_dim(
    f: Callable[[list[Tensor]], Sequence[Tensor]], inputs: list[Tensor], randomness: str = "error"
) -> Sequence[Tensor]:
    """`vmap(f)(inputs)`, which spends a tenth of a small Jacobian on taking trees apart."""
    if torch.compiler.is_compiling():
        return torch.vmap(f, randomness=randomness)(inputs)
    lazy_load_decompositions()
    size = inputs[0].shape[0]
    with vmap_increment_nesting(size, randomness) as level:
        results = f([_functorch._add_batch_dim(x, 0, level) for x in inputs])
        return [_functorch._remove_batch_dim(x, level, size, 0) for x in results]
