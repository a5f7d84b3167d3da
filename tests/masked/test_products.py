"""The work that a masked Jacobian does follows what is selected."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import jacrev, vmap
from torch.testing import assert_close

from functx import masked_jacfwd, masked_jacrev
from functx._torch.wrappers import whole_batch
from tests.nesting import loop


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
    def f(x):
        y = x.sin()
        y.register_hook(lambda cotangent: shapes.append(tuple(whole_batch(cotangent).shape)))
        return y + 1

    shapes, xs = [], torch.randn(7, 50)
    jacobian = masked_jacrev(f, [4, 9, 2], chunk_size=chunk_size)
    assert_close(vmap(jacobian)(xs), xs.cos().diag_embed()[:, [4, 9, 2]])
    assert shapes == wanted


def test_a_custom_backward_gets_each_examples_own_cotangent():
    shapes, xs = [], torch.randn(2, 7, 50)
    jacobian = masked_jacrev(lambda x: Spy.apply(x.sin(), shapes.append) * 2, [4, 9, 2])
    assert_close(vmap(vmap(jacobian))(xs), 2 * xs.cos().diag_embed()[..., [4, 9, 2], :])
    assert shapes == [(2, 7, 3, 50)]


def test_a_backward_pass_that_fails_runs_once():
    def fail(_):
        calls.append(1)
        raise RuntimeError("file vmap_model.pt is corrupt")

    calls = []
    with pytest.raises(RuntimeError, match="is corrupt"):
        vmap(masked_jacrev(lambda x: Spy.apply(x, fail), [1]))(torch.randn(2, 3))
    assert len(calls) == 1


SHARING = {
    "arithmetic": lambda y, z: -(((y + z - z * y) / (2 + z**2)) ** 3) / (y**2 + 2) ** z,
    "reductions": lambda y, z: y.sum(0) * z.mean(1) + y.sum() * z.mean(),
    "products": lambda y, z: torch.addmm(y[0], y, z) @ z @ y[1] + torch.bmm(y[None], z[None])[0],
    "convolution": lambda y, z: F.conv1d(y[None], z[:, :, None], z[0]),
    "copies": lambda y, z: y.clone().float().double().t().reshape(-1)[1:].expand(2, -1),
    "moves": lambda y, z: torch.cat([torch.stack([y, z]).permute(1, 2, 0).transpose(0, 1)] * 2),
    "gather": lambda y, z: y.gather(0, z.argsort(0)).unsqueeze(0).squeeze(),
    **{
        name: lambda y, z, name=name: getattr(F, name)(y)
        for name in ("relu", "leaky_relu", "gelu", "silu", "softplus", "tanh", "sigmoid")
    },
    "waves": lambda y, z: y.exp() + y.sin() + z.cos(),
}


@pytest.mark.parametrize("name", SHARING)
@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
def test_steps_that_take_a_shared_cotangent(name, in_dims):
    def f(y, z):
        return SHARING[name](y, z).flatten()

    def plain(y, z):
        return torch.autograd.functional.jacobian(lambda *a: f(*a)[[0, 2]], (y, z))

    args = [torch.randn((3, 3) if dim is None else (2, 3, 3)).double() for dim in in_dims]
    got = vmap(masked_jacrev(f, [0, 2], argnums=(0, 1)), in_dims)(*args)
    assert_close(got, loop(plain, in_dims)(*args))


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
        y.register_hook(lambda g: g.new_tensor(g.tolist()))
        return y

    x = torch.randn(4)
    assert_close(masked_jacrev(f, [1, 2], chunk_size=1)(x), x.cos().diag()[1:3])


@pytest.mark.parametrize("tracked", [False, True])
def test_chunks_fill_the_result_unless_it_is_differentiated(tracked):
    xs = torch.randn(2, 6, requires_grad=tracked)
    with torch.profiler.profile(acc_events=True) as profile:
        got = vmap(masked_jacrev(torch.sin, chunk_size=2))(xs)
    assert_close(got, vmap(jacrev(torch.sin))(xs))
    assert any(event.name == "aten::cat" for event in profile.events()) == tracked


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
