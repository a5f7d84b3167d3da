"""`custom_root`: its arguments, the call of the solver, and the choice of a linear system."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from functx._core import pytree
from functx._core.arguments import split_tensors
from functx._core.checks import as_tensor, check_callable, describe, named_after
from functx._core.devices import device_of, product_eps
from functx._core.dtypes import accumulation_dtype
from functx._core.eager import uncompiled
from functx._core.modes import is_autocast
from functx._core.pytree import Tree
from functx._portable import transformable
from functx._root import systems
from functx._root.accuracy import DEFAULT_ATOL, Tolerance
from functx._root.derivatives import with_derivatives
from functx._root.plainly import BATCHED_CLOSURE, Closure, for_each_example
from functx._sparse import Sparsity, sparse_jacobian
from functx._torch.running import in_forward_ad, in_transform
from functx._torch.wrappers import batch_levels, derivatives_of
from functx._trees import ravel_pytree


def custom_root(
    residual: Callable[..., Tree],
    solver: Callable[..., Tree],
    /,
    *,
    pattern: Any = None,
    solve: Callable[..., Any] | None = None,
    rtol: float = 1e-3,
    atol: float = DEFAULT_ATOL,
) -> Callable[..., Tree]:
    """Give the root that `solver` finds its derivatives, by the implicit function theorem.

    Plain spelling: Newton's method on `residual`, unrolled until it has converged.

    Examples:
        >>> cube_root = custom_root(lambda x, a: x**3 - a, lambda x0, a: a.item() ** (1 / 3))
        >>> torch.func.grad(cube_root, argnums=1)(torch.tensor(1.0), torch.tensor(8.0))
        tensor(0.0833)

    Args:
        residual: `residual(x, *args)`, a tree of real tensors with as many numbers as the tree `x`.
        solver: `solver(x0, *args)` returns an `x` at which the residual is zero, in tensors, NumPy
            arrays or numbers. It may be any Python: it gets detached plain tensors, once for each
            example of a `vmap`.
        pattern: That of the Jacobian of `residual` in `x`, to make the linear systems sparse.
        solve: `solve(matvec, b)` returns the flat `v` with `matvec(v) == b`, to make the linear
            systems matrix-free. `matvec` multiplies by the Jacobian or by its transpose.
        rtol: When a derivative is taken, a Newton step from the result may change each unknown by
            this share of its size, and `matvec(v)` may miss `b` by this share of its norm. It
            counts as at least four roundings of the type of `x`.
        atol: A further change that is harmless. The default serves only for an unknown that is
            zero to the residual. With `float("inf")` nothing is checked.

    Returns:
        A function of `(x0, *args)` that returns the solver's `x`. It has derivatives for `args` and
        for the tensors that `residual` closes over, and none for `x0`.

    Raises:
        ValueError: If the residual's size is not that of `x`, if `vmap` batches a tensor that is
            not in `args`, or, when a derivative is taken, if the result is no root or `solve`
            has not converged.
        torch.linalg.LinAlgError: When a derivative is taken, if the Jacobian is singular.
    """
    check_callable(residual, "custom_root")
    for name, f in [("solver", solver)] + [("solve", solve)] * (solve is not None):
        if not callable(f):
            raise TypeError(f"{name} must be a function, got {describe(f)}")
    if pattern is not None and solve is not None:
        raise ValueError(
            "got both pattern and solve; pass pattern for a sparse direct solver, or solve for "
            "your own matrix-free one"
        )
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not isinstance(tolerance, Real):
            raise TypeError(f"{name} must be a number, got {describe(tolerance)}")
        if not float(tolerance) >= 0:
            raise ValueError(f"{name} must be at least 0, got {tolerance}")
    if not (pattern is None or isinstance(pattern, Sparsity)):
        pattern = uncompiled(Sparsity)(pattern)

    def linear_system(call: _Call, root: _Root, r: Tensor) -> systems.System:
        x, constant = root.x, partial(root.residual, tensors=call.constants)
        tolerance, checks = Tolerance(max(rtol, 4 * root.eps()), atol, root.eps()), atol < math.inf
        if solve is not None:
            eps, limit = root.eps_of_products(), tolerance.rtol if checks else None
            inverse = systems.matrix_free(
                solve, root.residual, x, call.constants, call.closure, eps, limit
            )
        elif pattern is not None:
            inverse = systems.sparse(sparse_jacobian(constant, pattern)(x).detach())
        else:
            inverse = systems.dense(constant, x)
        evidence = [x, r.detach(), constant(x + tolerance.nudge(x)).detach()] if checks else []
        return systems.System(inverse, evidence, tolerance)

    def differentiable(x0: Tree, args: tuple[Any, ...]) -> Tree:
        call = _Call(residual, x0, args)
        if not (torch.is_grad_enabled() or in_transform() or in_forward_ad()):
            return call.solved(solver)
        call.rehearse()
        found = call.solved(solver)
        root = _Root(call, found)
        flat = partial(root.residual, tensors=call.tensors)
        with call.comparing_with_x0(found):
            r = flat(root.x)
        who = derivatives_of(r)
        if not (len(r) and any(who)):
            return found
        with torch.no_grad():
            system = linear_system(call, root, r)
        return root.tree(with_derivatives(flat, root.x, r, system, who))

    def root(x0: Tree, /, *args: Any, **kwargs: Any) -> Tree:
        if kwargs:  # Python's own error would name the solver.
            raise TypeError(f"custom_root takes no keywords; pass {', '.join(kwargs)} by position")
        return uncompiled(differentiable)(x0, args)

    return named_after(solver, root)


class _Call:
    """The arguments of one call, and the user's functions applied to them.

    Attributes:
        tensors: Those in `args`.
        constants: The same, detached.
        closure: What else `residual` reads, once it has been rehearsed.
    """

    def __init__(self, residual: Callable[..., Tree], x0: Tree, args: tuple[Any, ...]) -> None:
        self._residual = transformable(residual)
        self.tensors, self._join = split_tensors(args)
        self.constants = [x.detach() for x in self.tensors]
        self.closure = Closure()
        given = [*split_tensors(x0)[0], *self.tensors]
        dtypes = [x.dtype for x in given if x.is_floating_point()]
        self._dtype = reduce(torch.promote_types, dtypes) if dtypes else None
        self._device = device_of(given)
        self._starts, self._skeleton = self._leaves(x0, "x0")

    def residual(self, x: Tree, tensors: Sequence[Tensor]) -> Tensor:
        """The residual as a vector, with `tensors` in `args`."""
        r = ravel_pytree(self._residual(x, *self._join(tensors)))[0]
        size = sum(leaf.numel() for leaf in pytree.flatten(x).leaves)
        if len(r) != size:
            raise ValueError(
                f"residual returned {len(r)} numbers for an x of {size}, and a root needs as many "
                "equations as unknowns; for a minimum, let residual be the gradient of the loss"
            )
        if size and not r.is_floating_point():
            raise TypeError(f"residual must return real floating point, got {describe(r)}")
        return r

    def rehearse(self) -> None:
        """Run the residual at `x0`, to learn what it closes over before the solver meets that."""
        x0 = pytree.unflatten(self._skeleton, [x.clone() for x in self._starts])
        with torch.no_grad(), self.closure.noting():
            r = self.residual(x0, self.constants)
        if batch_levels(r).difference(*map(batch_levels, [*self._starts, *self.tensors])):
            raise ValueError(BATCHED_CLOSURE)

    def solved(self, solver: Callable[..., Tree]) -> Tree:
        """The solver's result, as constant tensors."""
        count, grad_mode, skeletons = len(self._starts), torch.is_grad_enabled(), []

        def one_example(*tensors: Tensor) -> list[Tensor]:
            # Solvers write into their arguments, and may return a buffer that they use again.
            copies = [x.clone() for x in tensors]
            x0, args = pytree.unflatten(self._skeleton, copies[:count]), self._join(copies[count:])
            with self.closure.detached(grad_mode):
                found = solver(x0, *pytree.tree_map(_copy_of_array, args))
                leaves, skeleton = self._leaves(found, "the result of solver")
            skeletons.append(skeleton)
            return [leaf.clone() for leaf in leaves]

        leaves = for_each_example(one_example, *self._starts, *self.constants)
        return pytree.unflatten(skeletons[0], leaves)

    @contextmanager
    def comparing_with_x0(self, found: Tree) -> Iterator[None]:
        """If the residual fails at `found`, having run at `x0`, say how the two differ."""
        try:
            yield
        except Exception as error:
            x0 = pytree.unflatten(self._skeleton, self._starts)
            got, given = (pytree.tree_map(lambda x: list(x.shape), x) for x in (found, x0))
            if got != given:
                error.add_note(
                    f"custom_root ran residual on the solver's result, of shape {got!s:.200}, and "
                    f"x0 has shape {given!s:.200}; let solver return the root alone, shaped like x0"
                )
            raise

    def _leaves(self, tree: Tree, name: str) -> pytree.Flat:
        """`tree` in detached tensors. Arrays and numbers take the type of the call's tensors."""
        leaves, skeleton = pytree.flatten(tree)
        if not leaves:
            raise ValueError(f"{name} must hold at least one tensor, got {describe(tree)}")
        for at, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                leaf = as_tensor(leaf, pytree.leaf_name(name, skeleton, at), None, self._dtype)
                real = leaf.dtype if leaf.is_floating_point() else torch.get_default_dtype()
                leaf = leaf.to(self._device, None if leaf.is_complex() else self._dtype or real)
            if not leaf.is_floating_point():
                fix = "split it with torch.view_as_real" if leaf.is_complex() else "convert it"
                raise TypeError(
                    f"{pytree.leaf_name(name, skeleton, at)} must be real floating point, got "
                    f"{describe(leaf)}; {fix}"
                )
            leaves[at] = leaf.detach()
        return pytree.Flat(leaves, skeleton)


def _copy_of_array(leaf: Any) -> Any:
    numpy = sys.modules.get("numpy")
    return leaf.copy() if numpy and isinstance(leaf, numpy.ndarray) else leaf


class _Root:
    """The solver's result as the constant vector `x`, of at least float32."""

    def __init__(self, call: _Call, found: Tree) -> None:
        self._call, self._dtypes = call, [leaf.dtype for leaf in pytree.flatten(found).leaves]
        x, self._restore = ravel_pytree(found)
        self.x, self._dtype = x.to(accumulation_dtype(x.dtype)), x.dtype

    def tree(self, x: Tensor) -> Tree:
        """`x` in the shapes and types of the result. Unlike views, its leaves can be written to."""
        return pytree.tree_map(torch.clone, self._restore(x.to(self._dtype)))

    def residual(self, x: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        """The residual from vector to vector, with `tensors` in `args`."""
        return self._call.residual(self.tree(x), tensors).to(x.dtype)

    def eps(self) -> float:
        """The relative rounding of the result, which no solver can beat."""
        return max(torch.finfo(dtype).eps for dtype in self._dtypes)

    def eps_of_products(self) -> float:
        """The relative rounding in the residual's matrix products."""
        dtypes = self._dtypes + [torch.bfloat16] * is_autocast(self.x.device)
        return max(product_eps(dtype, self.x.device) for dtype in dtypes)
