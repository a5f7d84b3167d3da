"""A call of the user's function, seen as a map from one vector to another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from functx._core import pytree
from functx._core.checks import as_int, as_tensor, describe
from functx._trees import ravel_pytree

Argnums = int | tuple[int, ...]


def check_argnums(argnums: Argnums) -> tuple[int, ...]:
    """`argnums` as a tuple of ints."""
    listed = argnums if isinstance(argnums, tuple | list) else (argnums,)
    if not listed:
        raise ValueError("argnums is empty; give the position of at least one argument")
    return tuple([as_int(position, "argnums") for position in listed])


class Problem:
    """`f` as a function of its differentiated arguments, ravelled into the vector `x`.

    Attributes:
        x: `[n]`, the point.
        dtypes: The types of the leaves of the inputs, and of the outputs once `f` has run.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        argnums: tuple[int, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        has_aux: bool,
    ) -> None:
        self._f, self._args, self._kwargs, self._has_aux = f, args, kwargs, has_aux
        self._positions = _positions(argnums, len(args))
        self.dtypes: list[torch.dtype] = []
        for at in self._positions:
            self.dtypes += _real_dtypes(args[at], f"argument {at}", "leave it out of argnums")
        trees = [args[at] for at in self._positions]
        self._restore = None
        if len(trees) == 1 and isinstance(trees[0], Tensor):  # Ravelling shows in a small problem.
            self.x = trees[0].flatten()
        else:
            self.x, self._restore = ravel_pytree(trees)

    def outputs(self, x: Tensor) -> tuple[Tensor, Any]:
        """The ravelled outputs `[m]` of `f` at `x`, and its auxiliary result or `()`."""
        y, aux = self._output(x)
        return y.flatten(), aux

    def gradient(self, x: Tensor) -> tuple[Tensor, Any]:
        """The gradient `[n]` of `f` at an `x` that is being differentiated, and its aux."""
        if torch.compiler.is_compiling():
            return torch.func.grad(self._scalar, has_aux=True)(x)
        y, aux = self._scalar(x)  # `x` is tracked already, so this spares a level of wrappers.
        return backward(y, x, torch.ones_like(y), create_graph=True), aux

    def _scalar(self, x: Tensor) -> tuple[Tensor, Any]:
        y, aux = self._output(x)
        if y.numel() != 1:
            raise ValueError(
                f"f must return one number to have a Hessian, got {y.numel()}; sum them, or "
                "return the others with has_aux=True"
            )
        return _shaped(y, ()), aux

    def _output(self, x: Tensor) -> tuple[Tensor, Any]:
        """The result of `f` as one tensor, of any shape, and its aux."""
        result, aux = self._call(x)
        self.dtypes = self.dtypes + _real_dtypes(result, "the output of f", "use has_aux=True")
        return (result if isinstance(result, Tensor) else ravel_pytree(result)[0]), aux

    def _call(self, x: Tensor) -> tuple[Any, Any]:
        args = list(self._args)
        # Copies, so that f may write into its arguments, which views of x would forbid.
        if self._restore is None:
            trees = [_shaped(x, args[self._positions[0]].shape).clone()]
        else:
            trees = pytree.tree_map(torch.clone, self._restore(x))
        for at, tree in zip(self._positions, trees, strict=True):
            args[at] = tree
        result = self._f(*args, **self._kwargs)
        if not self._has_aux:
            return result, ()
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                f"with has_aux=True f must return a pair (output, aux), got {describe(result)}"
            )
        return result[0], result[1]


def backward(y: Tensor, x: Tensor, seed: Tensor, create_graph: bool) -> Tensor:
    """`seed` times the Jacobian of `y` with respect to `x`, on which it need not depend."""
    if y.requires_grad:
        # Given tensors, `grad` would run with any `TorchFunctionMode` off, that of detection too.
        start, end = get_gradient_edge(y), get_gradient_edge(x)
        (gradient,) = torch.autograd.grad(
            [start], [end], [seed], create_graph=create_graph, allow_unused=True
        )
        if gradient is not None:
            return gradient
    return torch.zeros_like(x)


def _shaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Even a view that changes nothing is a step in every backward pass."""
    return x if x.shape == shape else x.view(shape)


def _positions(argnums: tuple[int, ...], count: int) -> list[int]:
    if any(not -count <= at < count for at in argnums):
        raise IndexError(
            f"argnums={argnums} is out of range for {count} positional arguments; pass the "
            "arguments to differentiate by position"
        )
    positions = [at % count for at in argnums]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums={argnums} names an argument twice; name each once")
    return positions


def _real_dtypes(tree: Any, name: str, fix: str) -> list[torch.dtype]:
    if isinstance(tree, Tensor) and tree.is_floating_point():
        return [tree.dtype]
    leaves, skeleton = pytree.flatten(tree)
    if not leaves:
        raise ValueError(f"{name} must hold at least one tensor, got {describe(tree)}")
    dtypes = []
    for at, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            leaf = as_tensor(leaf, pytree.leaf_name(name, skeleton, at))
        if not leaf.is_floating_point():
            advice = "split it with torch.view_as_real" if leaf.is_complex() else fix
            raise TypeError(
                f"{pytree.leaf_name(name, skeleton, at)} must be real floating point, got "
                f"{describe(leaf)}; {advice}"
            )
        dtypes.append(leaf.dtype)
    return dtypes
