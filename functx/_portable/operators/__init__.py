"""The rules, a file for each family of operators. Importing one fills the table in `rules.py`."""

from functx._portable.operators import (  # noqa: F401
    activations,
    attention,
    determinants,
    distances,
    eigenvalues,
    indexing,
    leaves,
    linear,
    lookups,
    losses,
    normalization,
    norms,
    polar,
    reading,
    recurrent,
    scans,
    shapes,
    solves,
)
