"""Ordinary slips, each of which gives the right value or an error that names it."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad
from torch.testing import assert_close

from functx import (
    clipped_grad,
    ntk,
    params_of,
    per_sample_jacrev,
    per_sample_linearize,
    per_sample_norms,
    ravel_pytree,
)
from tests.per_sample.test_routes import each_transform, either_route, quietly
from tests.per_sample.zoo import looped_jacobian, randn


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()


@each_transform
@either_route
@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("decay", [0, 1e-3])
def test_a_function_that_calls_the_model_itself(decay, copies, wrap, transform):
    model = mlp()
    params = copy.deepcopy(params_of(model)) if copies else params_of(model)

    def f(p, x):
        return model(x).sum() + (decay * p["0.weight"].square().sum() if decay else 0)

    with pytest.raises(ValueError, match=r"own parameter in place of leaf '0\.weight'"):
        transform(wrap(f))(params, randn(4, 3))


def test_a_function_that_passes_on_only_some_of_params():
    model = mlp()

    def f(p, x):
        return functional_call(model, {"0.weight": p["0.weight"]}, x)

    with pytest.raises(ValueError, match=r"in place of leaf '0\.bias'"):
        per_sample_norms(f)(params_of(model), randn(4, 3))


def test_a_module_may_be_a_constant_beside_params():
    model, teacher, x = mlp(), mlp(), randn(4, 3)

    def by_hand(p, x):
        with torch.no_grad():
            target = model(x)
        return F.linear(x, p["0.weight"]).sin() * target

    def distilled(p, x):
        return (functional_call(model, p, x) - teacher(x)) * model(x).detach()

    for f in (by_hand, distilled):
        J = per_sample_jacrev(f, flat=True)(params_of(model), x)
        assert_close(J, looped_jacobian(f, params_of(model), (x,)))


class Wrapped(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.gate = how, nn.Parameter(torch.zeros(()))
        self.lstm, self.dropout = nn.LSTM(3, 3), nn.Dropout(0.0)

    def forward(self, x):
        return self.dropout(self.how(self, x))


MIXING = {
    "batch_first is forgotten": lambda m, x: m.lstm(x)[0][:, -1],
    "a mean": lambda m, x: m.gate + x - x.mean(0),
    "the next sample": lambda m, x: m.gate + x + x.roll(-1, 0),
    "behind a gate of zero": lambda m, x: x + m.gate * x.softmax(0),
    "beside a loss": lambda m, x: {"loss": (m.gate * x).mean(), "logits": x.cumsum(0)},
}


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("name", MIXING)
def test_a_module_that_mixes_samples(name, dropout):
    module, x = Wrapped(MIXING[name]), torch.randn(4, 5, 3)
    options = {"randomness": "different" if dropout else "error"}
    module.dropout = nn.Identity() if "loss" in name else nn.Dropout(dropout)
    transform = clipped_grad(module, 1, **options) if "loss" in name else None
    with pytest.raises(ValueError, match="a Wrapped, mixes the samples"):
        (transform or per_sample_linearize(module, **options))(params_of(module), x)


def test_a_module_that_counts_positions_in_the_batch():
    module = Wrapped(lambda m, x: m.gate + x * torch.arange(1, len(x) + 1)[:, None])
    with pytest.raises(ValueError, match="mixes the samples"):
        per_sample_norms(module)(params_of(module), torch.randn(4, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_module_that_does_not_mix_is_probed_once_and_draws_no_more(dtype):
    sizes = []
    module = Wrapped(lambda m, x: sizes.append(len(x)) or m.lstm(x.transpose(0, 1))[0][-1])
    module.dropout.p, x, found = 0.5, torch.randn(4, 5, 3).to(dtype), []
    for _ in range(2):
        torch.manual_seed(1)
        norms = per_sample_norms(module.to(dtype), randomness="different")(params_of(module), x)
        found.append((norms, torch.rand(())))
    assert sizes == [1, 3, 3, 1]
    assert_close(found[0], found[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    "how", [lambda m, x: m.gate * x.view(1, 3), lambda m, x: m.gate + x if x.sum() > 0 else -x]
)
def test_a_module_that_is_written_for_one_sample(how):
    module, x = Wrapped(how).double(), torch.tensor([[1.0, 1, 1], [-9, 1, 1]]).double()
    J = per_sample_jacrev(module, flat=True)(params_of(module), x)
    assert_close(J, looped_jacobian(module, params_of(module), (x,)))


def test_a_module_takes_numbers_by_name():
    class Scaled(nn.Linear):
        def forward(self, x, keep=0, scale=1.0):
            return super().forward(x)[:, :keep] * scale

    module, x = Scaled(3, 4), torch.randn(5, 3)
    wanted = ntk(module)(params_of(module), x, keep=4)[:, :2, :, :2] / 4
    assert_close(ntk(module)(params_of(module), x, keep=2, scale=0.5, against=(x,)), wanted)


@pytest.mark.parametrize("draw", [random.random, np.random.rand, np.random.default_rng(0).random])
def test_samples_do_not_share_a_draw_from_outside_torch(draw):
    def f(p, x):
        return p * x * draw()

    with pytest.warns(UserWarning, match="one at a time.*f draws from"):
        assert len(per_sample_jacrev(f)(torch.ones(()), torch.ones(3)).unique()) == 3
    same = per_sample_jacrev(f, randomness="same", chunk_size=2)(torch.ones(()), torch.ones(3))
    assert len(same.unique()) == 1
    with pytest.raises(ValueError, match="no fixed Jacobians"):
        ntk(f)(torch.ones(()), torch.ones(3))


@quietly
@pytest.mark.parametrize("start", [lambda: torch.zeros(1), lambda: torch.from_numpy(np.zeros(1))])
@pytest.mark.parametrize("array", [torch.Tensor.numpy, np.asarray])
def test_state_that_is_written_through_numpy(array, start):
    with torch.device("cpu"):
        count = start()

    def f(p, x):
        array(count)[0] += 1
        return p * x.item() * count.item()

    assert per_sample_jacrev(f)(torch.ones(()), torch.ones(3)).tolist() == [1, 1, 1]
    assert count == 1


def test_a_buffer_that_a_compiled_function_assigns():
    class Counting(nn.Linear):
        def forward(self, x):
            self.count = self.count + 1
            return super().forward(x) * self.count

    model = Counting(2, 1)
    model.register_buffer("count", torch.ones(()))
    torch.compiler.reset()
    norms = per_sample_norms(lambda p, x: functional_call(model, p, x), chunk_size=2)
    got = torch.compile(norms, backend="aot_eager")(params_of(model), torch.ones(4, 2))
    assert_close(got, torch.full((4, 1), 2 * 3**0.5))
    assert model.count == 2


@quietly
def test_uint8_labels():
    model, x, labels = nn.Linear(3, 200), torch.randn(4, 64, 3), torch.randint(150, 160, (4, 64))

    def loss(p, x, labels):
        return F.cross_entropy(functional_call(model, p, x), labels)

    clipped = clipped_grad(loss, 1.0)
    assert_close(clipped(params_of(model), x, labels.byte()), clipped(params_of(model), x, labels))


@pytest.mark.parametrize("scale", [1e-20, 1e-24, 1])
def test_a_max_norm_whose_square_underflows(scale, as_if_large):
    def loss(p, x):
        return scale * functional_call(model, p, x).sum()

    model, x = mlp().float(), torch.randn(1, 5, 3)
    grads, _, norms = clipped_grad(loss, 1e-26)(params_of(model), x)
    assert ravel_pytree(grads)[0].dtype == norms.dtype == torch.float32
    J = looped_jacobian(loss, params_of(model), (x,))[0].double()
    assert_close(norms[0].double(), J.norm(), rtol=1e-5, atol=0)
    assert_close(ravel_pytree(grads)[0].double() * 1e26, J / J.norm(), rtol=1e-4, atol=1e-6)
    with pytest.raises(ValueError, match="max_norm=1e-40 is too small"):
        clipped_grad(loss, 1e-40)(params_of(model), x)


def with_a_dropped_nan(w, x):
    h = x @ w
    return torch.stack([h[0].sin().sum(), (-h[1].exp()).sqrt().sum(), (h[0] * 0).sqrt().sum()])


@quietly
@either_route
@pytest.mark.parametrize("large", [False, True])
def test_a_nan_in_a_dropped_output(large, wrap, request):
    if large:
        request.getfixturevalue("as_if_large")

    def kept(w, x):
        return (x @ w)[0].sin().sum()[None]

    w, x = randn(6, 6), randn(3, 2, 6)
    f, J = wrap(with_a_dropped_nan), looped_jacobian(kept, w, (x,))
    assert_close(per_sample_jacrev(f, [0], flat=True)(w, x), J)
    assert_close(ntk(f, [0], chunk_size=2)(w, x), ntk(kept)(w, x))
    assert per_sample_norms(f, [-2])(w, x).isnan().all()
    got = grad(lambda w: per_sample_norms(f, [0])(w, x).sum())(w)
    assert_close(got, grad(lambda w: per_sample_norms(kept)(w, x).sum())(w))


def test_a_compiled_call_refuses_a_nan_from_a_dropped_output():
    torch.compiler.reset()
    f = per_sample_jacrev(with_a_dropped_nan, [0])
    with pytest.raises(ValueError, match="an output or an input that a mask drops"):
        torch.compile(f, backend="aot_eager", fullgraph=True)(randn(6, 6), randn(3, 2, 6))
