"""Ravel and unravel, against optree and JAX."""

import torch
from torch import Tensor

from benchmarks.peers.contest import (
    COMPILED,
    FUNCTX,
    JAX,
    Entries,
    Entry,
    compiled,
    contest,
    to_jax,
    to_torch,
)
from functx import ravel_pytree


def round_trips(tree: dict[str, Tensor]) -> Entries:
    """The keys must be sorted, since the peers sort them."""

    def round_trip(ravel):
        flat, restore = ravel(tree)
        return flat, restore(flat)

    def with_optree():
        from optree.integrations.torch import tree_ravel

        return Entry(lambda: round_trip(tree_ravel))

    def with_jax():
        import jax
        from jax.flatten_util import ravel_pytree

        # Two programs: in one, XLA would hand the leaves straight back.
        arrays = to_jax(tree)
        ravel, restore = (
            jax.jit(lambda tree: ravel_pytree(tree)[0]),
            jax.jit(ravel_pytree(arrays)[1]),
        )

        def run():
            flat = ravel(arrays)
            return jax.block_until_ready((flat, restore(flat)))

        return Entry(run, to_torch, compiles=True)

    return {
        FUNCTX: lambda: Entry(lambda: round_trip(ravel_pytree)),
        COMPILED: lambda: compiled(lambda: round_trip(ravel_pytree), Entry),
        "optree": with_optree,
        JAX: with_jax,
    }


@contest("Ravel and unravel: 200 leaves of 32×32")
def ravel_many() -> Entries:
    return round_trips({f"layer{i:03}": torch.randn(32, 32) for i in range(200)})


@contest("Ravel and unravel: the 8 leaves of an MLP 4-32-32-32-1")
def ravel_few() -> Entries:
    tree = {}
    for at, shape in enumerate([(32, 4), (32, 32), (32, 32), (1, 32)]):
        tree |= {f"{at}.bias": torch.randn(shape[0]), f"{at}.weight": torch.randn(shape)}
    return round_trips(tree)
