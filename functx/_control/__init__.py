"""Branches and loops that keep the samples of a `vmap` together."""

from functx._control import operators  # noqa: F401
from functx._control.branches import cond
from functx._control.loops import while_loop
from functx._control.scans import scan

__all__ = ["cond", "scan", "while_loop"]
