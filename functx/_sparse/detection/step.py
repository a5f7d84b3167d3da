"""The table of rules, and what a rule is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from functx._sparse.detection.graph import FIXED, VARYING, Graph
from functx._sparse.detection.shadows import Shadows
from functx._torch.operators import Operator

# Called as `rule(step, *arguments)` with all arguments of the operator, in its schema's order. It
# returns labels that broadcast to the result, or a sequence of them, one for each result.
Rule: TypeAlias = Callable[..., Tensor | Sequence[Tensor | None]]

RULES: dict[str, Rule] = {}

_R = TypeVar("_R", bound=Rule)


def rule(names: str) -> Callable[[_R], _R]:
    """Register a rule for the operators in `names`, for all their overloads and in-place forms.

    Names are separated by spaces, and are in `aten` unless they have a namespace: `mylib::blur`.
    """

    def register(function: _R) -> _R:
        for name in names.split():
            RULES[name if "::" in name else f"aten::{name}"] = function
        return function

    return register


@dataclass
class Step:
    """One call of an operator, which has just run.

    Attributes:
        op: The operator.
        arguments: Its arguments by name.
        results: What it returned, as a list.
        graph: Takes unions of labels.
        shadows: Holds the labels of tensors.
        numbers_vary: Whether a Python number may have been computed from the inputs.
        blame: Reports that this call had to be taken as dense, given the reason.
        options: Set by a selection, whose last result is indices: `[*shape, K]`, the values that
            each index can take, or True for any.
    """

    op: Operator
    arguments: dict[str, Any]
    results: list[Any]
    graph: Graph
    shadows: Shadows
    numbers_vary: bool
    blame: Callable[[str], None]
    options: Tensor | bool = False

    @property
    def shape(self) -> torch.Size:
        """The shape of the first result."""
        return self.results[0].shape

    def labels(self, x: Any) -> Tensor:
        """The labels of a tensor, or a 0-d label for any other argument."""
        if isinstance(x, Tensor):
            return self.shadows.read(x)
        varies = self.numbers_vary and isinstance(x, int | float | complex)
        return torch.tensor(VARYING if varies else FIXED)

    def is_always(self, x: Any, test: Callable[[Tensor], Tensor]) -> Tensor:
        """Where `x` is fixed and its value passes `test`."""
        return (self.labels(x) == FIXED) & test(value_of(x))

    def may_be_nonzero(self, x: Any) -> Tensor:
        """Where `x` is anything but a fixed zero."""
        return ~self.is_always(x, lambda value: value == 0)


def value_of(x: Any) -> Tensor:
    """An argument as a dense tensor on the CPU, where labels are."""
    if isinstance(x, Tensor):
        return (x if x.layout == torch.strided else x.to_dense()).cpu()
    return torch.tensor(x, dtype=torch.complex128 if isinstance(x, complex) else torch.float64)
