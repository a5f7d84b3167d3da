"""The user's function as a function of flat leaves: `argnums` going in, and `aux` coming out."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from functx._core import pytree
from functx._core.checks import as_int, describe
from functx._core.pytree import Tree

Argnums: TypeAlias = int | Sequence[int]


def check_argnums(argnums: Any, names: bool = False) -> tuple[Any, ...]:
    """`argnums` as a tuple of positions, and of argument names if `names` allows them."""
    listed = argnums if is_several(argnums) else [argnums]
    if len(listed) == 0:
        raise ValueError("argnums is empty; name at least one argument")
    return tuple([n if names and isinstance(n, str) else as_int(n, "argnums") for n in listed])


def is_several(argnums: Any) -> bool:
    """Whether `argnums` is a sequence, so that results come as a tuple with one for each."""
    return isinstance(argnums, tuple | list | range)


def resolve_argnums(argnums: Sequence[int], count: int) -> list[int]:
    """`argnums` as distinct positions among `count` positional arguments."""
    for number in argnums:
        if not -count <= number < count:
            raise IndexError(
                f"argnums holds {number}, which is out of range, as the call has {count} "
                "positional arguments; pass the argument to differentiate by position"
            )
    positions = [number % count for number in argnums]
    for at, position in enumerate(positions):
        if position in positions[:at]:
            raise ValueError(f"argnums names argument {position} twice; name each once")
    return positions


def split_aux(result: Any, has_aux: bool) -> tuple[Tree, Tree]:
    """What `f` returned, as its output and its aux, which is None without `has_aux`."""
    if not has_aux:
        return result, None
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(
            f"with has_aux=True, f must return a pair (output, aux), got {describe(result)}"
        )
    return result[0], result[1]


def split_tensors(tree: Tree) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Tree]]:
    """The tensors of `tree`, which alone can cross a transform, and how to put others back."""
    leaves, skeleton = pytree.flatten(tree)
    positions = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def join(tensors: Sequence[Tensor]) -> Tree:
        filled = list(others)
        for at, tensor in zip(positions, tensors, strict=True):
            filled[at] = tensor
        return pytree.unflatten(skeleton, filled)

    return [leaves[at] for at in positions], join


class FlatFunction:
    """One call of `f`, as a function of the leaves of the arguments at `argnums`.

    `flat(flat.leaves)` is the output of `f(*args, **kwargs)` and the tensors of its aux. Once they
    have left the transforms, `flat.with_aux(result, tensors)` is what the user gets.

    Attributes:
        positions: Of the differentiated arguments in `args`.
        leaves: Those of the differentiated arguments, in order.
        skeleton: That of the list of the differentiated arguments.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Sequence[int] = (0,),
        has_aux: bool = False,
    ) -> None:
        self.f, self.args, self.kwargs, self.has_aux = f, args, kwargs, has_aux
        self.positions = resolve_argnums(argnums, len(args))
        self.leaves, self.skeleton = pytree.flatten([args[at] for at in self.positions])

    def __call__(self, leaves: Sequence[Any], *args: Any) -> tuple[Tree, list[Tensor]]:
        """Run `f` on `leaves`. `args`, if given, are the call's own as a transform wrapped them."""
        filled = list(args or self.args)
        for at, tree in zip(self.positions, pytree.unflatten(self.skeleton, leaves), strict=True):
            filled[at] = tree
        output, aux = split_aux(self.f(*filled, **self.kwargs), self.has_aux)
        if not self.has_aux:
            return output, []
        tensors, self._join_aux = split_tensors(aux)
        return output, tensors

    def leaves_in(self, args: Sequence[Any]) -> list[Any]:
        """The counterparts of `leaves` in the call's arguments as a transform wrapped them."""
        return pytree.flatten([args[at] for at in self.positions]).leaves

    def with_aux(self, result: Any, tensors: Sequence[Tensor]) -> Any:
        """`result`, paired with the aux that holds `tensors` if `f` has one."""
        return (result, self._join_aux(tensors)) if self.has_aux else result
