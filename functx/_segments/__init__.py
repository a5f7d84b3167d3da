"""Reductions over the entries that share an id."""

from functx._segments.bincount import bincount

__all__ = ["bincount"]
