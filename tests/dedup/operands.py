"""How much data each operator works on, which shows the path that a search took."""

from collections import Counter
from contextlib import contextmanager

from torch import Tensor

from functx._torch.intercepting import intercepting
from functx._torch.operators import name_of


@contextmanager
def largest_operands():
    """For each operator that computes, the most rows that its result had in the block."""
    sizes = Counter()

    def run(op, args, kwargs):
        result = op(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        if isinstance(first, Tensor) and first.ndim and not op.is_view:
            sizes[name_of(op)] = max(sizes[name_of(op)], len(first))
        return result

    with intercepting(run):
        yield sizes


@contextmanager
def operator_counts():
    """How often each operator ran in the block."""
    counts = Counter()

    def run(op, args, kwargs):
        counts[name_of(op)] += 1
        return op(*args, **kwargs)

    with intercepting(run):
        yield counts
