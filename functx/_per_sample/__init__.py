"""Per-sample Jacobians: `routes` gives a batch's `SampleJacobian`s, and the transforms use them."""

from functx._per_sample.jacobian import SampleJacobian
from functx._per_sample.kernel import ntk
from functx._per_sample.transforms import (
    Clipped,
    clipped_grad,
    per_sample_jacrev,
    per_sample_linearize,
    per_sample_norms,
)

__all__ = [
    "Clipped",
    "SampleJacobian",
    "clipped_grad",
    "ntk",
    "per_sample_jacrev",
    "per_sample_linearize",
    "per_sample_norms",
]
