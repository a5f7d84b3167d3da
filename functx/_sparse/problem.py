"""A call of the user's function, seen as a map from one vector to another."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from functx._core import pytree
from functx._core.arguments import FlatFunction
from functx._core.checks import as_tensor, describe
from functx._sparse.fingerprint import Fingerprint
from functx._torch.calls import Calls
from functx._torch.wrappers import storage_id
from functx._trees import ravel_pytree

_AS_STRIDED = (torch.as_strided, Tensor.as_strided, Tensor.as_strided_)


class Options(NamedTuple):
    """What is the same in each call of `sparse_jacobian(f, ...)` or `sparse_hessian(f, ...)`."""

    purpose: str  # "jacobian" or "hessian"
    chunk_size: int | None
    check: bool
    once: bool  # whether each pattern serves only one call
    family: Any  # the same for functions that are likely to run the same operations


class Problem:
    """`f` as a function of its differentiated arguments, ravelled into the vector `x`.

    Attributes:
        x: `[n]`, the point.
        dtypes: The types of the leaves of the inputs, and of the outputs once `f` has run.
        with_aux: Pairs a result with the aux that holds the given tensors, if `f` has one.
        fingerprint: If set, it is taken of the next run of `f`.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        argnums: Sequence[int],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        has_aux: bool,
    ) -> None:
        self._flat = flat = FlatFunction(f, args, kwargs, argnums, has_aux)
        self.with_aux = flat.with_aux
        self.dtypes: list[torch.dtype] = []
        for at in flat.positions:
            self.dtypes += _real_dtypes(args[at], f"argument {at}", "leave it out of argnums")
        self.fingerprint: Fingerprint | None = None
        self._restore = None
        if len(flat.leaves) == 1 and isinstance(flat.leaves[0], Tensor):
            self.x = flat.leaves[0].flatten()  # Ravelling would show in a small problem's time.
        else:
            self.x, self._restore = ravel_pytree(flat.leaves)

    def outputs(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The ravelled outputs `[m]` of `f` at `x`, and the tensors of its aux."""
        y, aux = self._output(x)
        return y.flatten(), aux

    def gradient(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The gradient `[n]` of `f` at a tracked `x`, by plain autograd, and its aux."""
        y, aux = self.scalar(x)
        return backward(y, x, torch.ones_like(y), create_graph=True), aux

    def scalar(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The one number that `f` returns at `x`, and the tensors of its aux."""
        y, aux = self._output(x)
        if y.numel() != 1:
            raise ValueError(
                f"f must return one number to have a Hessian, got {y.numel()}; sum them, or "
                "return the others with has_aux=True"
            )
        return _shaped(y, ()), aux

    def _output(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The result of `f` as one tensor, of any shape, and the tensors of its aux."""
        restore = self._restore
        views = [_shaped(x, self._flat.leaves[0].shape)] if restore is None else restore(x)
        # Copies, so that f may write into its arguments, which views of x would forbid.
        copies = [view.clone() for view in views]
        run = self.fingerprint.taken_of(self._flat) if self.fingerprint else self._flat
        with _refusing_assumed_strides(self._flat.leaves, copies):
            result, aux = run(copies)
        self.dtypes = self.dtypes + _real_dtypes(result, "the output of f", "use has_aux=True")
        return (result if isinstance(result, Tensor) else ravel_pytree(result)[0]), aux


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


def _refusing_assumed_strides(
    leaves: list[Any], copies: list[Tensor]
) -> AbstractContextManager[Any]:
    """Let `as_strided` raise rather than misread the contiguous copy of a leaf that is a slice.

    Only a function mode can tell fixed positions from those that `f` took from the copy itself.
    """
    if torch.compiler.is_compiling():
        return nullcontext()
    was_contiguous = {
        storage_id(copy): leaf.is_contiguous()
        for leaf, copy in zip(leaves, copies, strict=True)
        if isinstance(leaf, Tensor) and (leaf.storage_offset() or not leaf.is_contiguous())
    }

    def call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in (Tensor.stride, Tensor.storage_offset):  # Then `f` assumes nothing.
            was_contiguous.pop(storage_id(args[0]), None)
        elif func in _AS_STRIDED:
            storage = storage_id(args[0] if args else kwargs["input"])
            offset = args[3] if len(args) > 3 else kwargs.get("storage_offset")
            if storage in was_contiguous and not (was_contiguous[storage] and offset is None):
                raise ValueError(
                    "f calls as_strided on an argument that is a slice or is not contiguous, "
                    "but gets a copy; pass a contiguous clone, and count from its start"
                )
        return func(*args, **kwargs)

    return Calls(call) if was_contiguous else nullcontext()


def _shaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Even a view that changes nothing is a step in every backward pass."""
    return x if x.shape == shape else x.view(shape)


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
