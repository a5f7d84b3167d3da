"""For each operator, which elements of its arguments reach which elements of its results.

A rule must be right in both passes: an element is `FIXED` only if its value is the same at every
point. Views need no rule, and nor does anything that torch can decompose into simpler operators or
that `transformable` replaces with them, such as `cdist`, `embedding_bag` and `bilinear`.
"""

from torch import Tag

from functx._sparse.detection.rules import (  # noqa: F401 (importing a file registers its rules)
    elementwise,
    fused,
    indexing,
    matrices,
    moves,
    products,
    reductions,
    sampling,
    windows,
)
from functx._sparse.detection.step import RULES, Rule
from functx._torch.operators import Operator, name_of


def rule_for(op: Operator) -> Rule | None:
    """The rule of `op` in the table, or the general one if torch tags it as elementwise."""
    name = name_of(op)
    if name in RULES or Tag.pointwise not in op.tags:
        return RULES.get(name)
    return elementwise.scaled if name.endswith("_backward") else elementwise.pointwise
