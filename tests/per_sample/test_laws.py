from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.func import jacrev

from functx import (
    clipped_grad,
    ntk,
    per_sample_jacrev,
    per_sample_linearize,
    per_sample_norms,
    ravel_pytree,
)
from functx._per_sample.jacobian import gram as contraction
from tests import nesting
from tests.per_sample.zoo import gram, randn, traced_gram

pytestmark = pytest.mark.usefixtures("as_if_large")


def mlp(params, x, _):
    return (params[1] @ F.linear(x, params[0]).tanh()).sin()


def tokens(params, x, ids):
    """A tied embedding and a convolution, with a complex output."""
    h = F.conv1d((F.embedding(ids, params[0]) + x[:5]).T, params[1], padding=1).T.tanh()
    y = F.linear(h, params[0]).sum(0)
    return torch.complex(y[:2], y[2:4].sin())


def label(x, ids):
    return ids.flatten()[:1]


def dense(f, w1, w2, x, ids):
    """The Jacobian of each sample's labelled output, by a loop of `jacrev`."""

    def real(params, x, ids):
        y = f(params, x, ids)
        y = torch.view_as_real(y) if y.is_complex() else y[:, None]
        return (y * (torch.arange(len(y)) == label(x, ids))[:, None]).sum(0)

    trees = [jacrev(real)((w1, w2), x[i], ids[i]) for i in range(len(x))]
    J = torch.stack([torch.cat([leaf.flatten(1) for leaf in tree], 1) for tree in trees])
    return J if J.shape[1] == 1 else torch.complex(J[:, :1], J[:, 1:])


def calling(transform, f, **options):
    return lambda w1, w2, x, ids: transform(f, label, **options)((w1, w2), x, ids)


def arguments(f):
    ids = torch.tensor([[0, 1], [1, 1], [1, 0]])
    if f is mlp:
        return randn(3, 4) / 2, randn(3, 3) / 2, randn(3, 4), ids
    return randn(24, 5) / 2, randn(5, 5, 3) / 4, randn(3, 5), ids


def through_members(f, mask, **options):
    """The members of `SampleJacobian` that no other transform is made of, in one vector."""

    def members(params, x, ids):
        y, J = per_sample_linearize(f, mask, **options)(params, x, ids)
        w, v = x[:, :1], ravel_pytree(params)[0]
        trees = J.vjp(w), J.square_sum(w)
        return torch.cat(
            [J.jvp(v)[:, 0], *[ravel_pytree(tree)[0][::23] + 0 * y[0] for tree in trees]]
        )

    return members


def plain_members(f, w1, w2, x, ids):
    J, w = dense(f, w1, w2, x, ids)[:, 0], x[:, 0]
    v = torch.cat([w1.flatten(), w2.flatten()]).to(J.dtype)
    return torch.cat([J @ v, (w.to(J.dtype) @ J)[::23], (w @ (J * J.conj()).real)[::23]])


def clipping_sides(f, limit, **options):
    def loss(params, x, ids):
        return f(params, x, ids).real.sum()[None].expand(2)

    def ours(w1, w2, x, ids):
        clipped = clipped_grad(lambda *args: loss(*args)[0], limit, **options)
        grads, losses, norms = clipped((w1, w2), x, ids)
        return torch.cat([ravel_pytree(grads)[0][::7], losses, norms]).to(x.dtype)

    def plain(w1, w2, x, ids):
        J = dense(loss, w1, w2, x, ids)[:, 0]
        losses = torch.stack([loss((w1, w2), *sample)[0] for sample in zip(x, ids, strict=True)])
        norms = J.square().sum(1).sqrt()
        return torch.cat([((limit / norms.clamp(min=limit)) @ J)[::7], losses, norms])

    return ours, plain


SPELLINGS = {
    "jacobian": (per_sample_jacrev, {"flat": True}, lambda J: J),
    "norms": (per_sample_norms, {}, lambda J: (J * J.conj()).real.sum(-1).sqrt()),
    "kernel": (ntk, {}, lambda J: gram(J, J)),
    "trace": (ntk, {"trace": True}, lambda J: traced_gram(J, J)),
}


def sides(name, f, **more):
    transform, options, finish = SPELLINGS[name]
    ours = calling(transform, f, **options, **more)

    def plain(*args):
        return finish(dense(f, *args))

    if name != "jacobian":
        return ours, plain
    step = 5 if f is mlp else 23  # The harness takes Jacobians of Jacobians of what it is given.
    return lambda *args: ours(*args)[..., ::step], lambda *args: plain(*args)[..., ::step]


@pytest.mark.parametrize("name", ["jacobian", "norms", "kernel"])
def test_is_lawful(name):
    nesting.assert_lawful(*sides(name, mlp), *arguments(mlp), fullgraph=True)


@pytest.mark.parametrize("name", SPELLINGS)
def test_tokens_and_chunks_nest(name, monkeypatch):
    monkeypatch.setattr(contraction, "_factors_are_cheaper", lambda *_: name == "kernel")
    f, plain = sides(name, tokens, chunk_size=2)
    nesting.assert_nests(f, plain, *arguments(tokens), depth=2)
    nesting.assert_autograd(f, plain, *arguments(tokens))


def test_members_are_lawful():
    sides = calling(through_members, mlp), partial(plain_members, mlp)
    nesting.assert_lawful(*sides, *arguments(mlp), fullgraph=True)


def test_clipped_grad_is_lawful():
    nesting.assert_lawful(*clipping_sides(mlp, 3.0), *arguments(mlp), fullgraph=True)


def test_members_and_clipping_nest_with_tokens_and_chunks():
    members = calling(through_members, tokens, chunk_size=2), partial(plain_members, tokens)
    for f, plain in [members, clipping_sides(tokens, 8.0, chunk_size=2)]:
        nesting.assert_nests(f, plain, *arguments(tokens), depth=1)
        nesting.assert_autograd(f, plain, *arguments(tokens))


def test_generates_code():
    nesting.assert_generates_code(*sides("norms", mlp), *arguments(mlp), fullgraph=True)
