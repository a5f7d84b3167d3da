"""`vmap` against the Python loop where torch's cannot run, and against torch's where it can."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad

from benchmarks import workloads
from benchmarks.harness import Work, case
from benchmarks.workloads import randn
from functx import params_of, vmap

COUNT = 2000
LOOP = "the loop"


def against_the_loop(f: Callable[..., Tensor], *batch: Tensor) -> Work:
    def loop() -> Tensor:
        return torch.stack([f(*sample) for sample in zip(*batch, strict=True)])

    return Work(lambda: vmap(f)(*batch), {LOOP: loop}, profile_baselines=False)


def few_paths(title: str, target: float = 10) -> Callable:
    return case(f"`vmap` of {title}, on {COUNT:,} samples", target=target, scales=(1,))


def gradient_of_sum(f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(f(x).sum(), x)[0]


@few_paths("Newton's method")
def vmap_newton(_: int) -> Work:
    return against_the_loop(workloads.newton, workloads.radicands(COUNT))


@few_paths("the `grad` of Newton's method")
def vmap_of_grad_newton(_: int) -> Work:
    a, f = workloads.radicands(COUNT), workloads.newton
    loop = {LOOP: lambda: torch.stack([gradient_of_sum(f, x) for x in a])}
    return Work(lambda: vmap(grad(f))(a), loop, profile_baselines=False)


@few_paths("Newton's method, inside `grad`")
def vmap_in_grad_newton(_: int) -> Work:
    a, f = workloads.radicands(COUNT), workloads.newton
    loop = {LOOP: lambda: gradient_of_sum(lambda a: torch.stack([f(x) for x in a]), a)}
    return Work(lambda: grad(lambda a: vmap(f)(a).sum())(a), loop, profile_baselines=False)


@few_paths("three branches")
def vmap_piecewise(_: int) -> Work:
    return against_the_loop(workloads.piecewise, 2 * randn(COUNT))


@few_paths("`x.log_softmax(0)[label]`")
def vmap_label(_: int) -> Work:
    labels = torch.randint(100, (COUNT,))
    return against_the_loop(lambda x, i: x.log_softmax(0)[i], randn(COUNT, 100), labels)


@few_paths("`x[i : i + 3].sin()`")
def vmap_slice(_: int) -> Work:
    starts = torch.randint(98, (COUNT,))
    return against_the_loop(lambda x, i: x[i : i + 3].sin(), randn(COUNT, 100), starts)


@few_paths("a `torch.tensor` of scalars")
def vmap_rotation(_: int) -> Work:
    return against_the_loop(workloads.rotation, randn(COUNT))


@few_paths("filling `zeros(3, 3)`")
def vmap_fill(_: int) -> Work:
    return against_the_loop(workloads.filled, randn(COUNT, 3))


@few_paths("`x[x > 0].mean()`", target=2)
def vmap_masked_mean(_: int) -> Work:
    return against_the_loop(lambda x: x[x > 0].mean(), randn(COUNT, 32))


@few_paths("RK45 with adaptive steps", target=0.7)
def vmap_rk45(_: int) -> Work:
    work = against_the_loop(workloads.rk45, workloads.oscillators(COUNT))
    return replace(work, profile=False)


@case(f"`vmap` of the `grad` of an MLP 32-64-10, on {COUNT:,} samples", target=0.85)
def vmap_plain(scale: int) -> Work:
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 10))
    params, x = params_of(model), torch.randn(COUNT * scale, 32)
    slopes = grad(lambda params, x: functional_call(model, params, x).square().sum())
    return Work(
        lambda: vmap(slopes, (None, 0))(params, x),
        {"`torch.func.vmap`": lambda: torch.func.vmap(slopes, (None, 0))(params, x)},
    )


@case(f"`vmap` of one step of RK45, on {COUNT:,} samples", target=0.85)
def vmap_plain_small_operators(scale: int) -> Work:
    def step(oscillator: Tensor) -> tuple[Tensor, ...]:
        return workloads.trial_step(oscillator[:2], oscillator[2] / 50, oscillator[2])

    x = workloads.oscillators(COUNT * scale)
    return Work(lambda: vmap(step)(x), {"`torch.func.vmap`": lambda: torch.func.vmap(step)(x)})
