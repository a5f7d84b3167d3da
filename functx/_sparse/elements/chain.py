"""Cutting a graph at its gathers and scatters, into a chain rule of sparse matrices.

A *cut* is an operation that only moves numbers between elements. Its Jacobian is known from its
indices. What lies between cuts is a *stage*, whose Jacobian is block diagonal and takes one product
for each row of a block. All of this follows from shapes, and none of it from values.
"""

import math
from graphlib import TopologicalSorter
from typing import Any, NamedTuple, TypeAlias

from functx._core import pytree
from functx._sparse.elements.axes import DENSE, Axis, Shape, chained, common, restricted
from functx._sparse.elements.rules import RULES, Link, Move, Saved, Site

# A tensor of the graph: the number of its operation, and which of the results it is.
Value: TypeAlias = tuple[int, int]


class Operation(NamedTuple):
    """A node of the graph. An operand that does not depend on the input is None."""

    name: str
    results: tuple[Shape, ...]
    operands: tuple[Value | None, ...]
    arguments: tuple[Any, ...]


class Stage(NamedTuple):
    """The Jacobians of one value in the nearest cuts below it, and in the input.

    Attributes:
        products: The number of rows of a block.
        blocks: The sources whose Jacobians need products, with axes that agree in the result.
        constants: The sources whose Jacobians are a multiple of the identity, and that multiple.
        inside: The values that a product passes through.
    """

    products: int
    blocks: dict[Value, Axis]
    constants: dict[Value, float]
    inside: list[Value]


class Chain:
    """The cuts and stages of the `operations` between the input `x` and the output `y`.

    Attributes:
        links: For each value, from the input up, the operands that it depends on.
        cuts: The numbers of the operations that are cut.
        indices: The numbers of the saved tensors by which the cuts move.
        stages: For the output, and each operand of a cut, from the input up.
    """

    def __init__(self, operations: tuple[Operation, ...], x: Value, y: Value) -> None:
        self.operations, self.x, self.y = operations, x, y
        below = {
            at: [operand[0] for operand in operation.operands if operand]
            for at, operation in enumerate(operations)
        }
        self.links = {
            (at, output): self._links_of((at, output))
            for at in TopologicalSorter(below).static_order()
            for output in range(len(operations[at].results))
        }
        self.cuts = self._find_cuts()
        moves = [move for v in self.links if v[0] in self.cuts for _, move in self.moves(v)]
        self.indices = sorted({a.number for a in pytree.flatten(moves)[0] if isinstance(a, Saved)})
        stages, pending = {}, [y]
        while pending:
            if (value := pending.pop()) not in stages:
                stage = stages[value] = self._stage(value)
                pending += [
                    v for cut in (*stage.blocks, *stage.constants) for v, _ in self.moves(cut)
                ]
        self.stages = {value: stages[value] for value in self.links if value in stages}

    def shape(self, value: Value) -> Shape:
        """The shape of a value."""
        return self.operations[value[0]].results[value[1]]

    def size(self, value: Value) -> int:
        """How many numbers a value holds."""
        return math.prod(self.shape(value))

    def moves(self, value: Value) -> list[tuple[Value, Move]]:
        """The operands of a cut, and how each is moved."""
        return [(operand, link.move) for operand, link in self.links[value] if link.move]

    def _links_of(self, value: Value) -> list[tuple[Value, Link]]:
        name, results, operands, arguments = self.operations[value[0]]
        rule = RULES[name][0] if name in RULES else lambda _: Link([])
        return [
            (operand, rule(Site(name, results, value[1], self.shape(operand), at), *arguments))
            for at, operand in enumerate(operands)
            if operand and self.size(operand) and self.size(value)
        ]

    def _find_cuts(self) -> set[int]:
        """The moves that would mix elements, and those that cost nothing to cut."""
        cuts, unchanged = set(), {self.x}
        for value, links in self.links.items():
            moves = self.moves(value)
            if not links or len(moves) < len(links):
                continue
            is_free = all(operand in unchanged for operand, _ in links)
            for operand, (axes, move) in links:
                kept = max([1, *(axis.size for axis in axes)])
                mixed = max(self.size(value), self.size(operand)) // kept
                # A cut after an expansion within each element would enlarge the blocks.
                is_cheap = is_free and move and move.operator != "expand"
                if move and move.kind != "same" and (is_cheap or mixed > kept):
                    cuts.add(value[0])
            if value[0] in cuts or (is_free and all(move.kind == "same" for _, move in moves)):
                unchanged.add(value)
        return cuts

    def _stage(self, result: Value) -> Stage:
        # For each value reached, its axis, and its multiple if only reshapes and sums lie between.
        reached: dict[Value, tuple[Axis, float | None]] = {
            result: (Axis(self.size(result), 1, 1), 1)
        }
        inside = []
        for value in reversed(self.links):
            if value not in reached or value == self.x or value[0] in self.cuts:
                continue
            inside.append(value)
            outer, multiple = reached.pop(value)
            for operand, (axes, move) in self.links[value]:
                axis = max([DENSE, *(chained(outer, inner) for inner in axes)])
                is_same = multiple is not None and move and move.kind == "same"
                scale = multiple * move.scale if is_same else None  # type: ignore[operator, union-attr]
                if operand in reached:
                    other, more = reached[operand]
                    axis = common(axis, other)
                    scale = None if scale is None or more is None else scale + more
                reached[operand] = axis, scale
        constants = {value: scale for value, (_, scale) in reached.items() if scale is not None}
        blocks = {value: axis for value, (axis, scale) in reached.items() if scale is None}
        shared = Axis(self.size(result), 1, 1)
        for axis in blocks.values():
            shared = restricted(shared, axis)
        blocks = {value: restricted(axis, shared) for value, axis in blocks.items()}
        return Stage(self.size(result) // shared.size if blocks else 0, blocks, constants, inside)
