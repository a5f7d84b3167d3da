"""Derivatives of a root that any solver has found.

`derivatives` has the mathematics, `systems` the three kinds of linear system, and `plainly` the
way to run the user's solvers on plain tensors while transforms are running.
"""

from functx._root.transform import custom_root

__all__ = ["custom_root"]
