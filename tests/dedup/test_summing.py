"""Sums of cotangents are finite wherever the plain call's gradient is."""

import pytest
import torch
from torch import nn
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

from functx import dedup
from tests.paths import only_fast_paths, slow_paths

X = torch.tensor([1.0, 0.5]).repeat(500)
W = torch.ones(())
ROUNDING = {"rtol": 2**-9, "atol": 0}
NARROW = {
    "output": lambda v, w: (v * w).half(),
    "inside": lambda v, w: ((v * w).half() * 64).float() / 64 + (v * w).half().float(),
}


def plain(f, *args, **options):
    return f


def by_autograd(loss, argnums, order=1):
    def derivative(*args):
        args = [x.clone().requires_grad_(at in argnums) for at, x in enumerate(args)]
        y, inputs = loss(*args), [args[at] for at in argnums]
        for _ in range(order - 1):
            (y,) = torch.autograd.grad(y, args[1], create_graph=True)
        return torch.autograd.grad(y, inputs)

    return derivative


DERIVATIVES = {
    "backward": lambda loss: by_autograd(loss, [1]),
    "backward of both": lambda loss: by_autograd(loss, [0, 1]),
    "twice": lambda loss: by_autograd(lambda x, w: loss(x, w) * w, [1], order=2),
    "grad": lambda loss: grad(loss, 1),
    "grad of both": lambda loss: grad(loss, (0, 1)),
    "jacrev": lambda loss: jacrev(loss, 1),
    "hessian": lambda loss: jacfwd(grad(lambda x, w: loss(x, w) * w, 1), 1),
    "per example": lambda loss: lambda x, w: vmap(grad(loss, 1), (0, None))(x.expand(2, -1), w),
}


@pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)
@pytest.mark.parametrize("f", NARROW.values(), ids=NARROW)
def test_float16_does_not_overflow_and_keeps_the_gain(f, derivative):
    def run(d):
        return derivative(lambda x, w: 256 * d(f, 0)(x, w).float().sum())(X, W)

    with only_fast_paths():
        assert_close(run(dedup), run(plain), **ROUNDING)


def test_float16_autocast_with_a_loss_scale():
    net = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 2, bias=False))
    net[1].weight.requires_grad_(False)
    scale = nn.Linear(2, 1, bias=False)
    (
        nn.init.constant_(net[0].weight, 1e-3),
        nn.init.ones_(net[1].weight),
        nn.init.ones_(scale.weight),
    )
    ids, weights = torch.tensor([0] * 999 + [2]), [net[0].weight, scale.weight]
    cotangent = torch.tensor([512.0] * 999 + [2.0**-22])[:, None]  # The last is near underflow.

    def run(d):
        f = d(lambda ids: scale(net(ids)), dim=0)
        with torch.autocast(ids.device.type, torch.float16):
            y = f(ids) + f(ids)  # The second call reads the casts that the first has cached.
        return torch.autograd.grad(y, weights, cotangent.half())

    with only_fast_paths():
        assert_close(run(dedup), run(plain), **ROUNDING)


def test_float16_keeps_an_infinite_cotangent_and_a_weight_s_hook():
    w = W.clone().requires_grad_()
    w.register_hook(lambda g: 2 * g)
    y = dedup(NARROW["output"], 0)(X, w)
    for scale, wanted in [(256.0, 512 * X.sum()), (torch.inf, torch.tensor(torch.inf))]:
        (got,) = torch.autograd.grad(y, w, torch.full_like(y, scale), retain_graph=True)
        assert got == wanted


def test_float16_from_a_computed_weight_under_a_transform():
    def run(d):
        return grad(lambda w: 256 * d(NARROW["output"], 0)(X, w.exp()).float().sum())(W)

    assert_close(run(dedup), run(plain), **ROUNDING)


@pytest.mark.parametrize(
    ("g", "least", "order"),
    [(lambda u: u**2.5, 0, 2), (lambda u: u**3.5, 0, 3), (torch.log, 1e-15, 2)],
)
def test_a_higher_derivative_in_the_values_stays_out_of_the_weight_s(g, least, order):
    def run(d):
        w = (1.5 * W).requires_grad_()
        y = d(lambda v: g(v * w))(torch.tensor([least, least, 1.0, 1.0], requires_grad=True)).sum()
        for _ in range(order):
            (y,) = torch.autograd.grad(y, w, create_graph=True)
        return y

    assert run(plain).isfinite()
    assert_close(run(dedup), run(plain))


@pytest.mark.parametrize("batched", [False, True])
def test_one_example_s_infinite_derivative_stays_out_of_the_others(batched):
    x = torch.tensor([[1.0, 1.0, 4.0, 4.0], [0.0, 1.0, 1.0, 1.0]])

    def run(d):
        def loss(w, x):
            return d(lambda v: (v * w).sqrt())(x).sum()

        if batched:
            return grad(lambda w: vmap(loss)(w, x).sum())(W.expand(2))
        return vmap(grad(loss), (None, 0))(W, x)

    with slow_paths() as reasons:
        assert_close(run(dedup), run(plain), equal_nan=True)
    assert run(plain)[0].isfinite() and "others NaN" in reasons[0]
