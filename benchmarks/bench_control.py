"""`cond` and `while_loop` against masks written by hand, and `scan` against the Python loop."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import grad

from benchmarks.harness import Work, case
from benchmarks.workloads import END, oscillators, trial_step
from functx import cond, scan, vmap, while_loop

COUNT, STEPS = 200, 256
BY_HAND = "masks by hand"


def rk45(oscillator: Tensor) -> Tensor:
    """`workloads.rk45`, with its `while` and its `if` spelled as functions."""
    damping = oscillator[2]

    def attempt(state: Tensor, time: Tensor, step: Tensor) -> tuple[Tensor, ...]:
        step = torch.minimum(step, END - time)
        proposal, error, next_step = trial_step(state, step, damping)
        return *cond(error <= 1, lambda: (proposal, time + step), lambda: (state, time)), next_step

    start = oscillator[:2], oscillator.new_zeros(()), oscillator.new_full((), 0.1)
    return while_loop(lambda state, time, step: time < END - 1e-9, attempt, start)[0]


def rk45_by_hand(batch: Tensor) -> Tensor:
    state, damping = batch.T[:2], batch[:, 2]
    time, step = torch.zeros_like(damping), torch.full_like(damping, 0.1)
    while (live := time < END - 1e-9).any():
        step = torch.where(live, torch.minimum(step, END - time), 0.1)  # 0 would give NaN slopes.
        proposal, error, next_step = trial_step(state, step, damping)
        accepted = live & (error <= 1)
        state = torch.where(accepted, proposal, state)
        time, step = torch.where(accepted, time + step, time), next_step
    return state.T


def of_total(f: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return grad(lambda x: f(x).sum())


def solving(name: str, mapper: Callable) -> None:
    def values(scale: int) -> Work:
        x = oscillators(COUNT * scale)
        return Work(lambda: mapper(rk45)(x), {BY_HAND: lambda: rk45_by_hand(x)})

    def gradient(scale: int) -> Work:
        x = oscillators(COUNT * scale)
        return Work(lambda: of_total(mapper(rk45))(x), {BY_HAND: lambda: of_total(rk45_by_hand)(x)})

    title = f"RK45 with adaptive steps, under {name}'s `vmap` of {COUNT} samples"
    values.__name__, gradient.__name__ = f"control_rk45_{name}", f"control_rk45_grad_{name}"
    case(title, target=0.4, scales=(1, 100))(values)
    case(f"The `grad` of {title}", target=0.6, scales=(1,))(gradient)


solving("functx", vmap)
solving("torch", torch.func.vmap)


def looped(f: Callable, carry: Tensor, xs: Tensor) -> tuple[Tensor, Tensor]:
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


@case(f"`scan` of {STEPS} steps of a recurrent cell of width 32", target=1 / 1.1, scales=(1,))
def control_scan(_: int) -> Work:
    weight, start, xs = torch.randn(32, 32) / 6, torch.zeros(8, 32), torch.randn(STEPS, 8, 32)

    def cell(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        h = (h @ weight + x).tanh()
        return h, h

    return Work(lambda: scan(cell, start, xs), {"the loop": lambda: looped(cell, start, xs)})


@case(
    f"`grad` of {STEPS} steps of a residual MLP 64-256-64 on 128 rows, with `checkpoint_every=16`",
    memory_target=1 / 5,
    scales=(1,),
)
def control_scan_checkpointed(_: int) -> Work:
    field = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64)).requires_grad_(False)
    start, spans = torch.randn(128, 64), torch.rand(STEPS) / STEPS

    def euler(h: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
        return h + span * field(h), h.mean()

    saving = of_total(lambda h: scan(euler, h, spans, checkpoint_every=16)[0])
    keeping = of_total(lambda h: looped(euler, h, spans)[0])
    return Work(lambda: saving(start), {"the loop": lambda: keeping(start)})
