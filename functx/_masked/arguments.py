"""The arguments of a masked Jacobian: which are differentiated, and which of their entries."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from functx._core import pytree
from functx._core.checks import as_int, describe
from functx._core.pytree import Tree
from functx._masked.masks import Choice, Chosen, Mask, check_mask, choose


class Request:
    """`argnums` and `input_mask`, checked, as one entry for each differentiated argument."""

    def __init__(self, argnums: int | tuple[int, ...], input_mask: Mask) -> None:
        self.single = not isinstance(argnums, tuple)
        if isinstance(argnums, list) or (isinstance(argnums, tuple) and not argnums):
            raise TypeError(f"argnums must be an int or a tuple of ints, got {describe(argnums)}")
        numbers = argnums if isinstance(argnums, tuple) else (argnums,)
        self.argnums = [as_int(number, "argnums") for number in numbers]
        if self.single or input_mask is None or input_mask is ...:
            self.masks = [("input_mask", input_mask)] * len(numbers)
        elif isinstance(input_mask, tuple) and len(input_mask) == len(numbers):
            self.masks = [(f"input_mask[{at}]", mask) for at, mask in enumerate(input_mask)]
        else:
            raise ValueError(
                f"with argnums={argnums}, input_mask must be a tuple of {len(numbers)} masks, got "
                f"{describe(input_mask)}; write ... for an argument to keep whole"
            )
        for name, mask in self.masks:
            check_mask(mask, name)


class Inputs:
    """The leaves of one call's arguments that are differentiated."""

    def __init__(self, request: Request, args: tuple[Any, ...]) -> None:
        self.single = request.single
        self.chosen: dict[int, Chosen] = {}
        for number, (name, mask) in zip(request.argnums, request.masks, strict=True):
            if not -len(args) <= number < len(args):
                raise IndexError(
                    f"argnums holds {number}, but the call has {len(args)} positional arguments; "
                    "pass the argument to differentiate by position"
                )
            number %= len(args)
            if number in self.chosen:
                raise ValueError(f"argnums names argument {number} twice; name each once")
            self.chosen[number] = choose(args[number], mask, name, f"argument {number}")
        self.choices = [choice for chosen in self.chosen.values() for choice in chosen.choices]
        check_differentiable(self.choices, "the arguments that argnums and input_mask select")

    def put(self, leaves: Sequence[Tensor], args: tuple[Any, ...]) -> list[Any]:
        """`args`, with `leaves` in place of those that are differentiated."""
        filled, done = list(args), 0
        for number, chosen in self.chosen.items():
            own, skeleton = pytree.flatten(args[number])
            for choice in chosen.choices:
                own[choice.at] = leaves[done]
                done += 1
            filled[number] = pytree.unflatten(skeleton, own)
        return filled

    def tree(self, values: Sequence[Tensor]) -> Tree:
        """One value for each differentiated leaf, arranged like the arguments."""
        trees, done = [], 0
        for chosen in self.chosen.values():
            trees.append(chosen.tree(values[done : done + len(chosen.choices)]))
            done += len(chosen.choices)
        return trees[0] if self.single else tuple(trees)


def check_differentiable(choices: Sequence[Choice], what: str) -> None:
    """Refuse leaves that have no real Jacobian, or none at all."""
    if not choices:
        raise ValueError(f"there is no tensor in {what}; keep at least one")
    for choice in choices:
        if not choice.leaf.is_floating_point():
            fix = "split it with torch.view_as_real" if choice.leaf.is_complex() else "convert it"
            raise TypeError(
                f"{choice.name} must be real floating point, got {describe(choice.leaf)}; "
                f"{fix}, or leave it out with a dict of masks"
            )


def split_aux(aux: Tree) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Tree]]:
    """The tensors of `aux`, which alone can leave a transform, and how to put them back."""
    leaves, skeleton = pytree.flatten(aux)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def join(tensors: Sequence[Tensor]) -> Tree:
        filled = list(others)
        for at, tensor in zip(places, tensors, strict=True):
            filled[at] = tensor
        return pytree.unflatten(skeleton, filled)

    return [leaves[at] for at in places], join
