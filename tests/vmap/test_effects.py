"""Writes and draws, although `f` runs more than once."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.testing import assert_close

from functx import vmap
from tests.vmap.plain import counted, looped, one_at_a_time, randn, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:vmap ran the samples one at a time")


def branching(f):
    return lambda x, *rest: f(x, *rest) if x.sum() > 0 else -f(x, *rest)


def refused(f):
    return lambda x, *rest: (x.sum().item(), f(x, *rest))[1]


each_route = pytest.mark.parametrize("route", [lambda f: f, branching, refused])


def _through_numpy(x):
    x.detach().numpy()[0] += 1
    return x * 2


@each_route
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.mul_(2) if x.add_(1)[0] > 1 else x * 3,
        lambda x: x[x.argmax()].add_(1) * 2,
        _through_numpy,
    ],
)
def test_a_write_to_an_input_is_the_loops(f, route):
    if f is _through_numpy and not randn().is_cpu:
        pytest.skip("NumPy shares memory with the CPU only")
    ours = randn(3, 9)
    theirs = ours.clone()
    assert_close(vmap(route(f), 1)(ours), looped(route(f), theirs, in_dims=1))
    assert_close(ours, theirs)


def test_a_write_to_an_input_has_its_derivatives():
    def f(x):
        return x.mul_(x[0].clone().sin()).sum() if x[0] > 0 else x.sum()

    x = randn(9, 3)
    wanted = lambda x: (y := torch.where(x[:, :1] > 0, x * x[:, :1].sin(), x)) * y.sum(1)[:, None]  # noqa: E731
    got = with_gradients(lambda x: vmap(f)(x)[:, None] * x, [x])
    assert_close(got, with_gradients(wanted, [x]))


def test_an_ensemble_updates_its_own_statistics():
    models = [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(3)]
    (params, buffers), x = stack_module_state(models), torch.randn(5, 3)
    base = copy.deepcopy(models[0])
    got = vmap(lambda *state: functional_call(base, state, x))(params, buffers)
    assert_close(got, torch.stack([model(x) for model in models]))
    assert_close(buffers, stack_module_state(models)[1])


@each_route
@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x, w: w.add_(1) * x, "an argument that all samples share"),
        (lambda x, w: x.add_(w.sum()), "also reads through another tensor"),
        (lambda x, w: x.add_(1)[x > 1], "cannot be stacked"),
    ],
)
def test_an_error_leaves_the_inputs_as_they_were(f, message, route):
    x = randn(9, 3)
    w, before = randn(3) if "share" in message else x if "reads" in message else None, x.clone()
    with pytest.raises(ValueError, match=message):
        vmap(route(f), (0, None))(x, w)
    assert_close(x, before, rtol=0, atol=0)


@each_route
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_every_sample_sees_the_first_state_which_advances_once(route, chunk_size):
    layer, x = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)).double(), randn(7, 3)
    nn.init.normal_(layer.parametrizations.weight.original)
    twin = copy.deepcopy(layer)
    with torch.no_grad():
        got = vmap(route(layer), chunk_size=chunk_size)(x)
    assert_close(got.abs(), twin(x).abs())
    assert_close(layer.state_dict(), twin.state_dict())


@each_route
def test_a_tensor_attribute_is_state_too(route):
    class Decay(nn.Module):
        def forward(self, x):
            self.scale = self.scale / 2
            return x * self.scale

    module, x = Decay(), randn(7, 3)
    module.scale = torch.ones(())
    assert_close(vmap(route(module), chunk_size=2)(x).abs(), x.abs() / 2)
    assert module.scale == 0.5


@each_route
@pytest.mark.parametrize("count", [1, 5])
def test_a_sample_may_not_be_written_to_shared_state(route, count):
    total = torch.zeros((), dtype=torch.float64)
    f = route(lambda x: total.add_(x.sum()) * 2)
    if count == 1 and route is refused:  # The loop has no second sample to see it.
        assert_close(vmap(f)(torch.ones(1, 3).double()), total[None] * 2)
        return
    with pytest.raises(ValueError, match="writes values that depend on the sample"):
        vmap(f)(randn(count, 3))
    assert total == 0


def test_ragged_results_leave_the_state_as_it_was():
    count = torch.zeros(())
    with pytest.raises(ValueError, match="cannot be stacked"):
        vmap(lambda x: x[x > 0] * count.add_(1))(randn(9, 3))
    assert count == 0


def test_a_tensor_with_a_graph_is_not_written_twice():
    h = randn(3).requires_grad_() * 2
    with pytest.raises(ValueError, match="has a graph"):
        vmap(lambda x: x * h.mul_(2))(randn(4, 3))


DRAWS = [
    lambda x: torch.rand(50),
    lambda x: torch.empty(50).uniform_(),
    lambda x: torch.distributions.Uniform(x.abs().sum() * 0, 1).sample([50]).float(),
]


@each_route
@pytest.mark.parametrize("draw", DRAWS)
def test_draws(draw, route):
    x = randn(12, 3)
    with pytest.raises(ValueError, match=r'draws random numbers.*randomness="different"'):
        vmap(route(draw))(x)
    assert len(vmap(route(draw), randomness="different")(x).abs().unique()) == 600
    torch.manual_seed(1)
    wanted, after = draw(x[0]), torch.rand(())
    torch.manual_seed(1)
    got = vmap(route(draw), randomness="same", chunk_size=5)(x)
    assert_close(got.abs(), wanted.expand(12, -1))
    assert torch.rand(()) == after


def test_a_draw_by_a_late_sample_is_refused():
    with pytest.raises(ValueError, match="draws random numbers"):
        vmap(lambda x: torch.rand(()) if x.item() > 5 else x)(torch.arange(8.0))


@pytest.mark.parametrize("finish", [lambda u: u, lambda u: torch.tensor(u.item())])
def test_a_branch_on_a_draw_keeps_its_odds(finish):
    def f(_):
        u = torch.rand(())
        return finish(u) if u < 0.3 else u

    u = vmap(f, randomness="different")(torch.zeros(1500))
    assert 0.26 < (u < 0.3).float().mean() < 0.34
    assert (u.sort().values - torch.linspace(0, 1, 1500)).abs().max() < 0.05


def test_a_random_integer_is_not_drawn_twice():
    with one_at_a_time("after it has drawn"):
        found = vmap(lambda _: int(torch.randint(10**9, ())), randomness="different")(torch.ones(9))
    assert len(found.unique()) == 9


def test_dropout_before_a_branch_on_the_sample_stays_vectorised():
    f = counted(lambda x: nn.functional.dropout(x.abs()) * (1 if x[0] > 0 else -1))
    x = randn(40, 30)
    assert (vmap(f, randomness="different")(x) * x[:, :1] >= 0).all()
    assert f.runs == 3


@pytest.mark.parametrize("source", ["random", "global", "own"])
def test_samples_do_not_share_a_draw_from_outside_torch(source):
    draw = {"random": random, "global": np.random, "own": np.random.default_rng(0)}[source].random
    with one_at_a_time("f draws from"):
        assert len(vmap(lambda x: x * draw())(torch.ones(5)).unique()) == 5
    same = vmap(lambda x: x * draw(), randomness="same", chunk_size=2)(torch.ones(5))
    assert len(same.unique()) == 1
