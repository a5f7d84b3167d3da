import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, vmap
from torch.testing import assert_close

from functx import ntk, params_of, per_sample_jacrev, per_sample_norms
from tests.default_device import assert_no_mode_is_left

W, X = torch.ones(4, 3), torch.ones(5, 3)
each_transform = pytest.mark.parametrize("transform", [per_sample_jacrev, per_sample_norms, ntk])


def linear(w, x, *_):
    return w @ x


def as_function(module):
    return lambda p, x: functional_call(module, p, x[None])[0]


@each_transform
@pytest.mark.parametrize("wrap", [lambda module: module, as_function])
@pytest.mark.parametrize("layer", [nn.BatchNorm1d(3), nn.Dropout()], ids=["BatchNorm", "dropout"])
def test_training_mode(transform, wrap, layer):
    module = nn.Sequential(nn.Conv1d(3, 3, 1), layer)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=r"(BatchNorm|dropout).*training mode.*call \.eval\(\)"):
        transform(wrap(module))(params_of(module), torch.randn(5, 3, 4))
    assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert_no_mode_is_left()


def test_batch_norm_without_running_statistics():
    module = nn.BatchNorm1d(3, track_running_stats=False).eval()
    with pytest.raises(ValueError, match="has no running statistics"):
        ntk(module)(params_of(module), torch.randn(5, 3, 4))


@each_transform
@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((W, X, X[:4]), ValueError, "'1' of batch holds 4 samples and leaf '0' of batch holds 5"),
        ((W,), TypeError, "batch holds no tensor"),
        ((W, X, 0.5), TypeError, "got float 0.5; let f close over"),
        ((W, X, X.sum()), TypeError, r"samples along dim 0, got .* shape \(\)"),
        (({}, X), ValueError, "params holds no tensor"),
        (({"n": W.long()}, X), TypeError, "leaf 'n' of params must be a real floating-point"),
        ((W.cfloat(), X), TypeError, "view_as_real"),
        ((nn.Linear(3, 4), X), TypeError, r"use params_of\(module\)"),
    ],
)
def test_bad_arguments(transform, args, error, message):
    with pytest.raises(error, match=message):
        transform(linear)(*args)
    with pytest.raises(error, match=message):
        vmap(lambda _: transform(linear)(*args))(X)


@each_transform
@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"weights": W}, ValueError, "key 'weights', which the module lacks"),
        ({"weight": W.T}, ValueError, r"shape \(3, 4\), but the module's has shape \(4, 3\)"),
        ([W], TypeError, "must be a dict when f is a module"),
    ],
)
def test_params_that_do_not_match_the_module(transform, params, error, message):
    with pytest.raises(error, match=message):
        transform(nn.Linear(3, 4))(params, X)


def test_params_that_are_not_named_or_name_a_tied_weight_twice():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    module[1].weight = module[0].weight
    with pytest.raises(TypeError, match=r"use params_of\(module\)"):
        ntk(module)(module.parameters(), X)
    with pytest.raises(TypeError, match=r"use params_of\(module\)"):
        ntk(lambda params, x: x)(module.named_parameters(), X)
    with pytest.raises(TypeError, match="view_as_real"):
        ntk(module)({"0.bias": torch.ones(3, dtype=torch.complex64)}, X)
    with pytest.raises(ValueError, match=r"both '0\.weight' and '1\.weight', which are tied"):
        ntk(module)(module.state_dict(), X)


@each_transform
def test_bad_options(transform):
    with pytest.raises(TypeError, match="takes a function"):
        transform(W)
    with pytest.raises(TypeError, match="bare int 1"):
        transform(linear, 1)
    with pytest.raises(ValueError, match="chunk_size must be at least 1"):
        transform(linear, chunk_size=0)
    with pytest.raises(IndexError, match="index 4"):
        transform(linear, lambda x, label: label)(W, X, torch.arange(5))
    with pytest.raises(TypeError, match="has no derivative"):
        transform(lambda w, x: (w @ x).argmax())(W, X)


@each_transform
@pytest.mark.parametrize("chunk_size", [None, 1, 2])
def test_booleans_that_select_unequal_numbers(transform, chunk_size):
    flags = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0], [1, 1, 0, 0]]).bool()
    with pytest.raises(ValueError, match="equally many"):
        transform(linear, lambda x, own: own, chunk_size=chunk_size)(W, X[:3], flags)


@pytest.mark.parametrize(
    "module",
    [
        nn.LSTM(3, 3),
        nn.MultiheadAttention(4, 2),
        nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 4), 1),
        nn.Sequential(nn.Linear(3, 4), nn.TransformerEncoderLayer(4, 2, 4)),
    ],
    ids=lambda module: type(module).__name__,
)
def test_batch_first_false(module):
    with pytest.raises(ValueError, match="batch_first=False"):
        per_sample_norms(module)


def test_module_that_loses_the_batch_dim():
    module = nn.Sequential(nn.Linear(3, 4), nn.Flatten(0))
    with pytest.raises(ValueError, match="does not have the batch along dim 0"):
        ntk(module)(params_of(module), X)


def test_several_outputs():
    def f(w, x):
        return {"a": w @ x, "b": x}

    for function in (per_sample_jacrev(f, flat=True), per_sample_norms(f), ntk(f)):
        with pytest.raises(ValueError, match=r"needs one output tensor.*\['a', 'b'\]"):
            function(W, X)


def test_bad_aux_randomness_against_and_group():
    with pytest.raises(TypeError, match=r"must return a pair \(output, aux\)"):
        per_sample_jacrev(linear, has_aux=True)(W, X)
    with pytest.raises(ValueError, match="randomness must be"):
        per_sample_norms(linear, randomness="yes")
    with pytest.raises(TypeError, match=r"against=\(x,\)"):
        ntk(linear)(W, X, against=X)
    with pytest.raises(ValueError, match=r"tuple of 1, one entry .* got a tuple of 2"):
        ntk(linear)(W, X, against=(X, X))
    with pytest.raises(ValueError, match=r"shape \(4, 1\) for some samples and \(4, 2\)"):
        ntk(linear, trace=True)(W, torch.ones(5, 3, 1), against=(torch.ones(5, 3, 2),))
    with pytest.raises(TypeError, match="group must be a process group"):
        ntk(linear, group=0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (per_sample_jacrev(linear, chunk_size=100), r"Jacobian .* 3,725,290\.3 GiB.*use ntk"),
        (ntk(linear, chunk_size=100), r"kernel .* 3,725,290,298\.5 GiB.*trace=True"),
    ],
)
def test_result_larger_than_memory(function, message):
    with pytest.raises(ValueError, match=message):
        function(torch.ones(1000, 1000), torch.ones(1000).expand(10**6, -1))


def test_backward_pass_larger_than_memory():
    norms = per_sample_norms(lambda w, x: (w.sum() * x).expand(10**4))
    with pytest.raises(ValueError, match=r"GiB.*smaller chunk_size"):
        norms(torch.ones(10**6), torch.ones(10**4))


def test_result_larger_than_memory_only_under_vmap():
    ensemble = torch.ones(1).expand(10**4, 10**6)
    with pytest.raises(ValueError, match=r"shape \[10000, 5000, 1, 1000000\]"):
        vmap(per_sample_jacrev(lambda w, x: w[0] * x, chunk_size=1), (0, None))(
            ensemble, torch.ones(5000)
        )
