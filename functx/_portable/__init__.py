"""Stand-ins for the operators of torch that a transform cannot run, or gets wrong."""

from functx._portable.portable import PortableKernels
from functx._portable.prelu import batchable_prelu
from functx._portable.transformable import transformable

__all__ = ["PortableKernels", "batchable_prelu", "transformable"]
