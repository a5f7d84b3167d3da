"""Per-sample Jacobians, their norms and their kernel."""

from functx._per_sample.transformable import transformable

__all__ = ["transformable"]
