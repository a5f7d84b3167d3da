"""Grouping the rows or columns of a pattern so that one product gives a whole group."""

from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import rustworkx
from scipy.sparse import csr_array

Colors: TypeAlias = np.ndarray[Any, Any]

# rustworkx takes edges as Python tuples. Past this many, a colour or two is not worth the wait.
_MAX_CONFLICTS = 20_000_000
# A row is dense if it has this many times the entries of the median row.
_DENSE = 3


def color(matrix: csr_array, purpose: str) -> tuple[str, Colors]:
    """What to seed ("rows", "columns" or "star"), and the colour of each row or column.

    Args:
        matrix: The pattern, boolean, with sorted indices.
        purpose: "jacobian" allows rows or columns, "hessian" rows or a star colouring, and "rows"
            only those.
    """
    transpose = csr_array(matrix.T)
    symmetric = matrix.shape == transpose.shape and (matrix != transpose).nnz == 0
    # Rows that meet in a column all differ, so the fullest column bounds their colours from below.
    bounds = {"rows": _fullest_row(transpose)}
    if purpose == "jacobian" and not symmetric:
        bounds["columns"] = _fullest_row(matrix)
    if purpose == "hessian" and symmetric:
        bounds["star"] = min(2, bounds["rows"])

    def cost(kind: str, count: int) -> tuple[int, bool]:
        return count, kind != "rows"  # On a tie, rows take the plainest products.

    best: tuple[str, Colors] | None = None
    for kind in sorted(bounds, key=lambda kind: cost(kind, bounds[kind])):
        if best is None or cost(kind, bounds[kind]) < cost(best[0], _count(best[1])):
            if kind == "star":
                colors = color_star(matrix)
            else:
                colors = color_rows(matrix if kind == "rows" else transpose)
            if best is None or cost(kind, _count(colors)) < cost(best[0], _count(best[1])):
                best = kind, colors
    assert best is not None
    return best


def color_rows(matrix: csr_array) -> Colors:
    """Colours such that no two rows of one colour have an entry in the same column."""
    sizes = np.bincount(matrix.indices, minlength=matrix.shape[1])
    bound = int(sizes.max(initial=0))
    filled = np.diff(matrix.indptr) > 0
    if bound <= 1:
        return np.zeros(matrix.shape[0], np.int64)
    if bound == filled.sum():
        return np.where(filled, filled.cumsum() - 1, 0)
    colors = _first_fit(matrix[:, sizes > 1])
    if _count(colors) == bound or (sizes * (sizes - 1) // 2).sum() > _MAX_CONFLICTS:
        return colors
    return min(colors, _by_saturation(matrix), key=_count)


def _first_fit(matrix: csr_array) -> Colors:
    """Each row in turn takes its lowest free colour. That is optimal for bands and blocks."""
    taken = [0] * matrix.shape[1]  # for each column, a bit for each colour that it has
    colors = []
    for start, stop in pairwise(matrix.indptr.tolist()):
        columns = matrix.indices[start:stop].tolist()
        forbidden = 0
        for column in columns:
            forbidden |= taken[column]
        bit = _lowest_free(forbidden)
        for column in columns:
            taken[column] |= bit
        colors.append(bit.bit_length() - 1)
    return np.array(colors, np.int64)


def _by_saturation(matrix: csr_array) -> Colors:
    """Always colour the most constrained row next. That finds the tilings of stencils."""
    first, second = (matrix @ matrix.T).tocoo().coords
    below = first < second
    graph: rustworkx.PyGraph[None, None] = rustworkx.PyGraph()
    graph.add_nodes_from([None] * matrix.shape[0])
    graph.extend_from_edge_list(zip(first[below].tolist(), second[below].tolist(), strict=True))
    found = rustworkx.graph_greedy_color(graph, strategy=rustworkx.ColoringStrategy.Saturation)
    return np.array([found[row] for row in range(matrix.shape[0])], np.int64)


def color_star(matrix: csr_array) -> Colors:
    """Colours of a symmetric pattern's graph such that every path of four vertices has three.

    Then each edge has an end that is the only neighbour of its colour at the other end, so each
    entry can be read alone, either where it stands or in its mirror image.

    Rows that are much fuller than most, such as the cameras' in bundle adjustment, may get colours
    that no other row has. Their products give their columns too, so the rest is coloured without
    them. Greedy colouring instead lets the dense rows share, and pays for that in every small one.
    """
    greedy, sizes = _greedy_star(matrix), np.diff(matrix.indptr)
    colors, rest = np.zeros_like(greedy), np.arange(len(sizes))
    used = 0
    while len(rest) and sizes.max() > _DENSE * max(np.median(sizes), 1):
        dense = 2 * sizes > sizes.max()
        colors[rest[dense]] = used + color_rows(matrix[dense])
        rest, matrix, used = rest[~dense], matrix[~dense][:, ~dense], _count(colors)
        sizes = np.diff(matrix.indptr)
    if not 0 < used < _count(greedy):
        return greedy
    colors[rest] = used + _greedy_star(matrix)
    return min(greedy, colors, key=_count)


def _greedy_star(matrix: csr_array) -> Colors:
    """The fullest rows first, each in its lowest free colour. Sets of colours are bits."""
    size, starts = matrix.shape[0], matrix.indptr.tolist()
    bits = [0] * size  # each vertex's colour, or 0 until it has one
    once, twice = [0] * size, [0] * size  # the colours among its neighbours, and those repeated
    hubs = [0] * size  # the colours of those neighbours that see its own colour twice

    def neighbours(vertex: int) -> list[int]:
        return [
            w for w in matrix.indices[starts[vertex] : starts[vertex + 1]].tolist() if w != vertex
        ]

    for v in np.argsort(-np.diff(matrix.indptr), kind="stable").tolist():
        around = neighbours(v)
        forbidden = once[v]
        for w in around:
            forbidden |= hubs[w]  # v would end a path of two colours
            if bits[w] & twice[v]:
                forbidden |= once[w]  # v would be inside one
        bit = bits[v] = _lowest_free(forbidden)
        for w in around:
            if bits[w] & twice[v]:
                hubs[w] |= bit
            if once[w] & bit:
                if bits[w]:
                    for leaf in [v] if twice[w] & bit else neighbours(w):
                        if bits[leaf] == bit:
                            hubs[leaf] |= bits[w]
                twice[w] |= bit
            once[w] |= bit
    return np.array([bit.bit_length() - 1 for bit in bits], np.int64)


def _lowest_free(taken: int) -> int:
    return ~taken & (taken + 1)


def _fullest_row(matrix: csr_array) -> int:
    return int(np.diff(matrix.indptr).max(initial=0))


def _count(colors: Colors) -> int:
    return int(colors.max(initial=-1)) + 1
