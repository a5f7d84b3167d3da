"""Per-sample Jacobians: a `Sweep` gives a batch's `SampleJacobian`s, for the transforms to use."""

from functx._per_sample.jacobian.sample_jacobian import SampleJacobian
from functx._per_sample.ntk.kernel import ntk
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
