"""Reductions over the entries that share an id."""

from functx._segments.bincount import bincount
from functx._segments.reduce import segment_reduce, segment_softmax

__all__ = ["bincount", "segment_reduce", "segment_softmax"]
