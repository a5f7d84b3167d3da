"""Repeated values: `dedup`, `Dedup` and `unique`."""

from functx._dedup.transform import Dedup, dedup
from functx._dedup.unique import unique

__all__ = ["Dedup", "dedup", "unique"]
