"""Bins and segments, forward and backward, against PyTorch Geometric and JAX."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.bench_segments import with_gradient
from benchmarks.peers.contest import (
    COMPILED,
    FUNCTX,
    JAX,
    Entries,
    Entry,
    compiled,
    contest,
    jitted,
)
from functx import bincount, segment_reduce, segment_softmax


def in_geometric(reduce: str, count: int) -> Callable:
    from torch_geometric.utils import scatter, softmax

    if reduce == "softmax":
        return lambda x, ids: softmax(x, ids, num_nodes=count)
    return lambda x, ids: scatter(x, ids, 0, count, reduce)


def in_jax(reduce: str, count: int) -> Callable:
    import jax
    import jax.numpy as jnp
    from jax.ops import segment_max, segment_sum

    def mean(x, ids, count):
        sizes = jnp.bincount(ids, length=count).clip(1)
        return segment_sum(x, ids, count) / sizes[:, None]

    def softmax(x, ids, count):
        weights = jnp.exp(x - segment_max(jax.lax.stop_gradient(x), ids, count)[ids])
        return weights / segment_sum(weights, ids, count)[ids]

    f = {"sum": segment_sum, "max": segment_max, "mean": mean, "softmax": softmax}[reduce]

    def with_gradient(x, ids, cotangent):
        y, pull_back = jax.vjp(lambda x: f(x, ids, count), x)
        return y, *pull_back(cotangent)

    return with_gradient


def entries(ours: Callable, reduce: str, x: Tensor, count: int) -> Entries:
    # Unsorted, and with no segment empty, since each library fills those in its own way.
    ids = torch.randint(count, (len(x),))
    ids[torch.randperm(len(x))[:count]] = torch.arange(count)
    cotangent = torch.randn_like(ours(x, ids))

    def enter(f):
        return Entry(with_gradient(lambda x: f(x, ids), x, cotangent))

    return {
        FUNCTX: lambda: enter(ours),
        COMPILED: lambda: compiled(ours, enter),
        "PyTorch Geometric": lambda: enter(in_geometric(reduce, count)),
        "PyTorch Geometric, compiled": lambda: compiled(in_geometric(reduce, count), enter),
        JAX: lambda: jitted(in_jax(reduce, count), x, ids, cotangent),
    }


def reduction(reduce: str, x: Tensor, count: int) -> Entries:
    return entries(lambda x, ids: segment_reduce(x, ids, reduce, count), reduce, x, count)


@contest("`bincount`: 4M weights, 1,000 bins")
def weighted_bincount() -> Entries:
    weights = torch.randn(4_000_000)
    return entries(lambda x, ids: bincount(ids, x, length=1000), "sum", weights, 1000)


@contest("Max: 4M values, 1,000 segments")
def segment_max() -> Entries:
    return reduction("max", torch.randn(4_000_000), 1000)


@contest("Sum: 200k rows of 64, 20k segments")
def segment_sum_rows() -> Entries:
    return reduction("sum", torch.randn(200_000, 64), 20_000)


@contest("Mean of the same")
def segment_mean_rows() -> Entries:
    return reduction("mean", torch.randn(200_000, 64), 20_000)


@contest("Max of the same")
def segment_max_rows() -> Entries:
    return reduction("max", torch.randn(200_000, 64), 20_000)


@contest("Softmax: 500k rows of 8, 50k segments")
def segment_softmax_rows() -> Entries:
    logits = torch.randn(500_000, 8)
    return entries(lambda x, ids: segment_softmax(x, ids, 50_000), "softmax", logits, 50_000)
