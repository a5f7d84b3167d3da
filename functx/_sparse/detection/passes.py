"""Running the forward and the backward pass of a detection, and reading the pattern off."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.func import debug_unwrap

from functx._core.modes import outside_inference_mode
from functx._portable import transformable
from functx._sparse.detection.borders import (
    custom_backwards_checked,
    is_unexplained,
    watching_calls,
)
from functx._sparse.detection.graph import VARYING
from functx._sparse.detection.tracer import Tracer
from functx._sparse.plan import uneven
from functx._sparse.problem import Problem, backward
from functx._sparse.setting import TooDenseError, check_entries, plain_tensors
from functx._torch.intercepting import unwatched
from functx._torch.running import in_transform
from functx._torch.settings import eager_stance
from functx._torch.wrappers import whole_batch


def detect(problem: Problem, hessian: bool) -> tuple[csr_array, list[str]]:
    """The pattern of the problem's Jacobian or Hessian, and what had to count as dense."""
    tracer = Tracer()
    found: list[csr_array] = []

    def trace(x: Tensor) -> Tensor:
        found.append(_pattern(tracer, problem, x, hessian))
        return x

    # torch.func wraps what is needed there. Elsewhere plain autograd takes more kinds of Function.
    wrapped = in_transform() or torch.is_inference_mode_enabled()
    try:
        with eager_stance(), unwatched(), outside_inference_mode():
            x = _one_point(problem.x)
            if wrapped:
                torch.func.vjp(trace, x)
            else:
                with torch.enable_grad():
                    trace(x.requires_grad_())
    except TooDenseError as error:
        raise ValueError("; ".join([str(error), *tracer.notes])) from None
    (pattern,) = found
    return pattern + pattern.T if hessian else pattern, list(tracer.notes)


def _one_point(x: Tensor) -> Tensor:
    """A plain copy of `x`. Under `vmap` one example will do, as the pattern holds for all."""
    if x.is_meta:
        raise ValueError("a pattern cannot be detected on the meta device; pass one as pattern")
    with plain_tensors():
        batch = whole_batch(x)
        return batch.flatten()[: len(x)].clone() if batch.numel() else batch.new_zeros(len(x))


def _pattern(tracer: Tracer, problem: Problem, x: Tensor, hessian: bool) -> csr_array:
    with plain_tensors():
        tracer.shadows.write(debug_unwrap(x), torch.tensor(VARYING), "the input")

    @transformable  # Outermost, so that `watching_calls` sees each call before it is mended.
    def forward() -> Tensor:
        with tracer.watching(), watching_calls(tracer):
            return (problem.gradient(x) if hessian else problem.outputs(x))[0]

    y = forward()
    shape = (len(y), len(x))
    if not tracer.all_dense:
        with plain_tensors():
            seed = uneven(len(y), y.device).to(y.dtype)
            tracer.shadows.write(seed, tracer.graph.seed(len(y)), "the seed")
        with custom_backwards_checked(tracer, y.grad_fn), tracer.watching(), watching_calls(tracer):
            gradient = backward(y, x, seed, create_graph=False)
        with plain_tensors():
            gradient = whole_batch(gradient)
            if tracer.escapes or is_unexplained(tracer, gradient):
                tracer.give_up("a hook or an inner backward pass leaves torch")
            if not tracer.all_dense:
                labels = tracer.shadows.read(gradient)
                labels = tracer.graph.union_over(labels, range(labels.ndim - 1))
                return tracer.graph.sets(labels.flatten()).T.tocsr()
    check_entries(shape[0] * shape[1])
    return csr_array(np.ones(shape, bool))
