"""An adaptive solver under `vmap`, against JAX."""

from collections.abc import Callable

import torch

from benchmarks.bench_control import COUNT, rk45
from benchmarks.peers.contest import FUNCTX, JAX, Entries, Entry, contest, jitted
from benchmarks.workloads import END, FIFTH, GAP, STAGES, oscillators
from functx import vmap


def rk45_in_jax(oscillator):
    import jax
    import jax.numpy as jnp

    def attempt(carry):
        state, time, step = carry
        step, slopes = jnp.minimum(step, END - time), []

        def increment(weights):
            return step * sum(w * slope for w, slope in zip(weights, slopes, strict=True) if w)

        for weights in ((), *STAGES):
            x, v = state + increment(weights)
            slopes.append(jnp.stack([v, oscillator[2] * (1 - x * x) * v - x]))
        error = jnp.linalg.norm(increment(GAP)) / 1e-3
        moved = state + increment(FIFTH), time + step
        state, time = jax.lax.cond(error <= 1, lambda: moved, lambda: (state, time))
        return state, time, step * jnp.clip(0.9 * error**-0.2, 0.2, 5.0)

    start = oscillator[:2], jnp.zeros(()), jnp.full((), 0.1)
    return jax.lax.while_loop(lambda carry: carry[1] < END - 1e-9, attempt, start)[0]


def entries(ours: Callable, theirs: Callable) -> Entries:
    x = oscillators(COUNT)

    def with_jax() -> Entry:
        import jax

        with jax.enable_x64():  # In float32 the two would accept different steps.
            entry = jitted(jax.vmap(theirs(jax)), x)
        return Entry(jax.enable_x64()(entry.run), entry.answer, compiles=True)

    return {FUNCTX: lambda: Entry(lambda: vmap(ours)(x)), JAX: with_jax}


@contest(f"RK45 with adaptive steps, {COUNT} samples")
def control_rk45() -> Entries:
    return entries(rk45, lambda _: rk45_in_jax)


@contest("Its gradient, which JAX has in forward mode only")
def control_rk45_grad() -> Entries:
    ours = torch.func.grad(lambda x: rk45(x).sum())
    return entries(ours, lambda jax: jax.jacfwd(lambda x: rk45_in_jax(x).sum()))
