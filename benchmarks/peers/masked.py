"""Masked Jacobians, against JAX."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import vmap

from benchmarks.bench_masked import decoder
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
from functx import masked_jacrev


def weights_of(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Each layer's `[in, out]` matrix and its bias, as JAX's models hold them."""
    return [(layer.weight.T, layer.bias) for layer in model if isinstance(layer, nn.Linear)]


def decode_in_jax(weights, z):
    import jax

    for matrix, bias in weights[:-1]:
        z = jax.nn.relu(z @ matrix + bias)
    return z @ weights[-1][0] + weights[-1][1]


def entries(ours: Callable, args: tuple, with_jax: Callable[[], Entry]) -> Entries:
    def enter(f):
        return Entry(lambda: f(*args))

    return {FUNCTX: lambda: enter(ours), COMPILED: lambda: compiled(ours, enter), JAX: with_jax}


@contest("170 of a decoder's 3,004 rows, 1,110 samples")
def masked_rows() -> Entries:
    model, z = decoder().requires_grad_(False), torch.randn(1110, 200)
    rows = torch.randperm(3004)[:170].sort().values

    def with_jax():
        import jax

        constant = rows.numpy()  # XLA may do whatever it can with a mask that it knows.
        jacobian = jax.jacrev(lambda weights, z: decode_in_jax(weights, z)[constant], 1)
        return jitted(jax.vmap(jacobian, (None, 0)), weights_of(model), z)

    return entries(vmap(masked_jacrev(model, rows)), (z,), with_jax)


@contest("170 rows of its own for each of 100 samples")
def masked_own_rows() -> Entries:
    model, z = decoder().requires_grad_(False), torch.randn(100, 200)
    rows = torch.randint(3004, (100, 170))

    def with_jax():
        import jax

        jacobian = jax.jacrev(lambda weights, z, rows: decode_in_jax(weights, z)[rows], 1)
        return jitted(jax.vmap(jacobian, (None, 0, 0)), weights_of(model), z, rows)

    return entries(vmap(lambda z, rows: masked_jacrev(model, rows)(z)), (z, rows), with_jax)
