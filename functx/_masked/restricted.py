"""A call of `f`, from the leaves that `input_mask` keeps to those that `mask` keeps."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from functx._core.arguments import Argnums, FlatFunction, check_argnums, is_several
from functx._core.checks import describe
from functx._core.pytree import Tree
from functx._masked.masks import Choice, Chosen, Mask, check_mask, choose


class Request:
    """The arguments of a masked transform, checked once."""

    def __init__(
        self, f: Callable[..., Any], mask: Mask, argnums: Argnums, input_mask: Mask, has_aux: bool
    ) -> None:
        self.f, self.mask, self.has_aux = f, mask, has_aux
        self.argnums, self.several = check_argnums(argnums), is_several(argnums)
        count = len(self.argnums)
        if not self.several or input_mask is None or input_mask is ...:
            self.input_masks = [(input_mask, "input_mask")] * count
        elif isinstance(input_mask, tuple) and len(input_mask) == count:
            self.input_masks = [(own, f"input_mask[{at}]") for at, own in enumerate(input_mask)]
        else:
            raise ValueError(
                f"with argnums={argnums}, input_mask must be a tuple of {count} masks, got "
                f"{describe(input_mask)}; write ... for an argument to keep whole"
            )
        for own, name in [*self.input_masks, (mask, "mask")]:
            check_mask(own, name)


class Restricted:
    """`restricted(leaves, *args)` gives the output leaves that are kept, and the tensors of aux.

    Attributes:
        inputs: What `input_mask` selects in each leaf that it keeps.
    """

    def __init__(self, request: Request, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._flat = FlatFunction(request.f, args, kwargs, request.argnums, request.has_aux)
        self._several = request.several
        self._mask = check_mask(request.mask)  # The compiler converts no array inside a transform.
        self._last: list[Chosen] = []  # The compiler loses an attribute that is set after a hook.
        self._arguments, self._indices, first = [], [], 0
        for position, (mask, name) in zip(self._flat.positions, request.input_masks, strict=True):
            chosen = choose(args[position], mask, name, f"argument {position}")
            self._arguments.append(chosen)
            self._indices += [first + choice.at for choice in chosen.choices]
            first += chosen.leaf_count
        self.inputs = [choice for chosen in self._arguments for choice in chosen.choices]
        _check_differentiable(self.inputs, "the arguments that argnums and input_mask select")

    def __call__(self, leaves: Sequence[Tensor], *args: Any) -> tuple[list[Tensor], list[Tensor]]:
        filled = self._flat.leaves_in(args)
        for index, leaf in zip(self._indices, leaves, strict=True):
            filled[index] = leaf
        output, aux = self._flat(filled, *args)
        self._last[:] = [choose(output, self._mask)]
        _check_differentiable(self.outputs, "the outputs that mask selects")
        return [choice.leaf for choice in self.outputs], aux

    @property
    def outputs(self) -> list[Choice]:
        """What `mask` selected in each leaf that it kept, in the last call."""
        return self._last[0].choices

    @property
    def drops_entries(self) -> bool:
        """Whether any mask is given."""
        return self._mask is not None or any(own.positions is not None for own in self.inputs)

    def result(self, blocks: Sequence[Sequence[Tensor]], aux: Sequence[Tensor]) -> Tree:
        """What the user gets for `blocks`, which are by output leaf and then by input leaf."""
        return self._flat.with_aux(self._last[0].tree([self._tree(row) for row in blocks]), aux)

    def _tree(self, values: Sequence[Tensor]) -> Tree:
        trees, done = [], 0
        for chosen in self._arguments:
            trees.append(chosen.tree(values[done : done + len(chosen.choices)]))
            done += len(chosen.choices)
        return tuple(trees) if self._several else trees[0]


def _check_differentiable(choices: Sequence[Choice], what: str) -> None:
    """Refuse leaves that have no real Jacobian, or none at all."""
    if not choices:
        raise ValueError(f"there is no tensor in {what}; keep at least one")
    for choice in choices:
        if not choice.leaf.is_floating_point():
            fix = "convert it (for token ids, differentiate their embeddings)"
            fix = "split it with torch.view_as_real" if choice.leaf.is_complex() else fix
            raise TypeError(
                f"{choice.name} must be real floating point, got {describe(choice.leaf)}; "
                f"{fix}, or leave it out with a dict of masks"
            )
