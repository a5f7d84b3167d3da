"""The work that a masked Jacobian does follows what is selected."""

import pytest
import torch
from torch.func import jacrev, vmap
from torch.testing import assert_close

from functx import masked_jacfwd, masked_jacrev
from functx._torch.wrappers import whole_batch


class Spy(torch.autograd.Function):
    """The identity, noting the shape, with all `vmap` dims, of each derivative that it passes."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, shapes):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.note = inputs[1]

    @staticmethod
    def backward(ctx, cotangent):
        ctx.note(tuple(whole_batch(cotangent).shape))
        return cotangent, None

    @staticmethod
    def jvp(ctx, tangent, _):
        ctx.note(tuple(whole_batch(tangent).shape))
        return tangent


@pytest.mark.parametrize(
    ("chunk_size", "wanted"), [(None, [(3, 50)]), (2, [(2, 50), (1, 50)]), (1, [(50,)] * 3)]
)
def test_a_batch_shares_one_cotangent_for_each_row(chunk_size, wanted):
    shapes, xs = [], torch.randn(7, 50)
    jacobian = masked_jacrev(
        lambda x: Spy.apply(x.sin(), shapes.append), [4, 9, 2], chunk_size=chunk_size
    )
    assert_close(vmap(jacobian)(xs), xs.cos().diag_embed()[:, [4, 9, 2]])
    assert shapes == wanted


@pytest.mark.parametrize(("chunk_size", "wanted"), [(None, [(3, 50)]), (2, [(2, 50), (1, 50)])])
def test_one_tangent_for_each_column(chunk_size, wanted):
    shapes, x = [], torch.randn(50)
    jacobian = masked_jacfwd(
        lambda x: Spy.apply(x, shapes.append).sin(), input_mask=[4, 9, 2], chunk_size=chunk_size
    )
    assert_close(jacobian(x), x.cos().diag()[:, [4, 9, 2]])
    assert shapes == wanted


def test_chunks_of_one_serve_a_backward_that_vmap_cannot_batch():
    def f(x):
        y = x.sin()
        y.register_hook(lambda g: torch.tensor(g.tolist()))
        return y

    x = torch.randn(4)
    assert_close(masked_jacrev(f, [1, 2], chunk_size=1)(x), x.cos().diag()[1:3])


@pytest.mark.parametrize("tracked", [False, True])
def test_chunks_fill_the_result_unless_it_is_differentiated(tracked, monkeypatch):
    xs = torch.randn(2, 6, requires_grad=tracked)
    wanted = vmap(jacrev(torch.sin))(xs)
    joined, cat = [], torch.cat
    monkeypatch.setattr(torch, "cat", lambda parts: joined.append(len(parts)) or cat(parts))
    assert_close(vmap(masked_jacrev(torch.sin, chunk_size=2))(xs), wanted)
    assert (3 in joined) == tracked


def test_refuses_what_cannot_fit(monkeypatch):
    monkeypatch.setattr("functx._core.memory.memory_bytes", lambda _: 2**20)
    x = torch.randn(1000)
    with pytest.raises(ValueError, match=r"this Jacobian would take.*select less with mask"):
        masked_jacrev(torch.sin)(x)
    with pytest.raises(ValueError, match="this Jacobian would take"):
        vmap(masked_jacrev(torch.sin, range(100)))(x.expand(10, -1))
    with pytest.raises(ValueError, match="this Jacobian would take"):
        masked_jacfwd(torch.sin, chunk_size=10)(x)
    with pytest.raises(ValueError, match="smaller chunk_size"):
        masked_jacfwd(torch.sum)(x)
    assert_close(masked_jacfwd(torch.sum, chunk_size=100)(x), torch.ones(1000))
    assert_close(masked_jacrev(torch.sin, range(100))(x), x.cos().diag()[:100])


@pytest.mark.parametrize("masked", [masked_jacrev, masked_jacfwd])
def test_refuses_terabytes_at_once(masked):
    with pytest.raises(ValueError, match=r"would take 14,901\.2 GiB"):
        masked(torch.sin)(torch.zeros(2_000_000))
