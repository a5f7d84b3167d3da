"""An `f` that is not what `dedup` assumes gives the plain result, and any other keeps the gain."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, jacfwd, jacrev, vmap
from torch.nn.utils.parametrizations import spectral_norm
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint as torch_checkpoint

import functx
from functx import checkpoint, dedup
from tests.paths import only_fast_paths, slow_paths

X = torch.tensor([1.0, 2.0, 1.0, 5.0, 1.0, -3.0, 2.0, 1.0], dtype=torch.float64)
PICKS = torch.tensor([0, 1, 0, 2, 3, 0, 4, 1, 1, 0])


def plain(f, *args, **options):
    return f


def uneven(y):
    return (torch.arange(y.numel()) % 5 - 1.5).view(y.shape).to(y)


def with_gradients(f, x, *weights):
    y = f(x)
    inputs = [w for w in (x, *weights) if w.requires_grad]
    return y, torch.autograd.grad(y, inputs, uneven(y), materialize_grads=True)


def in_numpy(g):
    return lambda v: v.new_tensor(g(v.double().numpy(force=True)))


MIXING = {
    "mean": lambda v: v - v.mean(),
    "maximum": lambda v: v / v.max(),
    "softmax": lambda v: v.softmax(0),
    "cumsum": lambda v: v.cumsum(0),
    "pairs": lambda v: (v[:, None] - v).square().sum(1),
    "gram": lambda v: (v[:, None] @ v[None]) @ v,
    "sort": lambda v: v.sort().values,
    "flip": lambda v: v.flip(0),
    "roll": lambda v: v.roll(1),
    "first": lambda v: v - v[0],
    "number": lambda v: v / len(v),
    "number, hidden": lambda v: v + (v - v.detach()) / len(v),
    "position": lambda v: v + torch.arange(len(v)),
    "item": lambda v: v - v.detach().mean().item(),
    "numpy": lambda v: v * in_numpy(lambda a: a - a.mean())(v),
    "below rounding": lambda v: v + 1e-12 * v.mean(),
    "idle clip": lambda v: v / (v.norm() / 6.5).clamp(min=1),
    "in the derivative": lambda v: v + (v.mean() - v.mean().detach()),
    "on a branch": lambda v: v + 1e-12 * v.mean() if (v == 2).any() else v,
    "branch on a sum": lambda v: v.sin() if v.sum() > 8 else v,
    "count": lambda v: v * ((v > 0).sum() > 4),
    "functional norm": lambda v: F.batch_norm(v[:, None], None, None, training=True)[:, 0],
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("f", MIXING.values(), ids=MIXING)
def test_f_that_mixes_values_runs_on_all(f, dtype):
    x = X.to(dtype).clone().requires_grad_()
    with slow_paths() as reasons:
        got = with_gradients(dedup(f), x)
    assert_close(got, with_gradients(functx.transformable(f), x), rtol=0, atol=0)
    assert len(reasons) == 1 and ("mixes" in reasons[0] or "depends" in reasons[0])


@pytest.mark.parametrize("name", ["mean", "softmax", "number", "position"])
@pytest.mark.parametrize("x", [X, torch.full_like(X, 2)], ids=["several", "one"])
def test_mixing_is_noticed_under_transforms(name, x):
    def run(f):
        return jacrev(f)(x), jacfwd(f)(x), vmap(f)(torch.stack([x, x.flip(0)]))

    assert_close(run(dedup(MIXING[name])), run(MIXING[name]))


def test_check_runs_on_all_where_the_values_hide_the_mixing():
    f = MIXING["in the derivative"]
    assert_close(jacrev(dedup(f, check=True))(X), jacrev(f)(X))


def test_examples_do_not_share_a_branch_on_their_extremes():
    f, x = lambda v: v.sin() if v.max() > 4 else v, torch.stack([X, X / 2])
    assert_close(functx.vmap(dedup(f))(x), torch.stack([f(row) for row in x]))


def sequence_first(kind):
    layer = kind().double()
    return (lambda x: y[0] if isinstance(y := layer(x), tuple) else y), list(layer.parameters())


def behind_zeros(mix):
    w = torch.zeros(64, 1, 4, dtype=torch.float64, requires_grad=True)
    return (lambda x: x + mix(x, w)), [w]


@pytest.mark.parametrize(
    "make",
    [
        lambda: sequence_first(lambda: nn.LSTM(4, 2)),
        lambda: sequence_first(lambda: nn.GRU(4, 2, bidirectional=True)),
        lambda: sequence_first(lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0)),
        lambda: behind_zeros(lambda x, w: w[0] * x.mean(0)),
        lambda: behind_zeros(lambda x, w: w[: len(x)]),
        lambda: behind_zeros(lambda x, w: w[0] * torch.arange(len(x))[:, None, None]),
        lambda: behind_zeros(lambda x, w: w[0] * torch.cat([0 * x[:1], x[:-1]])),
        lambda: behind_zeros(
            lambda x, w: (
                w[0] * F.scaled_dot_product_attention(*[x.movedim(0, 1)[None]] * 3)[0].movedim(1, 0)
            )
        ),
    ],
)
def test_f_that_mixes_rows_runs_on_all(make):
    (f, weights), x = make(), torch.randn(5, 3, 4, dtype=torch.float64)[PICKS]
    assert_close(with_gradients(dedup(f, dim=0), x, *weights), with_gradients(f, x, *weights))


def packed(x, layer):
    lengths = (x[:, 0, 0] > 0).long().cpu() + 2
    return layer(pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][0]


def routed(x, layer):
    y = torch.zeros_like(x)
    for sign in (1, -1):
        chosen = (sign * x.sum((1, 2)) > 0).nonzero()[:, 0]
        y = y.index_add(0, chosen, sign * layer(x[chosen]))
    return y


def until_converged(x, layer):
    y = x
    while (step := (y.cos() + x) / 4 - y).abs().max() > 1e-2:
        y = y + step
    return layer(x) + 0 * y


def linear():
    return nn.Linear(4, 4)


INDEPENDENT = {
    "attention": (
        lambda x, m: m(x),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True),
    ),
    "sequence first": (
        lambda x, m: m(x.transpose(0, 1)).sum(0),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, 0),
    ),
    "convolution": (
        lambda x, m: m(x).flatten(1).softmax(1),
        lambda: nn.Sequential(nn.Conv1d(3, 6, 2), nn.GroupNorm(3, 6), nn.MaxPool1d(2)),
    ),
    "packed": (packed, lambda: nn.GRU(4, 3, batch_first=True)),
    "routed": (routed, linear),
    "until converged": (until_converged, linear),
    "loop": (lambda x, m: torch.stack([m(row).mean() for row in x]), linear),
    "numpy": (lambda x, m: m(x) * in_numpy(np.tanh)(x), linear),
    "einsum": (lambda x, m: torch.einsum("bti,bsi,ij->jbs", x, x, m.weight).sum(0), linear),
    "picked": (lambda x, m: m(x)[torch.arange(len(x)), x[:, :, 0].argmax(1)], linear),
    "filled": (lambda x, m: x.new_zeros(len(x), 4).copy_(m(x)[:, 1]).cumsum(1), linear),
    "gradient": (lambda x, m: grad(lambda x: m(x).tanh().sum())(x), linear),
    "cancelled": (lambda x, m: m(x - x.mean(2, True)) - m.bias, linear),
    "checkpoint": (lambda x, m: checkpoint(m)(x).tanh(), linear),
    "torch's checkpoint": (lambda x, m: torch_checkpoint(m, x, use_reentrant=False), linear),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("f", "make"), INDEPENDENT.values(), ids=INDEPENDENT)
def test_independent_rows_keep_the_gain(f, make, dtype):
    layer, x = make().to(dtype), torch.randn(5, 3, 4).to(dtype)[PICKS]
    with only_fast_paths():
        got = dedup(f, dim=0)(x, layer)
    tolerance = 16 * torch.finfo(dtype).eps
    assert_close(got, f(x, layer), rtol=tolerance, atol=tolerance)


GENERATOR = np.random.default_rng(0)
DRAWS = {
    "random": lambda n: [random.random() for _ in range(n)],
    "one for all": lambda n: [random.random()] * n,
    "numpy": lambda n: np.random.rand(n),
    "generator": lambda n: GENERATOR.random(n),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws_outside_torch_are_those_of_plain_f(draw):
    def run(d):
        random.seed(0), np.random.seed(0)
        GENERATOR.bit_generator.state = np.random.PCG64(0).state
        return [d(lambda v: v + v.new_tensor(draw(len(v))))(X) for _ in range(2)]

    assert_close(run(dedup), run(plain), rtol=0, atol=0)


def test_a_generator_that_f_makes_is_noticed_by_its_numbers():
    y = dedup(lambda v: v + v.new_tensor(np.random.default_rng().random(len(v))))(X)
    assert len(y.unique()) == len(X)


@pytest.mark.parametrize("draw", [torch.rand, DRAWS["numpy"]])
def test_the_probe_uses_up_no_allowed_draws(draw):
    results = []
    for f in (
        lambda: dedup(lambda v: torch.as_tensor(draw(len(v))), allow_random=True)(X),
        lambda: draw(4),
    ):
        torch.manual_seed(0), np.random.seed(0)
        results.append([torch.as_tensor(y).unique() for y in (f(), draw(1))])
    assert_close(*results)


def with_backward(rule):
    class Identity(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, g: rule(g))

    return Identity.apply


def with_hook(rule):
    def hooked(y):
        if y.requires_grad:
            y.register_hook(rule)
        return y

    return hooked


RULES = {
    "clip": lambda g: g.clamp(-1, 1),
    "wide clip": lambda g: g.clamp(-1e6, 1e6),
    "threshold": lambda g: g * (g.abs() > 1e-6),
    "guided": torch.relu,
    "sign": lambda g: g.sign() * g.abs().mean(),
    "centred": lambda g: g - g.mean(),
    "averaged": lambda g: g / len(g),
    "cleaned": lambda g: g.nan_to_num(0),
}
W = torch.tensor(1.5, dtype=torch.float64)
DERIVATIVES = {
    "weight": lambda f: with_gradients(lambda w: f(X, w), W.clone().requires_grad_()),
    "values": lambda f: with_gradients(lambda x: f(x, W), X.clone().requires_grad_()),
    "grad": lambda f: grad(lambda w: f(X, w) @ X)(W),
    "grad of values": lambda f: grad(lambda x: f(x, W) @ X)(X),
    "grad of vmap": lambda f: grad(lambda w: vmap(f, (0, None))(X.expand(2, -1), w).sum())(W),
    "vmap of grad": lambda f: vmap(grad(lambda w: f(X, w) @ X))(torch.stack([W, -W])),
}


@pytest.mark.parametrize(
    ("attach", "how"),
    # A batched tensor takes no hook.
    [(with_backward, how) for how in DERIVATIVES]
    + [(with_hook, how) for how in DERIVATIVES if how != "grad of vmap"],
)
def test_backward_code_keeps_the_gain_only_if_it_is_linear(attach, how):
    derivative = DERIVATIVES[how]
    for name, rule in [*RULES.items(), ("linear", lambda g: -0.3 * g)]:

        def f(v, w, step=attach(rule)):  # noqa: B008
            return step(v * w).sin()

        with slow_paths() as reasons:
            got = derivative(dedup(f, 0))
        assert_close(got, derivative(f), msg=name)
        assert len(reasons) == (name != "linear"), (name, reasons)


def test_a_module_s_backward_hook_is_tried_too():
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    net[1].register_full_backward_hook(lambda _, g, __: (g[0].clamp(-0.1, 0.1),))
    x, weights = torch.randn(5, 4)[PICKS], list(net.parameters())
    assert_close(with_gradients(dedup(net, dim=0), x, *weights), with_gradients(net, x, *weights))


def test_trying_a_backward_rule_leaves_no_trace_outside_f():
    def run(d):
        w, total = W.clone().requires_grad_(), torch.zeros_like(W)
        w.register_hook(lambda g: total.add_(g).clamp(-1, 1))
        (scale := 2 * w).retain_grad()
        d(lambda v: with_backward(torch.neg)(v * scale * w))(X).sum().backward()
        return w.grad, scale.grad, total

    with only_fast_paths():
        assert_close(run(dedup), run(plain))


def test_a_function_without_a_backward_pass_still_runs():
    def refuse(_):
        raise NotImplementedError

    w = W.clone().requires_grad_()
    assert_close(dedup(lambda v: with_backward(refuse)(v * w))(X), X * w)


class Stateful(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update, self.step = update, 0
        self.register_buffer("count", torch.ones((), dtype=torch.float64))

    def forward(self, v):
        self.update(self, v)
        return v * self.count + self.step


UPDATES = {
    "in place": (lambda m, v: m.count.add_(1), True),
    "assigned": (lambda m, v: setattr(m, "count", m.count + 1), True),
    "data": (lambda m, v: setattr(m.count, "data", m.count + 1), True),
    "number": (lambda m, v: setattr(m, "step", m.step + 1), True),
    "of the values": (lambda m, v: m.count.add_(1e-20 * v.detach().sum()), False),
    "of their number": (lambda m, v: m.count.add_(len(v)), False),
    "kept": (lambda m, v: m.register_buffer("last", v.detach()), False),
    "then stopped": (lambda m, v: (m.count.add_(1), random.random()), False),
}


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize(("update", "gains"), UPDATES.values(), ids=UPDATES)
def test_state_advances_as_under_plain_f(update, gains, check):
    def run(d):
        module = Stateful(update)
        f = d(module, check=check and gains)
        return [f(X) for _ in range(2)], module.state_dict(), module.step

    with slow_paths() as reasons:
        assert_close(run(dedup), run(plain))
    assert len(reasons) == 2 * (not gains)


def test_state_is_put_back_after_a_stop_that_comes_late():
    def backward(d):
        module, x = Stateful(UPDATES["in place"][0]), (X - X).requires_grad_()
        return with_gradients(d(lambda v: module(v).sqrt()), x), module.count

    with slow_paths() as reasons:
        assert_close(backward(dedup), backward(plain))
    assert "not finite" in reasons[0]


def test_spectral_norm_takes_one_step_and_keeps_the_gain():
    layer, x = spectral_norm(nn.Linear(4, 4)), torch.randn(5, 4)[PICKS]
    twin = copy.deepcopy(layer)
    with only_fast_paths():
        got = with_gradients(dedup(layer, dim=0), x, *layer.parameters())
    assert_close(got, with_gradients(twin, x, *twin.parameters()))
    assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_backward_pass_inside_f_accumulates_once():
    w = W.clone().requires_grad_()
    dedup(lambda v: (v * w).sum().backward() or v)(X)
    assert w.grad == X.sum()


def test_python_counters_advance_once():
    step, boxed = 0, [0]

    def f(v):
        nonlocal step
        step, boxed[0] = step + 1, boxed[0] + 1
        return v * step + boxed[0]

    with only_fast_paths():
        assert_close([dedup(f)(X), dedup(f)(X)], [X + 1, 2 * X + 2])


def test_state_that_cannot_be_put_back_raises():
    steps = itertools.count(1)
    with pytest.raises(ValueError, match=r"other results each time.*pass it in"):
        dedup(lambda v: v * next(steps))(X)


@pytest.mark.parametrize("dim", [None, 0])
@pytest.mark.parametrize("x", [X, X.cumsum(0)[:3], X[:1]], ids=["repeats", "none", "one"])
@pytest.mark.parametrize("outer", [plain, vmap])
@pytest.mark.parametrize("g", [torch.clone, MIXING["mean"]])
def test_f_that_works_in_place_leaves_the_input_alone(g, outer, x, dim):
    x, shared = x[:, None].repeat(1, 2), torch.ones((), dtype=x.dtype)
    before = x.clone()
    f = dedup(lambda v, s: g(v.mul_(2)) * s.add_(1), dim=dim)
    got = outer(lambda x: f(x, shared))(x)
    assert_close(got, outer(lambda x: 2 * g(2 * x))(before))
    assert torch.equal(x, before) and shared == 1


def test_the_probe_ends_once_the_operators_prove_enough_and_returns_when_they_change():
    sizes, layer, step = [], nn.Linear(1, 3).double(), torch.tanh

    def f(v):
        sizes.append(len(v))
        return step(layer(v[:, None])).sum(1)

    for _ in range(4):
        assert_close(dedup(f)(X), layer(X[:, None]).tanh().sum(1))
    assert sizes == [3, 4, 3, 4, 4, 4]
    for name in ("mean", "number", "position", "flip", "first"):
        for step in (torch.tanh, torch.tanh, lambda y, name=name: MIXING[name](y[:, 0])[:, None]):  # noqa: B007
            assert_close(dedup(f)(X), f(X))


def test_the_probe_of_other_operators_returns_when_a_weight_changes():
    sizes, w = [], torch.zeros(1, 1, 3, dtype=X.dtype)

    def f(v):
        sizes.append(len(v))
        return v + F.conv1d(v[None], w, padding=1)[0]

    def rows(x):
        sizes.append(len(x))
        return F.conv1d(x[:, None], w, padding=1)[:, 0]

    for g, x in ((rows, X[:, None].repeat(1, 2)), (f, X)):
        sizes.clear(), w.zero_()
        for _ in range(3):
            dedup(g, dim=0)(x)
        w.add_(1)
        got = dedup(g, dim=0)(x)
        assert sizes == [3, 4, 3, 4, 4, 3, 4] if g is rows else sizes[-1] == 8
        assert_close(got, g(x))


def test_a_checkpoint_around_it_sees_the_same_operators_each_time():
    w = W.clone().requires_grad_()
    f = dedup(lambda v: (v * w).sin())
    for around in (checkpoint, lambda g: lambda x: torch_checkpoint(g, x, use_reentrant=False)):
        for _ in range(3):
            y = around(f)(X)
            f(X)
            assert_close(torch.autograd.grad(y.sum(), w)[0], X @ (X * W).cos())
