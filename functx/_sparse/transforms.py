"""The four transforms: their arguments, and the order of the three steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from functx._core import pytree
from functx._core.arguments import Argnums, check_argnums
from functx._core.checks import check_callable, named_after
from functx._core.chunking import check_chunk_size
from functx._core.eager import uncompiled, warned
from functx._core.modes import outside_inference_mode
from functx._effects.rehearsal import rehearse
from functx._portable import transformable
from functx._sparse.evaluation import evaluate
from functx._sparse.matrix import SparseMatrix
from functx._sparse.pattern import Sparsity
from functx._sparse.problem import Options, Problem
from functx._sparse.setting import plain_tensors, require_extra
from functx._torch.calls import tensors_in


def jacobian_sparsity(f: Callable[..., Any], /, argnums: Argnums = 0) -> Callable[..., Sparsity]:
    """Find which entries of the Jacobian can be nonzero, from the operations that `f` runs.

    Plain spelling: `jacrev(f)(x) != 0`, joined over every `x` that takes the same Python branches.
    Other arguments and closed-over tensors count as fixed, unless they are being differentiated.

    Examples:
        >>> jacobian_sparsity(lambda x: x[:-1] * x[1:])(torch.zeros(4)).to_dense().int()
        tensor([[1, 1, 0, 0],
                [0, 1, 1, 0],
                [0, 0, 1, 1]], dtype=torch.int32)

    Args:
        f: Returns a tree of real tensors.
        argnums: The positions of the arguments to differentiate, each a tree of real tensors.

    Returns:
        A function of `f`'s arguments that gives the coloured `Sparsity` of the `[m, n]` Jacobian,
        outputs by inputs, each in `ravel_pytree` order. It warns where it had to assume that an
        operation is dense.

    Raises:
        ValueError: If the pattern, or a step on the way to it, has over 50 million entries.
    """
    return _detector(f, argnums, "jacobian")


def hessian_sparsity(f: Callable[..., Any], /, argnums: Argnums = 0) -> Callable[..., Sparsity]:
    """Find which entries of the Hessian can be nonzero, from the operations that `f` runs.

    Plain spelling: `jacobian_sparsity(grad(f))`, with a colouring that uses symmetry.

    Examples:
        >>> hessian_sparsity(lambda x: (x[0] * x**2).sum())(torch.zeros(100))
        Sparsity(shape=(100, 100), nnz=298, num_colors=2)

    Args:
        f: Returns one number.
        argnums: The positions of the arguments to differentiate, each a tree of real tensors.

    Returns:
        A function of `f`'s arguments that gives the `Sparsity` of the `[n, n]` Hessian.

    Raises:
        ValueError: If the pattern, or a step on the way to it, has over 50 million entries.
    """
    return _detector(f, argnums, "hessian")


def sparse_jacobian(
    f: Callable[..., Any],
    /,
    pattern: Any = None,
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    check: bool = True,
) -> Callable[..., Any]:
    """The Jacobian as a `SparseMatrix`, from one product for each colour of its pattern.

    Plain spelling: `jacrev(f)(x).reshape(m, n)[pattern]`. If `f` gathers, treats elements apart and
    scatters, as on a mesh, it takes only one product for each row of an element.

    Examples:
        >>> sparse_jacobian(lambda x: x[:-1] * x[1:])(torch.tensor([1.0, 2.0, 3.0])).to_dense()
        tensor([[2., 1., 0.],
                [0., 3., 2.]])

    Args:
        f: Returns a tree of real tensors.
        pattern: A `Sparsity`, a boolean or sparse tensor, or a SciPy matrix, of shape `[m, n]`.
            With None it is detected on each call.
        argnums: The positions of the arguments to differentiate, each a tree of real tensors.
        has_aux: Whether `f` returns `(output, aux)`. The result is then `(matrix, aux)`.
        chunk_size: The most products to take at once.
        check: Whether to catch a pattern that misses entries. That takes an audit at first, and
            then one more product at most.

    Raises:
        ValueError: If the pattern has the wrong shape, or the check finds an entry missing.
    """
    return _evaluator(f, pattern, argnums, has_aux, chunk_size, check, "jacobian")


def sparse_hessian(
    f: Callable[..., Any],
    /,
    pattern: Any = None,
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    check: bool = True,
) -> Callable[..., Any]:
    """The Hessian as a `SparseMatrix`, using its symmetry to take fewer products.

    Plain spelling: `hessian(f)(x).reshape(n, n)[pattern]`. If `f` is a sum over elements, it takes
    only one product for each unknown of an element.

    Examples:
        >>> sparse_hessian(lambda x: (x**3).sum())(torch.tensor([1.0, 2.0])).values
        tensor([ 6., 12.])

    Args:
        f: Returns one number.
        pattern: A `Sparsity`, a boolean or sparse tensor, or a SciPy matrix, of shape `[n, n]`,
            with both triangles. With None it is detected on each call.
        argnums: The positions of the arguments to differentiate, each a tree of real tensors.
        has_aux: Whether `f` returns `(output, aux)`. The result is then `(matrix, aux)`.
        chunk_size: The most products to take at once.
        check: Whether to catch a pattern that misses entries, and a matrix that is not symmetric.
            That takes an audit at first, and then one more product at most.

    Raises:
        ValueError: If the pattern has the wrong shape, or the check finds an entry missing.
    """
    return _evaluator(f, pattern, argnums, has_aux, chunk_size, check, "hessian")


def _detector(f: Callable[..., Any], argnums: Argnums, purpose: str) -> Callable[..., Sparsity]:
    check_callable(f, f"{purpose}_sparsity")
    portable, positions = transformable(f), check_argnums(argnums)

    def detected(*args: Any, **kwargs: Any) -> Sparsity:
        problem = Problem(portable, positions, args, kwargs, False)
        return warned(*uncompiled(_detect)(problem, purpose))

    return named_after(f, detected)


def _evaluator(
    f: Callable[..., Any],
    pattern: Any,
    argnums: Argnums,
    has_aux: bool,
    chunk_size: int | None,
    check: bool,
    purpose: str,
) -> Callable[..., Any]:
    check_callable(f, f"sparse_{purpose}")
    portable, positions = transformable(f), check_argnums(argnums)
    # Closures of one function mostly run the same operations, and so do modules of one class.
    family = getattr(f, "__code__", type(f))
    options = Options(purpose, check_chunk_size(chunk_size), bool(check), pattern is None, family)
    if all(isinstance(i, int) for i in (pattern if isinstance(pattern, tuple) else [pattern])):
        raise TypeError(f"pattern must be a matrix, got {pattern}; write argnums={pattern}")
    if not (pattern is None or isinstance(pattern, Sparsity)):
        pattern = uncompiled(Sparsity._colored_for)(pattern, purpose)

    def traced(args: Any, kwargs: Any) -> Any:
        if check:  # for its audit
            points = tensors_in(pytree.flatten([args[at] for at in positions]).leaves)
            rehearse(lambda: evaluated(*args, **kwargs), free=points)
        return _matrix(portable, positions, args, kwargs, has_aux, pattern, options)[0]

    def evaluated(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and pattern is not None:
            for run in [traced]:  # A graph break inside a loop leaves the whole call uncompiled.
                result = run(args, kwargs)
            return result
        eagerly = uncompiled(_matrix)
        return warned(*eagerly(portable, positions, args, kwargs, has_aux, pattern, options))

    return named_after(f, evaluated)


def _matrix(
    f: Callable[..., Any],
    positions: Sequence[int],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    has_aux: bool,
    pattern: Sparsity | None,
    options: Options,
) -> tuple[Any, list[str]]:
    """The result of a call, and what to warn of."""
    problem = Problem(f, positions, args, kwargs, has_aux)
    pattern, notes = _detect(problem, options.purpose) if pattern is None else (pattern, [])
    with outside_inference_mode():
        values, aux = evaluate(problem, pattern, options)
    return problem.with_aux(SparseMatrix(values, pattern), aux), notes


def _detect(problem: Problem, purpose: str) -> tuple[Sparsity, list[str]]:
    require_extra()
    with plain_tensors():  # The import makes tensors, which must not belong to a transform.
        from functx._sparse.detection import detect

    found, notes = detect(problem, hessian=purpose == "hessian")
    return Sparsity._colored_for(found, purpose), notes
