"""Applying a mask to a tree: which positions of which leaves `leaf[..., *mask]` selects."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from functx._core import pytree
from functx._core.checks import describe
from functx._core.pytree import Registered, Skeleton, Tree
from functx._masked.positions import parse, positions_of

# None or `...`, booleans, indices, a slice, a range, a tuple of those, or a dict of masks.
Mask: TypeAlias = Any


class Choice(NamedTuple):
    """What a mask selects in one leaf of a tree."""

    at: int  # the leaf's index among all the leaves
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
    leaf_count: int  # of the whole tree

    def tree(self, values: Sequence[Any]) -> Tree:
        """The tree of the kept leaves, with one of `values` for each."""
        by_index: Any = {choice.at: x for choice, x in zip(self.choices, values, strict=True)}
        return pytree.unflatten(self.skeleton, by_index)


def choose(tree: Tree, mask: Mask, name: str = "mask", of: str = "the output") -> Chosen:
    """Find what `mask` selects in `tree`. Errors call the two `name` and `of`."""
    leaves, skeleton = pytree.flatten(tree)
    kept, masks = _by_leaf(skeleton, mask, name, of, ())
    choices = []
    for at, (leaf, path, own) in enumerate(zip(leaves, pytree.paths(skeleton), masks, strict=True)):
        if own is None:
            continue
        (parts, own_name), label = own, _label(path, of)
        if not isinstance(leaf, Tensor):
            fix = f"a dict as {own_name} drops the keys that it leaves out"
            if isinstance(leaf, float) or hasattr(leaf, "__array__"):
                fix = "convert it with torch.as_tensor"
            raise TypeError(f"{label} must be a tensor, got {describe(leaf)}; {fix}")
        positions = positions_of(leaf, parts, own_name, label) if parts else None
        choices.append(Choice(at, label, leaf, positions))
    return Chosen(choices, kept, len(leaves))


def _by_leaf(
    node: Skeleton, mask: Mask, name: str, of: str, path: pytree.Path
) -> tuple[Skeleton, list[tuple[tuple[Any, ...], str] | None]]:
    """What is kept of `node`, and each leaf's mask with its name, or None if it is dropped."""
    if not isinstance(mask, Mapping):
        return node, [(_parts(mask, name), name)] * len(pytree.paths(node))
    kept, masks = {}, []
    for key, child in _children(node, mask, name, _label(path, of)).items():
        if key in mask:
            kept[key], own = _by_leaf(child, mask[key], f"{name}[{key!r}]", of, (*path, key))
        else:
            own = [None] * len(pytree.paths(child))
        masks += own
    return kept, masks


def check_mask(mask: Mask, name: str = "mask") -> Mask:
    """An equal mask whose arrays are tensors. One that would suit no tensor is refused."""
    if isinstance(mask, Mapping):
        return {key: check_mask(item, f"{name}[{key!r}]") for key, item in mask.items()}
    return tuple([parse(part, name) for part in _parts(mask, name)]) or None


def _parts(mask: Mask, name: str) -> tuple[Any, ...]:
    """What follows the `...` in `x[..., *mask]`."""
    if isinstance(mask, int):
        raise TypeError(
            f"{name} cannot be the bare {describe(mask)}, which reads like jacrev's argnums; write "
            f"[{mask}] to keep that dim, ({mask},) to drop it, or argnums={mask} for an argument"
        )
    parts = () if mask is None else tuple(mask) if isinstance(mask, tuple) else (mask,)
    return parts[1:] if parts and parts[0] is ... else parts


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
