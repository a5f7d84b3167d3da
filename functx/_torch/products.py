"""Products as `jacrev` and `jacfwd` take them, and `vmap` over lists of them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._functorch import eager_transforms
from torch._functorch.vmap import (
    _add_batch_dim,
    _remove_batch_dim,
    lazy_load_decompositions,
    vmap_increment_nesting,
)


def jvp_of_first(f: Callable[..., Any], args: tuple[Any, ...], tangent: Any) -> Any:
    """`jvp` with `has_aux`, for the first argument alone, which lets `f` write to the others."""
    return eager_transforms._jvp_with_argnums(f, args, (tangent,), argnums=(0,), has_aux=True)


def over_first_dim(
    f: Callable[[list[Tensor]], Sequence[Tensor]], inputs: list[Tensor], randomness: str = "error"
) -> Sequence[Tensor]:
    """`vmap(f)(inputs)`, which spends a tenth of a small Jacobian on taking trees apart."""
    lazy_load_decompositions()
    size = inputs[0].shape[0]
    with vmap_increment_nesting(size, randomness) as level:
        results = f([_add_batch_dim(x, 0, level) for x in inputs])
        return [_remove_batch_dim(x, level, size, 0) for x in results]
