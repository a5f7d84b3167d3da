"""Per-sample Jacobians, their norms and their kernel."""

from functx._per_sample.jacobian import per_sample_jacrev
from functx._per_sample.kernel import ntk
from functx._per_sample.norms import per_sample_norms

__all__ = ["ntk", "per_sample_jacrev", "per_sample_norms"]
