"""What each kind of autograd node keeps apart, and whether it only moves numbers.

A rule speaks of one result and one operand. Its other parameters name the arguments that the node
saved. An operation with no rule counts as dense, which is never wrong.
"""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from functx._sparse.elements.axes import Axis, Shape, shared_axes
from functx._torch import kinds


class Move(NamedTuple):
    """A Jacobian that is `scale` times a matrix of zeros and ones, given by an indexing operator.

    With `take(t) = aten.<operator>(t, *arguments)`, the kinds are: "gather", `result =
    take(source)`; "scatter", `take(result) += source`; "spare", `result = source` outside
    `take(result)`; and "same", `result = source` but for its shape.
    """

    kind: Literal["gather", "scatter", "spare", "same"]
    operator: str = ""
    arguments: tuple[Any, ...] = ()
    scale: float = 1


class Link(NamedTuple):
    """How a result depends on an operand."""

    axes: list[Axis]
    move: Move | None = None


@dataclass(frozen=True)
class Saved:
    """Stands for a tensor that a node saved, by its number among all that the graph saved."""

    number: int
    shape: Shape
    is_mask: bool


class Site(NamedTuple):
    """Result number `output` of the operation `name`, and its operand number `input`."""

    name: str
    results: tuple[Shape, ...]
    output: int
    source: Shape
    input: int

    @property
    def result(self) -> Shape:
        """The shape of the result."""
        return self.results[self.output]

    def keeping(self, dims: Iterable[tuple[int, int]], move: Move | None = None) -> Link:
        """The link that keeps the index along each pair of a result's and a source's dim."""
        return Link(shared_axes(self.result, self.source, dims), move)

    def mixing(
        self, result_dims: Iterable[int], source_dims: Iterable[int], move: Move | None = None
    ) -> Link:
        """The link that pairs all other dims, from the right, as broadcasting does."""
        ours, theirs = _others(self.result, result_dims), _others(self.source, source_dims)
        count = min(len(ours), len(theirs))
        pairs = zip(ours[len(ours) - count :], theirs[len(theirs) - count :], strict=True)
        return self.keeping(pairs, move)

    def along(self, dims: Iterable[int], move: Move | None = None) -> Link:
        """The link that mixes `dims` of the side that has more, and of both if neither has."""
        dims, extra = list(dims), len(self.result) - len(self.source)
        return self.mixing(dims if extra >= 0 else (), dims if extra <= 0 else (), move)

    def same(self, scale: float = 1) -> Link:
        """The link of a reshape."""
        return Link([Axis(math.prod(self.result), 1, 1)], Move("same", scale=scale))


def _others(shape: Shape, dims: Iterable[int]) -> list[int]:
    left_out = {dim % len(shape) for dim in dims} if shape else set()
    return [dim for dim in range(len(shape)) if dim not in left_out]


Rule: TypeAlias = Callable[..., Link]

# By the name of a node, less its "Backward0": the rule, and the names of its arguments.
RULES: dict[str, tuple[Rule, list[str]]] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the nodes in `names`, each of which may hold several."""

    def register(function: Rule) -> Rule:
        arguments = list(inspect.signature(function).parameters)[1:]
        RULES.update(dict.fromkeys(" ".join(names).split(), (function, arguments)))
        return function

    return register


@rule(*kinds.RESHAPES)
def _reshape(site: Site) -> Link:
    return site.same()


@rule(*kinds.ELEMENTWISE - {"Add", "Sub", "Neg"}, *kinds.LOSSES, "Repeat")
def _elementwise(site: Site) -> Link:
    return site.mixing((), ())


@rule("Expand")
def _expand(site: Site) -> Link:
    if math.prod(site.result) == math.prod(site.source):
        return site.same()
    return site.mixing((), (), Move("gather", "expand", (site.result,)))


@rule("Add Sub Neg")
def _sum_of_terms(site: Site, alpha: float | None) -> Link:
    if math.prod(site.result) != math.prod(site.source) or (site.input and alpha != 1):
        return _elementwise(site)
    return site.same(-1 if site.name == "Neg" or (site.name == "Sub" and site.input) else 1)


@rule(*kinds.ALONG_DIMS)
def _along_dims(site: Site, dim: int | tuple[int, ...] | None) -> Link:
    if dim is None or dim == ():
        return Link([])
    return site.along(dim if isinstance(dim, tuple) else [dim])


@rule(*kinds.TRANSPOSES)
def _transpose(site: Site, dims: tuple[int, ...] | None, dim0: int | None, dim1: int) -> Link:
    order = list(range(len(site.source)))
    if dims is not None:
        order = [order[dim] for dim in dims]
    elif dim0 is None or not order:
        order.reverse()
    else:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return site.keeping(enumerate(order))


@rule("Diagonal DiagEmbed DiagonalBackward")
def _diagonal(site: Site, dim1: int, dim2: int) -> Link:
    if site.name == "Diagonal":
        return site.mixing([-1], [dim1, dim2])
    return site.mixing([dim1, dim2], [-1])


@rule(*kinds.PRODUCTS, "Baddbmm")
def _matrix_product(site: Site) -> Link:
    factor = site.input - ("add" in site.name.lower())  # -1 for the term that is added
    if factor < 0:
        return _elementwise(site)
    if site.name in ("Mv", "Addmv"):
        return site.keeping([] if factor else [(0, 0)])
    return site.along([-2 if factor else -1])


@rule(*kinds.DECOMPOSITIONS)
def _of_each_matrix(site: Site) -> Link:
    batch = min(len(site.source) - 2, len(site.result))
    return site.keeping([(dim, dim) for dim in range(batch)])


@rule(*kinds.SOLVES)
def _solve(site: Site, A: Saved | None) -> Link:
    if site.name == "LinalgSolveEx" and A and len(site.result) < len(A.shape):  # of vectors
        return site.mixing([-1], [-1] if site.input else [-2, -1])
    return site.mixing([-2, -1], [-2, -1])


@rule("Slice SliceBackward")
def _slice(site: Site, dim: int, start: int | None, end: int | None, step: int) -> Link:
    if site.result == site.source:
        return site.same()
    kind: Any = "gather" if site.name == "Slice" else "scatter"
    return site.along([dim], Move(kind, "slice", (dim, start, end, step)))


@rule("Select SelectBackward Unbind Stack")
def _select(site: Site, dim: int, index: int | None) -> Link:
    kind: Any = "gather" if site.name in ("Select", "Unbind") else "scatter"
    index = site.input + site.output if index is None else index
    return site.along([dim], Move(kind, "select", (dim, index)))


@rule("Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes")
def _split(site: Site, dim: int) -> Link:
    start = sum([shape[dim] for shape in site.results[: site.output]])
    return site.along([dim], Move("gather", "narrow", (dim, start, site.result[dim])))


@rule("Cat")
def _cat(site: Site, dim: int, shapes: tuple[Shape, ...]) -> Link:
    start = sum([shape[dim] for shape in shapes[: site.input] if 0 not in shape])
    return site.along([dim], Move("scatter", "narrow", (dim, start, site.source[dim])))


@rule("ConstantPadNd")
def _pad(site: Site, pad: tuple[int, ...]) -> Link:
    dims = [-1 - at // 2 for at, amount in enumerate(pad) if amount]
    return site.along(dims, Move("gather", "constant_pad_nd", (pad, -1)))  # -1 is no position


@rule("Flip Roll")
def _reorder(site: Site, dims: tuple[int, ...], shifts: tuple[int, ...] | None) -> Link:
    if shifts is None:
        return site.along(dims, Move("gather", "flip", (dims,)))
    return site.along(dims or range(len(site.source)), Move("gather", "roll", (shifts, dims)))


@rule("Gather IndexSelect")
def _gather(site: Site, dim: int, index: Saved) -> Link:
    operator = "gather" if site.name == "Gather" else "index_select"
    return site.along([dim], Move("gather", operator, (dim, index)))


@rule("Take")
def _take(site: Site, index: Saved) -> Link:
    return Link([], Move("gather", "take", (index,)))


@rule("Embedding EmbeddingDenseBackward")
def _embedding(site: Site, indices: Saved, padding_idx: int, scale_grad_by_freq: bool) -> Link:
    kind: Any = "gather" if site.name == "Embedding" else "scatter"
    move = None if padding_idx >= 0 or scale_grad_by_freq else Move(kind, "index", ((indices,),))
    return site.keeping([(len(site.result) - 1, len(site.source) - 1)], move)


@rule("IndexAdd IndexCopy IndexFill ScatterAdd Scatter ScatterReduce")
def _scatter(
    site: Site,
    dim: int,
    index: Saved,
    alpha: float | None,
    reduce: str | None,
    include_self: bool | None,
) -> Link:
    operator = "index_select" if site.name.startswith("Index") else "gather"
    if site.input == 0 and (
        site.name in ("IndexAdd", "ScatterAdd") or (include_self and reduce == "sum")
    ):
        return site.same()
    if reduce not in (None, "sum"):
        return site.along([dim])
    if site.input == 0:
        return site.mixing((), (), Move("spare", operator, (dim, index)))
    if site.name == "IndexFill" or (operator == "gather" and site.source != index.shape):
        return Link([])  # Not each index moves a number of its own.
    return site.along([dim], Move("scatter", operator, (dim, index), 1 if alpha is None else alpha))


@rule("Index UnsafeIndex IndexPut IndexPutImpl UnsafeIndexPut")
def _index(site: Site, indices: tuple[Saved | None, ...], accumulate: bool | None) -> Link:
    puts = accumulate is not None
    if puts and site.input == 0:
        return (
            site.same() if accumulate else site.mixing((), (), Move("spare", "index", (indices,)))
        )
    whole, part = (site.result, site.source) if puts else (site.source, site.result)
    given = [at for at, index in enumerate(indices) if index]
    tensors = [index for index in indices if index]
    used = given[-1] + 1 + sum([len(index.shape) - 1 for index in tensors if index.is_mask])
    made = max([1 if index.is_mask else len(index.shape) for index in tensors])
    # Counted from the right, each dim of the whole that is not indexed, and its dim in the part.
    trailing = len(whole) - used
    dims = [(dim, dim) for dim in range(-trailing, 0)]
    if given[-1] - given[0] + 1 == len(given):  # Otherwise the indexed dims go to the front.
        dims = [(d - len(whole), d - given[0] - made - trailing) for d in range(given[0])] + dims
    pairs = [(w + len(whole), p + len(part)) for w, p in dims if p >= -len(part)]
    if puts:
        return site.keeping(pairs, Move("scatter", "index", (indices,)))
    return site.keeping([(p, w) for w, p in pairs], Move("gather", "index", (indices,)))
