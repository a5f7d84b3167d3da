"""The transforms that pass over a batch once. Each is a few lines over `SampleJacobian`."""

import math
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from functx._core.checks import describe
from functx._core.dtypes import accumulation_dtype
from functx._core.memory import check_fits
from functx._core.pytree import Tree
from functx._masked import Mask
from functx._per_sample.arguments.batch import as_batch
from functx._per_sample.arguments.outputs import Outputs
from functx._per_sample.arguments.request import Request
from functx._per_sample.dense import as_trees, matrices_of
from functx._per_sample.jacobian.sample_jacobian import add_clipped, concatenated
from functx._per_sample.sweep import Linearized, Sweep, per_sample


def per_sample_linearize(
    f: Callable[..., Any],
    /,
    mask: Mask = None,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    randomness: str = "error",
    progress: bool = False,
) -> Callable[..., Any]:
    """The outputs of `f` and their Jacobians, from one forward and one backward pass.

    Plain spelling: `vmap(f, (None, 0, ...))(params, *batch)`, masked, and a `SampleJacobian` that
    stands for `per_sample_jacrev(f, mask, flat=True)(params, *batch)`.

    Examples:
        >>> def f(params, x):
        ...     return (params["w"] @ x).sum()
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
        >>> outputs, J = per_sample_linearize(f)({"w": torch.ones(4, 2)}, x)
        >>> outputs, J.norms(), J.vjp([1.0, -4.0])["w"][0]
        (tensor([28.,  4.]), tensor([10.,  2.]), tensor([3., 0.]))

    Args:
        f: `f(params, *sample)` with one output tensor, or a module that takes a batch along dim 0.
        mask: The outputs to keep, as in `masked_jacrev`, or a function `mask(*sample)` that
            returns them.
        has_aux: `f` returns `(output, aux)`, and the result is `(outputs, jacobian, aux)`.
        chunk_size: How many samples to differentiate at once. The result holds all of them.
        randomness: What random operations in `f` do, as in `vmap`.
        progress: Show a bar that counts the chunks.

    Returns:
        A function of `(params, *batch, **named)` that gives the outputs `[B, *out]` and their
        `SampleJacobian`.

    Raises:
        ValueError: If the batch's lengths differ, `params` do not fit the module, BatchNorm or
            dropout is in training mode, or there are several outputs.
        TypeError: If a parameter is not a real floating-point tensor.
    """
    request = Request(
        "per_sample_linearize", f, mask, has_aux, chunk_size, randomness, progress
    ).checked()

    def linearize(sweep: Sweep, batch: Any, named: Any) -> Any:
        samples = as_batch(batch, named, sweep.problem.params)

        def keep(piece: Linearized) -> Linearized:
            size = piece.jacobian._nbytes // max(piece.values.shape[0], 1) * samples.size
            check_fits(
                size, sweep.problem.device, "these Jacobians", "pass fewer samples, or a mask"
            )
            return piece

        sweep.problem.held = sys.maxsize  # There is no telling how much work the factors will save.
        swept = sweep.map(keep, samples)
        outputs = swept.joined([piece.values for piece in swept.results])
        J = concatenated([piece.jacobian for piece in swept.results], swept.order)
        return (outputs, J, swept.joined_aux()) if has_aux else (outputs, J)

    return per_sample(request, linearize)


def per_sample_jacrev(
    f: Callable[..., Any],
    /,
    mask: Mask = None,
    *,
    flat: bool = False,
    has_aux: bool = False,
    chunk_size: int | None = None,
    randomness: str = "error",
    progress: bool = False,
) -> Callable[..., Any]:
    """The Jacobian of `f` with respect to its parameters, for each sample of a batch.

    Plain spelling: `vmap(masked_jacrev(f, mask), (None, 0, ...))(params, *batch)`. For a complex
    output it is `J(real) + 1j * J(imag)`.

    Examples:
        >>> from functx import params_of
        >>> model = torch.nn.Linear(4, 3)
        >>> x, labels = torch.randn(100, 4), torch.randint(3, (100,))
        >>> per_sample_jacrev(model)(params_of(model), x)["weight"].shape
        torch.Size([100, 3, 3, 4])
        >>> logits = lambda params, x, label: torch.func.functional_call(model, params, x)
        >>> own_logit = per_sample_jacrev(logits, lambda x, label: label, flat=True)
        >>> own_logit(params_of(model), x, labels).shape
        torch.Size([100, 15])

    Args:
        f: `f(params, *sample)`, or a module that takes a batch along dim 0.
        mask: The outputs to keep, as in `masked_jacrev`, or a function `mask(*sample)` that
            returns them.
        flat: Return one tensor `[B, *out, P]`, which `unravel(J, params)` turns into the tree.
        has_aux: `f` returns `(output, aux)`, and the result is `(jacobian, aux)`.
        chunk_size: How many samples to differentiate at once. By default all.
        randomness: What random operations in `f` do, as in `vmap`.
        progress: Show a bar that counts the chunks.

    Returns:
        A function of `(params, *batch, **named)`.

    Raises:
        ValueError: If the batch's lengths differ, `params` do not fit the module, BatchNorm or
            dropout is in training mode, or the result is larger than the machine's memory.
        TypeError: If a parameter is not a real floating-point tensor.
    """
    name = "per_sample_jacrev(flat=True)" if flat else "per_sample_jacrev"
    request = Request(
        name, f, mask, has_aux, chunk_size, randomness, progress, one_output=flat
    ).checked()

    def jacobians(sweep: Sweep, batch: Any, named: Any) -> Any:
        samples = as_batch(batch, named, sweep.problem.params)

        def check(outputs: Outputs) -> None:
            shape = [samples.size, outputs.rows, sum(sweep.problem.layout.sizes)]
            fix = "use ntk, per_sample_norms or per_sample_linearize, which do not build it"
            sweep.problem.check_fits(shape, outputs, samples, "the Jacobian", fix)

        sweep.problem.check = check
        matrices, swept = matrices_of(sweep, samples, flat)
        if flat:
            result = matrices[0].reshape(
                samples.size, *swept.outputs.shape, sum(sweep.problem.layout.sizes)
            )
        else:
            result = as_trees(matrices, sweep, swept)
        return (result, swept.joined_aux()) if has_aux else result

    return per_sample(request, jacobians)


def per_sample_norms(
    f: Callable[..., Any],
    /,
    mask: Mask = None,
    *,
    chunk_size: int | None = None,
    randomness: str = "error",
    progress: bool = False,
) -> Callable[..., Tensor]:
    """The norm of each sample's gradient, for each output, without building the gradients.

    Plain spelling: `per_sample_jacrev(f, mask, flat=True)(params, *batch).norm(dim=-1)`.

    Examples:
        >>> def f(params, x):
        ...     return (params["w"] @ x).sum()
        >>> per_sample_norms(f)({"w": torch.ones(4, 2)}, torch.tensor([[3.0, 4.0], [0.0, 1.0]]))
        tensor([10.,  2.])

    Args:
        f: `f(params, *sample)` with one output tensor, or a module that takes a batch along dim 0.
        mask: The outputs to keep, as in `masked_jacrev`, or a function `mask(*sample)` that
            returns them.
        chunk_size: How many samples to differentiate at once. By default all.
        randomness: What random operations in `f` do, as in `vmap`.
        progress: Show a bar that counts the chunks.

    Returns:
        A function of `(params, *batch, **named)` that gives `[B, *out]`.

    Raises:
        ValueError: If the batch's lengths differ, `params` do not fit the module, BatchNorm or
            dropout is in training mode, or there are several outputs.
        TypeError: If a parameter is not a real floating-point tensor.
    """
    options = mask, False, chunk_size, randomness, progress
    request = Request("per_sample_norms", f, *options, reduces=True).checked()

    def norms(sweep: Sweep, batch: Any, named: Any) -> Tensor:
        swept = sweep.map(
            lambda piece: piece.jacobian.norms(), as_batch(batch, named, sweep.problem.params)
        )
        return swept.joined(swept.results)

    return per_sample(request, norms)


class Clipped(NamedTuple):
    """What `clipped_grad` gives.

    Examples:
        >>> clipped_grad(torch.dot, 1.0)(torch.ones(2), torch.tensor([[3.0, 4.0]]))
        Clipped(grads=tensor([0.6000, 0.8000]), losses=tensor([7.]), norms=tensor([5.]))

    Attributes:
        grads: The sum of the clipped gradients, as a tree like `params` in at least float32.
        losses: The loss of each sample, `[B]`.
        norms: The norm of each sample's gradient before clipping, `[B]`, in at least float32.
    """

    grads: Tree
    losses: Tensor
    norms: Tensor


def clipped_grad(
    f: Callable[..., Any],
    /,
    max_norm: float,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    randomness: str = "error",
    progress: bool = False,
) -> Callable[..., Any]:
    """The sum of the samples' gradients, each scaled to a norm of at most `max_norm`.

    Plain spelling: `unravel(J.renorm(2, 0, max_norm).sum(0), params)`, where `J` is
    `per_sample_jacrev(f, flat=True)(params, *batch)`. The norms and the sum come from one forward
    pass, so the bound holds under dropout and autocast. A sample whose norm is not finite adds
    nothing. Noise and privacy accounting are the caller's.

    Examples:
        >>> def loss(params, x):
        ...     return params["w"] @ x
        >>> x = torch.tensor([[3.0, 4.0], [0.5, 0.0]])
        >>> grads, losses, norms = clipped_grad(loss, 1.0)({"w": torch.ones(2)}, x)
        >>> grads, norms
        ({'w': tensor([1.1000, 0.8000])}, tensor([5.0000, 0.5000]))

    Args:
        f: `f(params, *sample)`, or a module that takes a batch along dim 0. It returns a scalar
            loss, or a mapping whose entry `"loss"` is that, as a Hugging Face model does.
        max_norm: The largest 2-norm, over all of `params`, that one sample may add.
        has_aux: `f` returns `(loss, aux)`, and the result is `(clipped, aux)`.
        chunk_size: How many samples to differentiate at once. By default all.
        randomness: What random operations in `f` do, as in `vmap`. Dropout needs `"different"`.
        progress: Show a bar that counts the chunks.

    Returns:
        A function of `(params, *batch, **named)` that gives `Clipped(grads, losses, norms)`.

    Raises:
        ValueError: If `max_norm` is not positive and finite, the loss is not a real scalar, the
            batch's lengths differ, `params` do not fit the module, or BatchNorm or dropout is in
            training mode.
        TypeError: If a parameter is not a real floating-point tensor.
    """
    options = None, has_aux, chunk_size, randomness, progress
    request = Request("clipped_grad", f, *options, of_loss=True, reduces=True).checked()
    limit = _as_max_norm(max_norm)

    def clipped(sweep: Sweep, batch: Any, named: Any) -> Any:
        sums: list[Tensor | None] = [None] * len(sweep.problem.params.leaves)

        def add(piece: Linearized) -> tuple[Tensor, Tensor]:
            return piece.values, add_clipped(piece.jacobian, limit, sums)

        swept = sweep.map(add, as_batch(batch, named, sweep.problem.params))
        dtypes = [accumulation_dtype(dtype) for dtype in sweep.problem.layout.dtypes]
        losses, norms = [swept.joined(parts) for parts in zip(*swept.results, strict=True)]
        result = Clipped(
            sweep.problem.layout.tree(sums, dtypes, sweep.problem.device), losses, norms
        )
        return (result, swept.joined_aux()) if has_aux else result

    return per_sample(request, clipped)


def _as_max_norm(value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"max_norm must be a number, got {describe(value)}")
    if not 0 < float(value) < math.inf:
        raise ValueError(
            f"max_norm must be positive and finite, got {value}; for a sum without clipping, take "
            "an ordinary gradient"
        )
    return float(value)
