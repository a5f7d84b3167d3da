"""Finding a pattern by watching one forward and one backward pass.

Every element of every tensor gets a *label*: `FIXED` if it is the same at all points, `VARYING`
if it follows the inputs, or a *live* label if it follows the seed of the backward pass. A live
label stands for a set of outputs. The sets that reach the inputs are the columns of the pattern.
"""

from functx._sparse.detection.passes import detect

__all__ = ["detect"]
