"""Ravel and unravel."""

import torch
from optree.integrations.torch import tree_ravel

from benchmarks.harness import Work, case
from functx import ravel_pytree


@case("Ravel and unravel: 200 leaves of 32×32", target=1.2)
def ravel(scale: int) -> Work:
    # The keys are sorted, so that optree's order is the same.
    tree = {f"layer{i:05}": torch.randn(32, 32) for i in range(200 * scale)}

    def round_trip(flatten):
        flat, restore = flatten(tree)
        return flat, restore(flat)

    return Work(
        lambda: round_trip(ravel_pytree), {"optree's `tree_ravel`": lambda: round_trip(tree_ravel)}
    )
