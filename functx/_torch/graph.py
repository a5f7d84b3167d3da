"""Reading the autograd graph."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from functx._torch.constants import only_inlined
from functx._torch.intercepting import unwatched
from functx._torch.kinds import PRODUCTS, RESHAPES
from functx._torch.running import outside_transforms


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


@only_inlined
def nodes_so_far() -> int:
    """How many nodes this thread has made. Only their numbers tell which belong to one call."""
    return torch.autograd._get_sequence_nr()


def made_since(node: Node, count: int) -> bool:
    """Whether `node` is of an operation that ran after `nodes_so_far()` was `count`."""
    return leaf_of(node) is None and node._sequence_nr() >= count


def saved(node: Node, name: str) -> Any:
    """The argument `name` of the operation that `node` differentiates.

    The graph is the only complete record of what was done with a parameter, and these attributes
    are the only way to read it.
    """
    return _signed(getattr(node, f"_saved_{name}"))


def result_shape(node: Node) -> tuple[int, ...]:
    """The shape of the first result of the operation that `node` differentiates."""
    return tuple(results_of(node)[0].shape)


def running_node() -> Any:
    """The node whose backward pass is running, or None: it names the operation to blame."""
    return torch._C._current_autograd_node()


def operation_of(node: Node) -> str:
    """`Mul` for `MulBackward0`. The node of a custom Function keeps its whole name."""
    return _operation_named(node.name())


@cache
def _operation_named(name: str) -> str:
    return name[:-1].removesuffix("Backward") if name[-1].isdigit() else name


def is_reshape(node: Node) -> bool:
    """Whether `node` is of one of `RESHAPES`, or of an `expand` that repeats nothing."""
    if (operation := operation_of(node)) != "Expand":
        return operation in RESHAPES
    return math.prod(saved(node, "self_sym_sizes")) == math.prod(result_shape(node))


class MatrixProduct(NamedTuple):
    """`scale * left @ right`, perhaps plus a term, as a node holds it."""

    first: int  # where `left` is in `next_functions`: `right` follows, and a term goes before
    left: str  # the names for `saved`, which has each only if the other requires grad
    right: str
    scale: float


def matrix_product(node: Node) -> MatrixProduct | None:
    """The product that `node` differentiates, if any.

    `F.linear`, `@` and `einsum` end in one, unless they multiply two vectors or sum over one term.
    """
    if (operands := PRODUCTS.get(operation_of(node))) is None:
        return None
    return MatrixProduct(*operands, saved(node, "alpha") if operands[0] else 1)


def leaf_of(node: Node) -> torch.Tensor | None:
    """The leaf whose gradient `node` accumulates, or None for any other node."""
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None  # type: ignore[attr-defined]


def results_of(node: Node) -> list[Any]:
    """The `shape`, `dtype` and `device` of each result of the operation that made `node`.

    The results themselves are gone, and nothing public describes them.
    """
    return node._input_metadata


def argument_of(node: Node, name: str) -> Any:
    """`saved(node, name)`, or None if there is no such argument.

    A `cat` does not show the `shapes` of its operands, but its backward pass does.
    """
    if name == "shapes":
        with unwatched(), outside_transforms():
            whole = torch.empty([int(n) for n in results_of(node)[0].shape], device="meta")
            parts = node(whole)  # type: ignore[operator]
        return tuple([tuple(x.shape) for x in (parts if isinstance(parts, tuple) else [parts])])
    return _signed(getattr(node, f"_saved_{name}", None))


def _signed(value: Any) -> Any:
    """Negative integers are stored as unsigned ones."""
    if isinstance(value, tuple):
        return tuple([_signed(item) for item in value])
    if isinstance(value, torch.SymInt):
        return int(value)
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def is_custom(node: Node) -> bool:
    """Whether `node` runs other code than torch's own, as a custom Function does."""
    name = node.name()
    return isinstance(node, BackwardCFunction) or not (name[-1].isdigit() or name in _UNNUMBERED)


def refuses_backward(node: Any) -> bool:
    """Whether an `autograd.grad` that keeps the graph would raise at `node`, or skip it."""
    name = node.name()
    if name in (*RAISING, "CheckpointFunctionBackward"):
        return True
    if name.startswith(_NONE_FOR_THE_FIRST) and node.next_functions[0][0]:
        return True
    if isinstance(node, BackwardCFunction):  # Compiled code may overwrite what it saved.
        kind = node._forward_cls  # type: ignore[attr-defined]
        return bool(getattr(kind, "compiled_bw", None) and kind.metadata.bw_donated_idxs)
    names = saved_tensor_names(node.__class__)
    return bool(names) and any(_was_overwritten(node, name) for name in names)


_UNNUMBERED = {
    f"torch::autograd::{name}" for name in ("AccumulateGrad", "CopyBackwards", "CopySlices")
}
# What `once_differentiable` and an operator without a derivative leave in a graph.
RAISING = ("torch::autograd::Error", "torch::autograd::NotImplemented")
# These raise for the derivative in their first operand.
_NONE_FOR_THE_FIRST = ("Igamma", "Nextafter", "SpecialZeta")


def _was_overwritten(node: Node, name: str) -> bool:
    """Only unpacking tells. Without hooks, that runs no one's code and allocates nothing."""
    handle = getattr(node, f"_raw_saved_{name}")
    if isinstance(handle, tuple) or handle.unpack_hook is not None:
        return False
    try:
        getattr(node, f"_saved_{name}")
    except RuntimeError:
        return True
    return False


@cache
def saved_tensor_names(kind: type) -> list[str]:
    """The names, for `saved`, of the tensors that a class of torch's own nodes keeps."""
    return [
        name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_")
    ]
