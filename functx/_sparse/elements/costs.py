"""Whether elements or colours are the cheaper way, in units of one number that is read and written.

The constants are rough times on a CPU. They choose between two exact methods.
"""

from functools import lru_cache
from typing import Literal, NamedTuple

from functx._sparse.elements.chain import Chain, Value

_PASS = 100_000  # to start a batch of backward passes
_NODE = 10_000  # to run a node of a backward pass, and half of what it takes to read one
_INDEXED = 3  # for a number that is found by an index
_SUMMED = 6  # for a number that is copied, and added to an entry by an index
_FUSED = 0.25  # for a number in compiled code
_LAYOUT = 50  # how many assemblies it costs to work out their indices


class Size(NamedTuple):
    """Of a Jacobian before it is summed: the paths from the input, and all their entries."""

    paths: int
    entries: float


@lru_cache(maxsize=16)
def elements_pay(
    chain: Chain, colors: int, nnz: int, check: bool, use: Literal["once", "often", "compiled"]
) -> bool:
    """Whether the stages' products and their assembly take less than a product for each colour.

    `use` says how the pattern is used: for one call, for many, or for many of compiled code.
    """
    # The compiler fuses the products and drops their overheads, and those of a stencil's assembly.
    start, node, number = (0, 0, _FUSED) if use == "compiled" else (_PASS, _NODE, 1)

    def cost(products: int, values: list[Value]) -> float:
        return start + node * len(values) + number * products * _work(chain, values)

    by_colors = cost(colors + check, list(chain.links)) + _INDEXED * nnz
    by_colors += check * (start + 3 * _INDEXED * nnz)
    products = sum(cost(s.products, s.inside) for s in chain.stages.values() if s.products)
    paths, entries = expected_size(chain)
    fixed, path = (0, 0) if use == "compiled" and not chain.indices else (_PASS, _NODE)
    assembly = (path * paths + _SUMMED * entries) * (_LAYOUT if use == "once" else 1)
    return fixed + 2 * node * len(chain.links) + products + assembly < by_colors


def expected_size(chain: Chain) -> Size:
    """That of the whole Jacobian, if each index is about as frequent as any other."""
    of_stage: dict[Value, Size] = {}

    def of_cut(cut: Value) -> Size:
        parts = [
            _scaled(of_stage[v], chain.size(cut) / chain.size(v) if move.kind == "gather" else 1)
            for v, move in chain.moves(cut)
        ]
        return Size(1, chain.size(cut)) if cut == chain.x else _total(parts)

    for value, stage in chain.stages.items():
        parts = [_scaled(of_cut(cut), stage.products) for cut in stage.blocks]
        of_stage[value] = _total(parts + [of_cut(cut) for cut in stage.constants])
    return of_stage[chain.y]


def _work(chain: Chain, values: list[Value]) -> int:
    """Of one product that passes through `values`."""
    return sum(
        max(chain.size(value), chain.size(operand))
        * (_INDEXED if value[0] in chain.cuts else not (link.move and link.move.kind == "same"))
        for value in values
        for operand, link in chain.links[value]
    )


def _scaled(size: Size, factor: float) -> Size:
    return Size(size.paths, size.entries * factor)


def _total(sizes: list[Size]) -> Size:
    return Size(sum(size.paths for size in sizes), sum(size.entries for size in sizes))
