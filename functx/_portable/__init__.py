"""Stand-ins for the operators of torch that a transform cannot run, or gets wrong."""

from functx._portable import operators
from functx._portable.mode import PortableKernels, transformable

__all__ = ["PortableKernels", "operators", "transformable"]
