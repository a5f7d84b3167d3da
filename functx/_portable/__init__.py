"""Stand-ins for the operators of torch that a transform cannot run, or gets wrong."""

from functx._portable import operators, special
from functx._portable.applying import is_ordinary
from functx._portable.mode import PortableKernels, seeing_hidden_calls, transformable
from functx._portable.operators.indexing import Views
from functx._portable.operators.refusals import UNINITIALIZED
from functx._portable.rules import BODIES
from functx._portable.special.edges import zero_norm_enters, zero_norm_leaves

__all__ = [
    "BODIES",
    "UNINITIALIZED",
    "PortableKernels",
    "Views",
    "is_ordinary",
    "operators",
    "seeing_hidden_calls",
    "special",
    "transformable",
    "zero_norm_enters",
    "zero_norm_leaves",
]
