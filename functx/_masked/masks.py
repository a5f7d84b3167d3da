"""Applying a mask to a tree.

`select(outputs, mask)` is `out[..., *mask]` for each leaf, for every form of mask, batched by
`vmap` or not. `choose` is its first half, for callers that want the positions and not the values.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from functx._core import pytree
from functx._core.checks import describe
from functx._core.pytree import Registered, Skeleton, Tree
from functx._masked.positions import parse, positions_of, take

# None or `...`, booleans, indices, a slice, a range, a tuple of those, or a dict of masks.
Mask: TypeAlias = Any


class Choice(NamedTuple):
    """What a mask selects in one leaf of a tree."""

    at: int  # the leaf's place among all the leaves
    name: str  # the leaf, for error messages
    leaf: Tensor
    positions: Tensor | None  # in the flattened leaf, shaped like the selection; None for all

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the selection."""
        return tuple((self.leaf if self.positions is None else self.positions).shape)


class Chosen(NamedTuple):
    """What a mask selects in a tree: a choice for each leaf that it keeps."""

    choices: list[Choice]
    skeleton: Skeleton

    @property
    def tree(self) -> Callable[[Sequence[Any]], Tree]:
        """Builds the tree of the kept leaves from one value for each. It holds no tensor."""
        places, skeleton = [choice.at for choice in self.choices], self.skeleton

        def build(values: Sequence[Any]) -> Tree:
            by_place: Any = dict(zip(places, values, strict=True))
            return pytree.unflatten(skeleton, by_place)

        return build


def select(outputs: Tree, mask: Mask) -> Tree:
    """`out[..., *mask]` for each leaf of `outputs`. A dict of masks drops the keys it leaves out.

    Examples:
        >>> import torch
        >>> select({"a": torch.tensor([4, 5, 6]), "b": torch.ones(2)}, {"a": [-1, 0]})
        {'a': tensor([6, 4])}
    """
    chosen = choose(outputs, mask)
    return chosen.tree([take(choice.leaf, choice.positions) for choice in chosen.choices])


def choose(tree: Tree, mask: Mask, name: str = "mask", of: str = "the output") -> Chosen:
    """Find what `mask` selects in `tree`. Errors call the two `name` and `of`."""
    leaves, skeleton = pytree.flatten(tree)
    paths = pytree.paths(skeleton)
    choices: list[Choice] = []

    def visit(node: Skeleton, first: int, mask: Mask, name: str, path: pytree.Path) -> Skeleton:
        if isinstance(mask, Mapping):
            kept = {}
            for key, child in _children(node, mask, name, _label(path, of)).items():
                if key in mask:
                    kept[key] = visit(child, first, mask[key], f"{name}[{key!r}]", (*path, key))
                first += len(pytree.paths(child))
            return kept
        entries = _entries(mask, name)
        for at in range(first, first + len(pytree.paths(node))):
            leaf, label = leaves[at], _label(paths[at], of)
            if not isinstance(leaf, Tensor):
                raise TypeError(
                    f"{label} must be a tensor, got {describe(leaf)}; "
                    f"a dict as {name} drops the keys that it leaves out"
                )
            positions = positions_of(leaf, entries, name, label) if entries else None
            choices.append(Choice(at, label, leaf, positions))
        return node

    return Chosen(choices, visit(skeleton, 0, mask, name, ()))


def check_mask(mask: Mask, name: str = "mask") -> Mask:
    """An equal mask whose arrays are tensors. One that would suit no tensor is refused."""
    if isinstance(mask, Mapping):
        return {key: check_mask(item, f"{name}[{key!r}]") for key, item in mask.items()}
    return tuple([parse(entry, name) for entry in _entries(mask, name)]) or None


def _entries(mask: Mask, name: str) -> tuple[Any, ...]:
    """What follows the `...` in `x[..., *mask]`."""
    if isinstance(mask, int):
        raise TypeError(
            f"{name} cannot be the bare {describe(mask)}, which reads like jacrev's argnums; write "
            f"[{mask}] to keep that dim, ({mask},) to drop it, or argnums={mask} for an argument"
        )
    entries = () if mask is None else tuple(mask) if isinstance(mask, tuple) else (mask,)
    return entries[1:] if entries and entries[0] is ... else entries


def _label(path: pytree.Path, of: str) -> str:
    return f"'{pytree.dotted(path)}' of {of}" if path else of


def _children(node: Skeleton, mask: Mask, name: str, of: str) -> dict[Any, Skeleton]:
    """The children of `node` by key, field name or position, which must cover those of `mask`."""
    if isinstance(node, Registered):
        children = dict(zip(node.keys, node.children, strict=True))
    elif isinstance(node, dict):
        children = node
    elif isinstance(node, tuple | list):
        children = dict(zip(pytree.keys_of(node), node, strict=True))
    else:
        raise TypeError(
            f"{name} is a dict with keys {list(mask)}, but {of} has no keys; pass the mask itself"
        )
    for key in mask:
        if key not in children:
            raise ValueError(
                f"{name} has the key {key!r}, which {of} lacks; choose from {list(children)}"
            )
    return children
