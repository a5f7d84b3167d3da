"""Reading the autograd graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node


def nodes_below(
    roots: Iterable[Node | None], through: Callable[[Node], bool] | None = None
) -> Iterator[Node]:
    """Each node that a backward pass from `roots` can reach, once, the roots included.

    With `through`, the walk ends at each node for which that is false.
    """
    pending, seen = list(roots), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if through is None or through(node):
                pending += [source for source, _ in node.next_functions]


def saved(node: Node, name: str) -> Any:
    """The argument `name` of the operation that `node` differentiates.

    The graph is the only complete record of what was done with a parameter, and these attributes
    are the only way to read it.
    """
    return getattr(node, f"_saved_{name}")


def saved_dim(dim: int, ndim: int) -> int:
    """A dim that `saved` returned, as a position. Negative ones come back as unsigned numbers."""
    return (dim - 2**64 if dim >= 2**63 else dim) % ndim


def result_shape(node: Node) -> tuple[int, ...]:
    """The shape of the first result of the operation that `node` differentiates."""
    return tuple(node._input_metadata[0].shape)


def running_node() -> Any:
    """The node whose backward pass is running, or None: it names the operation to blame."""
    return torch._C._current_autograd_node()


class MatrixProduct(NamedTuple):
    """`scale * left @ right`, perhaps plus a term, as a node holds it."""

    first: int  # where `left` is in `next_functions`: `right` follows, and a term goes before
    left: str  # the names for `saved`, which has each only if the other requires grad
    right: str
    scale: float


_OPERANDS = {
    "MmBackward0": (0, "self", "mat2"),
    "BmmBackward0": (0, "self", "mat2"),
    "MvBackward0": (0, "self", "vec"),
    "AddmmBackward0": (1, "mat1", "mat2"),
    "AddmvBackward0": (1, "mat", "vec"),
}


def matrix_product(node: Node) -> MatrixProduct | None:
    """The product that `node` differentiates, if any: `F.linear`, `@` and `einsum` end in one."""
    if (operands := _OPERANDS.get(node.name())) is None:
        return None
    return MatrixProduct(*operands, saved(node, "alpha") if operands[0] else 1)


def is_real_cast(node: Node) -> bool:
    """Whether the copy that `node` differentiates is of a real type."""
    return node._input_metadata[0].dtype.is_floating_point


def leaf_of(node: Node) -> torch.Tensor | None:
    """The leaf whose gradient `node` accumulates, or None for any other node."""
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None  # type: ignore[attr-defined]
