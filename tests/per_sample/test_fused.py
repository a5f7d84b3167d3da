"""Large batches, which run on torch's own kernels while they are differentiated just once."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad
from torch.testing import assert_close

import functx
from functx import per_sample_jacrev, per_sample_norms
from tests.per_sample.zoo import looped_jacobian, randn, weights

B, T, WIDTH = 4, 128, 64
GAIN, SHIFT, MASK = randn(WIDTH), randn(WIDTH), randn(T, T)


def attention(h, ids, images=1, **options):
    q = h.view(images, -1, 4, WIDTH // 4).transpose(1, 2)
    k = q[:, :2].cos() if options.get("enable_gqa") else q.cos()
    return F.scaled_dot_product_attention(q, k, k + 1, **options)


CASES = {
    "linear": lambda h, _: F.linear(h, MASK[:WIDTH, :WIDTH], h[0]),
    "linear of a transpose": lambda h, _: F.linear(
        h.view(2, WIDTH, -1).mT, MASK[:3, :WIDTH], h[0, :3]
    ),
    "addmm": lambda h, _: torch.addmm(h[0], h, MASK[:WIDTH, :WIDTH]).relu_(),
    "scaled addmm": lambda h, _: torch.addmm(SHIFT, h, MASK[:WIDTH, :WIDTH], beta=2, alpha=0.5),
    "frozen layer norm": lambda h, _: F.layer_norm(h, [WIDTH], GAIN, SHIFT, 0.1).mul_(2),
    "layer norm of all dims": lambda h, _: torch.layer_norm(h, h.shape),
    "layer norm with a weight of the sample": lambda h, _: F.layer_norm(h, [WIDTH], h[0].detach()),
    "trained layer norm": lambda h, _: F.layer_norm(h, [WIDTH], h[0], h[1]),
    "attention": lambda h, ids: attention(h, ids, is_causal=True, scale=0.3),
    "grouped attention": lambda h, ids: attention(h, ids, 2, enable_gqa=True),
    "a shared mask": lambda h, ids: attention(h, ids, 2, attn_mask=MASK[: T // 2, : T // 2]),
    "a mask of the sample": lambda h, ids: attention(
        h, ids, attn_mask=(ids > 9)[:, None] & (ids > 5)
    ),
    "a trained mask": lambda h, ids: attention(h, ids, attn_mask=h @ h.T),
    "mean cross entropy": lambda h, ids: F.cross_entropy(h, ids, ignore_index=3),
    "summed cross entropy": lambda h, ids: F.cross_entropy(h, ids, reduction="sum") / T,
    "shared labels": lambda h, _: F.cross_entropy(h, torch.arange(T) // 2, reduction="none"),
    "weighed classes": lambda h, ids: F.cross_entropy(h, ids, GAIN.abs()),
    "smoothed labels": lambda h, ids: F.cross_entropy(h, ids, label_smoothing=0.1),
    "probabilities": lambda h, _: F.cross_entropy(h, h.softmax(1)),
    "in a checkpoint": lambda h, ids: functx.checkpoint(attention)(h, ids),
}


def arguments():
    return weights(w=(WIDTH, 3), b=(WIDTH,)), (randn(B, T, 3), torch.randint(WIDTH, (B, T)))


def through(layer):
    return lambda p, x, ids: layer(x @ p["w"].T + p["b"], ids)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("finish", [torch.sin, torch.positive], ids=["batched", "shared"])
@pytest.mark.parametrize("name", CASES)
def test_matches_a_loop(name, finish, outputs):
    def f(p, x, ids):  # Without the sine, the cotangents are the same for all samples.
        y = finish(through(CASES[name])(p, x, ids)).flatten()
        return torch.stack([y[at % len(y) :: 5].sum() for at in range(outputs)])

    params, batch = arguments()
    assert_close(per_sample_jacrev(f, flat=True)(params, *batch), looped_jacobian(f, params, batch))


@pytest.mark.parametrize("name", ["frozen layer norm", "attention", "mean cross entropy"])
def test_gives_way_to_higher_derivatives(name):
    def loss(p, x, ids):
        return through(CASES[name])(p, x, ids).sin().sum()

    def squared_gradient(p, x, ids):
        return torch.autograd.grad(loss(p, x, ids), p["b"], create_graph=True)[0].square().sum()

    def tangent(p, x, ids):
        with forward_ad.dual_level():
            y = loss(p, forward_ad.make_dual(x, x), ids)
            return forward_ad.unpack_dual(y).tangent

    def plain(p, x, ids):
        return (grad(functx.transformable(loss), 1)(p, x, ids) * x).sum()

    params, (x, ids) = arguments()
    for f, spelled in [(squared_gradient, squared_gradient), (tangent, plain)]:
        wanted = looped_jacobian(functx.transformable(spelled), params, (x, ids))
        assert_close(per_sample_jacrev(f, flat=True)(params, x, ids), wanted)

    def total(x):
        return per_sample_norms(loss)(params, x, ids).sum()

    (gradient,), step = torch.autograd.grad(total(x.requires_grad_()), x), 1e-6 * randn(B, T, 3)
    with torch.no_grad():
        difference = (total(x + step) - total(x - step)) / 2
    assert_close((gradient * step).sum(), difference, rtol=1e-5, atol=0)
