import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from functx import Clipped, clipped_grad, ravel_pytree
from tests.per_sample.zoo import allocations, looped_jacobian, randn, without_vmap

WORDS, WIDTH = 300, 256  # large enough to be factored as a real model is


def loss(w, x):
    return (w @ x).sin().sum()


@pytest.mark.filterwarnings("ignore:.* ran the samples one at a time")
@settings(max_examples=60)
@given(
    seed=st.integers(0, 99),
    tokens=st.integers(1, 4),
    dropout=st.booleans(),
    autocast=st.booleans(),
    tied=st.booleans(),
    cancelling=st.sampled_from([None, 1.0, 1 + 1e-6, 1.001, 1.1]),
    poison=st.sampled_from([None, math.nan, math.inf, 1e30]),
    max_norm=st.sampled_from([1e-6, 1.0, 300.0]),
    loop=st.booleans(),
)
def test_no_sample_adds_more_than_max_norm(
    seed, tokens, dropout, autocast, tied, cancelling, poison, max_norm, loop
):
    def f(p, ids, gain, weight):
        h = F.dropout(F.embedding(ids, p["embed"]), 0.5, dropout) * gain
        mixed = F.linear(h, p["mix"], p["bias"])
        if cancelling:
            mixed = 1e4 * (F.linear(h, p["mix"]) - F.linear(cancelling * h, p["mix"]))
        logits = F.linear(mixed, p["embed" if tied else "head"])
        return F.cross_entropy(logits, ids.flip(0)) * weight

    def total(weights):
        torch.manual_seed(seed)
        with torch.autocast("cpu", enabled=autocast):
            clipped = clipped_grad(without_vmap(f) if loop else f, max_norm, randomness="different")
            grads, _, norms = clipped(params, ids, gains, torch.tensor(weights))
        return ravel_pytree(grads)[0].double(), norms

    torch.manual_seed(seed)
    shapes = {"embed": (WORDS, WIDTH), "mix": (WIDTH, WIDTH), "bias": WIDTH, "head": (WORDS, WIDTH)}
    params = {name: torch.randn(shape) / 8 for name, shape in shapes.items()}
    ids, gains = torch.randint(3, (3, tokens)), torch.tensor([1.0, poison or 1.0, 2.0])
    alone, norms = total([1.0, 0.0, 0.0])  # The other losses are weighed to nothing.
    assert alone.norm() <= max_norm * (1 + 1e-5)
    assert_close(alone.norm(), norms[0].double().clamp(max=max_norm), rtol=1e-5, atol=0)
    second, norms = total([0.0, 1.0, 0.0])
    assert second.norm() <= (max_norm * (1 + 1e-5) if norms[1].isfinite() else 0)
    assert total([1.0, 1.0, 1.0])[0].norm() <= 3 * max_norm * (1 + 1e-5)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_sample_that_is_not_finite_adds_nothing(value, chunk_size, as_if_large):
    w, x = randn(8, 8), randn(4, 8)
    x[2, 3] = value
    clipped = clipped_grad(loss, 0.5, chunk_size=chunk_size)
    grads, _, norms = clipped(w, x)
    assert_close(grads, clipped(w, x[[0, 1, 3]]).grads)
    assert norms.isfinite().tolist() == [True, True, False, True]


def test_keywords_a_mapping_and_aux():
    def f(w, x, *, scale, how, flag, missing):
        assert (how, flag, missing) == ("sum", True, None)
        return {"loss": scale * loss(w, x), "cache": object()}, {"n": 3, "x": x}

    w, x, scale = randn(3, 3), randn(4, 3), [1.0, 2.0, 3.0, 4.0]
    clipped = clipped_grad(f, np.float32(2), has_aux=True, chunk_size=3)
    result, aux = clipped(w, x.numpy(force=True), scale=scale, how="sum", flag=True, missing=None)
    J = looped_jacobian(loss, w, (x,)) * torch.tensor(scale)[:, None]
    losses = torch.stack([s * loss(w, row) for s, row in zip(scale, x, strict=True)])
    assert isinstance(result, Clipped)
    assert_close(
        result, (J.renorm(2, 0, 2).sum(0).view(3, 3), losses, J.norm(dim=1)), rtol=1e-6, atol=0
    )
    assert_close(aux, {"n": 3, "x": x})


def test_an_empty_batch_gives_zeros():
    grads, losses, norms = clipped_grad(loss, 1.0)(randn(3, 3), randn(0, 3))
    assert_close((grads, losses, norms), (0 * randn(3, 3), randn(0), randn(0)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_summed_in_float32(dtype):
    w, x = torch.ones(2, 2, dtype=dtype), torch.ones(3000, 2, dtype=dtype)
    grads, _, norms = clipped_grad(lambda w, x: (w @ x).sum(), 1.0)(w, x)
    assert_close((grads, norms), (torch.full((2, 2), 1500.0), torch.full((3000,), 2.0)))


@pytest.mark.parametrize("autocast", [False, True])
def test_no_gradient_of_a_sample_is_built_and_memory_follows_chunk_size(autocast):
    w, x = torch.randn(256, 256), torch.randn(4000, 256)
    with torch.autocast("cpu", enabled=autocast), allocations() as sizes:
        clipped_grad(lambda w, x: F.linear(x, w).sin().sum(), 1.0, chunk_size=200)(w, x)
    assert max(sizes) <= w.nbytes


@pytest.mark.parametrize("max_norm", [0, -1.0, math.inf, math.nan])
def test_max_norm_must_be_positive_and_finite(max_norm):
    with pytest.raises(ValueError, match="max_norm must be positive and finite"):
        clipped_grad(loss, max_norm)


@pytest.mark.parametrize("max_norm", [None, "1", True, torch.ones(2)])
def test_max_norm_must_be_a_number(max_norm):
    with pytest.raises(TypeError, match="max_norm must be a number"):
        clipped_grad(loss, max_norm)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda w, x: w @ x, ValueError, r"real scalar, got .* shape \(3,\); reduce it"),
        (lambda w, x: 1j * loss(w, x), ValueError, "must be a real scalar"),
        (lambda w, x: {"logits": w @ x}, ValueError, r"the keys \['logits'\].*its labels"),
        (lambda w, x: (loss(w, x), x), TypeError, "has_aux=True"),
        (lambda w, x: (w @ x).argmax(), TypeError, "has no derivative"),
    ],
)
def test_the_loss_must_be_a_scalar(f, error, message):
    with pytest.raises(error, match=message):
        clipped_grad(f, 1.0)(randn(3, 3), randn(4, 3))
