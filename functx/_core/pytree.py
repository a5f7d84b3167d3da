"""What functx takes as a tree, and how one is taken apart and put together.

A tree's structure is kept as its *skeleton*: the same tree with each leaf replaced by its position.
Unlike a treespec that is plain data, so it pickles across versions of torch and optree, and the
compiler can read one that was made outside the compiled call.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import optree
import torch
from torch import Tensor, nn

from functx._torch.trees import torch_pytree

Tree: TypeAlias = Any
Skeleton: TypeAlias = Any
Path: TypeAlias = tuple[Any, ...]

_BUILTIN = (tuple, list, dict, OrderedDict, defaultdict, deque)

# optree sorts dict keys unless told otherwise. This tells it for functx's own namespace, for good:
# entering and leaving on each call would race between threads.
_NAMESPACE = "functx"
_INSERTION_ORDER = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_INSERTION_ORDER.__enter__()


class Registered:
    """In a skeleton, a container that was registered with torch, such as a `ModelOutput`.

    Pickles name this class and its attributes.
    """

    def __init__(self, kind: type, context: Any, keys: list[Any], children: list[Skeleton]) -> None:
        self.kind, self.context, self.keys, self.children = kind, context, keys, children

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Registered) and vars(self) == vars(other)


class Flat(NamedTuple):
    """A tree taken apart."""

    leaves: list[Any]
    skeleton: Skeleton


def flatten(tree: Tree) -> Flat:
    """The leaves of `tree` in insertion order, and its skeleton. `None` holds no leaf."""
    if isinstance(tree, Tensor):
        return Flat([tree], 0)
    if type(tree) is list and all(isinstance(x, Tensor) for x in tree):  # as arguments often are
        return Flat(list(tree), list(range(len(tree))))
    if type(tree) is dict and all(isinstance(x, Tensor) for x in tree.values()):  # and parameters
        return Flat(list(tree.values()), {key: at for at, key in enumerate(tree)})
    leaves: list[Any] = []
    return Flat(leaves, None if tree is None else _strip(tree, leaves))


def unflatten(skeleton: Skeleton, leaves: Sequence[Any]) -> Tree:
    """The inverse of `flatten`."""
    if isinstance(skeleton, int):
        return leaves[skeleton]
    if skeleton is None:
        return None
    if type(skeleton) is list:
        return [unflatten(child, leaves) for child in skeleton]
    if type(skeleton) is dict:
        return {key: unflatten(child, leaves) for key, child in skeleton.items()}

    def fill(node: Any) -> Any:
        if isinstance(node, Registered):
            rebuild = torch_pytree.SUPPORTED_NODES[node.kind].unflatten_fn
            return rebuild(unflatten(node.children, leaves), node.context)
        return None if node is None else leaves[node]

    return _map_builtin(fill, skeleton)


def tree_map(f: Callable[[Any], Any], tree: Tree) -> Tree:
    """`tree` with `f` applied to each leaf."""
    leaves, skeleton = flatten(tree)
    return unflatten(skeleton, [f(leaf) for leaf in leaves])


def paths(skeleton: Skeleton) -> list[Path]:
    """The keys, field names and positions that lead to each leaf."""
    if skeleton is None:
        return []
    if isinstance(skeleton, int):
        return [()]
    if isinstance(skeleton, Registered):
        keys, children = skeleton.keys, skeleton.children
    elif isinstance(skeleton, dict):
        keys, children = list(skeleton), list(skeleton.values())
    elif isinstance(skeleton, tuple | list | deque):
        keys, children = keys_of(skeleton), list(skeleton)
    else:
        level = optree.tree_flatten_one_level(skeleton, namespace=_NAMESPACE)
        keys, children = list(level.entries), level.children
    return [
        (key, *rest) for key, child in zip(keys, children, strict=True) for rest in paths(child)
    ]


def keys_of(sequence: Sequence[Any]) -> list[Any]:
    """The field names of a named tuple or of one of `torch.return_types`, or else positions."""
    return list(getattr(sequence, "__match_args__", range(len(sequence))))


def dotted(path: Path) -> str:
    """A path as `state_dict` would write it."""
    return ".".join([str(key) for key in path])


def leaf_name(name: str, skeleton: Skeleton, position: int) -> str:
    """How an error message refers to a leaf of the argument `name`."""
    path = paths(skeleton)[position]
    return f"leaf '{dotted(path)}' of {name}" if path else name


def _strip(tree: Tree, leaves: list[Any]) -> Skeleton:
    def visit(node: Any) -> Skeleton:
        if not isinstance(node, Tensor):
            if node is None:
                return None
            if type(node) in torch_pytree.SUPPORTED_NODES:
                return _strip_registered(node, leaves)
            if isinstance(node, Mapping | nn.ParameterDict):
                return _strip(dict(node.items()), leaves)
            if isinstance(node, nn.ParameterList):
                return _strip(list(node), leaves)
        leaves.append(node)
        return len(leaves) - 1

    return _map_builtin(visit, tree)


def _strip_registered(node: Any, leaves: list[Any]) -> Registered:
    rules = torch_pytree.SUPPORTED_NODES[type(node)]
    children, context = rules.flatten_fn(node)
    children = list(children)
    keys: list[Any] = list(range(len(children)))
    if rules.flatten_with_keys_fn is not None:
        entries = [entry for entry, _ in rules.flatten_with_keys_fn(node)[0]]
        keys = [getattr(e, "key", getattr(e, "name", at)) for at, e in enumerate(entries)]
    return Registered(type(node), context, keys, _strip(children, leaves))


def _map_builtin(f: Callable[[Any], Any], tree: Tree) -> Tree:
    """Map `f` over what Python's own containers hold, in insertion order."""
    if torch.compiler.is_compiling():
        return torch_pytree.tree_map(f, tree, is_leaf=_is_not_builtin)
    return optree.tree_map(f, tree, namespace=_NAMESPACE)


def _is_not_builtin(node: Any) -> bool:
    return type(node) not in _BUILTIN and not isinstance(node, tuple)
