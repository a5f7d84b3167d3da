"""Reading a graph as a chain of sparse matrices gives its Jacobian, with few products.

These tests skip the choice between elements and colours, so that they can be small.
"""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import linalg
from torch.func import grad, vmap
from torch.testing import assert_close

from functx import segment_reduce, transformable
from functx._sparse.elements.assembly import assembled, blocks_of
from functx._sparse.elements.kept import Layouts
from functx._sparse.elements.reading import read
from functx._sparse.elements.rules import RULES
from functx._torch.recording import record
from tests.sparse import test_compositions
from tests.sparse.oracles import dense_jacobian, point

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")  # in torch's own ops

E, NODES = 11, 7
CELLS = (torch.arange(E)[:, None] * torch.tensor([1, 2, 3]) + torch.tensor([0, 1, 3])) % NODES
IDS, FIXED = CELLS.flatten(), torch.arange(NODES) % 3 == 0
W = torch.linspace(-1, 2, E * 9, dtype=torch.float64).sin().view(E, 3, 3)
EYE = torch.eye(3, dtype=torch.float64)


def assert_assembles(f, x, most=None):
    """`f`'s chain gives its dense Jacobian, and no stage takes more than `most` products."""
    call = record(lambda x: (transformable(f)(x.clone()).flatten(), []), x)
    wanted, graph = dense_jacobian(f, x), read(call.end, call.start)
    if graph is None:
        assert most is None and not wanted.any()
        return
    layouts = Layouts(*torch.ones_like(wanted).nonzero().T.cpu())
    layout = layouts.of(graph.chain, graph.indices, x.dtype, x.device)
    got = assembled(blocks_of(graph, None), layout, None)[0]
    assert_close(got.view_as(wanted), wanted, rtol=1e-10, atol=1e-10)
    assert most is None or max(s.products for s in graph.chain.stages.values()) <= most


def scattered(shares):
    return shares.new_zeros(NODES).index_add(0, IDS, shares.flatten())


def matrix(v):
    return 4 * EYE + v[:, :, None] * v[:, None].cos() + 0.3 * W


def symmetric(v):
    return matrix(v) @ matrix(v).mT


# Each maps `[E, 3]` to `[E, 3]`, one element at a time.
ELEMENTS = {
    "elementwise": lambda v: torch.where(v > 0, v.exp(), -v).tanh() / (1 + v**2) - v.clamp(min=0),
    "activations": lambda v: F.softplus(v) * F.gelu(v) + F.silu(v) * v.sigmoid() + F.elu(v),
    "alpha": lambda v: torch.add(v, v.sin(), alpha=2) - torch.sub(v, v, alpha=3) + (1 - v),
    "sums": lambda v: v * v.sum(-1, True) + v.mean(1)[:, None] * v.prod(1, True),
    "extremes": lambda v: v * v.amax(1, True) + v.min(-1, True).values + v.logsumexp(1, True),
    "moments": lambda v: v * v.var(1, keepdim=True) + torch.var_mean(v, 1, keepdim=True)[1],
    "norm": lambda v: v / (1 + linalg.vector_norm(v, dim=-1, keepdim=True)),
    "along": lambda v: v.softmax(1).cumsum(-1) * v.log_softmax(-1) + (v + W[:, 0]).sort(1).values,
    "reorder": lambda v: v.sin().roll(1, 1) * v.cos().flip(-1),
    "expand": lambda v: (v[:, None].expand(E, 3, 3) * W).sin().sum(1),
    "cross": lambda v: linalg.cross(v, v.sin() + W[:, 0]),
    "columns": lambda v: torch.stack([v[:, 0] * v[:, 1], v[..., -1].exp(), W[:, 0, 0]], -1),
    "unbind": lambda v: torch.stack([a * b for a in v.sin().unbind(1) for b in [v[:, 0]]]).T,
    "split": lambda v: torch.cat([W[:, 0, :1], v.exp().split([1, 2], 1)[1] * v[:, :1]], 1),
    "pad": lambda v: F.pad(v.sin(), (-1, 1)) * F.pad(v.cos()[:, :2], (1, 0), value=2.0),
    "small index": lambda v: v.sin()[:, [1, 2, 0]] * v.cos().index_select(1, CELLS[0] % 3),
    "own index": lambda v: v.sin().gather(1, CELLS % 3).scatter_add(1, CELLS % 2, v * v),
    "pick": lambda v: v * v.sin()[torch.arange(E), IDS[:E] % 3][:, None],
    "put": lambda v: v.sin().index_put((torch.arange(E), IDS[:E] % 3), v[:, 0] ** 2),
    "matmul": lambda v: (W @ v.sin()[..., None])[..., 0] * (v @ W[0]) * (W[1] @ v.T).T,
    "einsum": lambda v: torch.einsum("eij,ej,ek,k->ei", W, v, v, W[0, 0]),
    "linear": lambda v: F.linear(v.sin(), W[0], W[1, 0]) * (v @ W[2, 0])[:, None],
    "baddbmm": lambda v: torch.baddbmm(v[:, None], matrix(v), matrix(v)).sum(1),
    "addmv": lambda v: v * torch.addmv(v[:, 0], v.sin(), W[0, 0])[:, None],
    "diagonal": lambda v: (v.sin().diag_embed() @ matrix(v)).tril().diagonal(0, -2, -1),
    "permute": lambda v: matrix(v).permute(2, 0, 1).sin().transpose(0, -1).sum(0).reshape(E, 3),
    "repeat": lambda v: v.sin().repeat(2, 1, 2).sum(0).view(E, 3, 2).prod(-1),
    "inverse": lambda v: linalg.inv(matrix(v)).sum(1) * linalg.det(matrix(v))[:, None],
    "slogdet": lambda v: v * linalg.slogdet(matrix(v))[1][:, None],
    "solve": lambda v: linalg.solve(matrix(v), v) + linalg.solve(W + 3 * EYE, v[..., None])[..., 0],
    "cholesky": lambda v: torch.cholesky_solve(v[..., None], linalg.cholesky(symmetric(v)))[..., 0],
    "lu": lambda v: linalg.lu_solve(*linalg.lu_factor(matrix(v)), v[..., None])[..., 0],
    "spectra": lambda v: linalg.eigvalsh(symmetric(v)) + linalg.svdvals(matrix(v)),
    "vmap": vmap(lambda v: torch.outer(v, v.sin()) @ v + torch.dot(v, v)),
    "vmap of grad": vmap(grad(lambda v: (v[0] * v[1:].tanh()).sum() ** 2)),
    "in place": lambda v: v.mul_(2).add_(v.sin().sum(1, True).detach()).exp_(),
    "types": lambda v: (v.sin() * (v > 0)).to(torch.float64, copy=True).contiguous(),
}


@pytest.mark.parametrize("name", ELEMENTS)
def test_elements_stay_apart(name):
    def f(u):
        return scattered(ELEMENTS[name](u[CELLS] + W[:, 1]))

    assert_assembles(f, point(NODES), most=3)
    if name != "in place":
        assert_assembles(grad(lambda u: f(u).sin()[CELLS].prod(1).sum()), point(NODES), most=3)


def bend(v):
    return v.sin() * v.sum(1, keepdim=True)


GATHERS = {
    "index": lambda u: u[CELLS],
    "negative": lambda u: u[CELLS - NODES],
    "int32": lambda u: u[CELLS.int()],
    "list": lambda u: u[IDS.tolist()].view(E, 3),
    "transposed": lambda u: u[CELLS.T].exp().T,
    "by corner": lambda u: torch.stack([u[corner] for corner in CELLS.T], 1),
    "gather": lambda u: u.gather(0, IDS).view(E, 3),
    "expanded": lambda u: u[:, None].expand(-1, 3).gather(-2, CELLS),
    "index_select": lambda u: u.index_select(0, IDS).view(E, 3),
    "take": lambda u: u.take(CELLS),
    "embedding": lambda u: F.embedding(CELLS, u[:, None]).sum(-1),
    "two indices": lambda u: torch.stack([u, u * u])[CELLS % 2, CELLS],
    "apart": lambda u: torch.stack([u, u * u])[None][0 * CELLS, :, CELLS].sum(-1),
    "repeat_interleave": lambda u: u[CELLS[:, 0]].repeat_interleave(3).view(E, 3),
    "where": lambda u: torch.where(FIXED, 1.0, u)[CELLS],
    "assigned": lambda u: u.index_put_((FIXED,), u.new_ones(()))[CELLS],
    "free nodes": lambda u: u.new_ones(NODES).index_put((~FIXED,), u[:4])[CELLS],
    "appended": lambda u: torch.cat([u.new_ones(2), u[1:-1].exp()])[CELLS],
    "shared unknown": lambda u: u[CELLS] * u[:1].exp().expand(E, 1),
    "two fields": lambda u: u[CELLS] * u.exp()[CELLS.flip(1)],
}

SCATTERS = {
    "index_add": lambda s, u: u.sin().index_add(0, IDS, s.flatten(), alpha=-0.5),
    "in place": lambda s, u: torch.zeros_like(u).index_add_(0, IDS, s.flatten()),
    "by corner": lambda s, u: u.index_add(0, CELLS[:, 0], s[:, 0]).index_add(
        0, CELLS[:, 1], -s[:, 1]
    ),
    "scatter_add": lambda s, u: u.scatter_add(0, IDS, s.flatten()),
    "scatter_reduce": lambda s, u: u.scatter_reduce(
        0, IDS[:4], s.flatten()[:4], "sum", include_self=False
    ),
    "index_put": lambda s, u: u.index_put((CELLS,), s, accumulate=True),
    "broadcast": lambda s, u: u.index_put((CELLS,), s[:, :1], accumulate=True),
    "overwrite": lambda s, u: u.scatter(0, IDS[:3], s[4]).index_copy(0, IDS[1:2], s[0, :1]),
    "segment_reduce": lambda s, u: segment_reduce(s.flatten(), IDS, "sum", NODES),
    "segment mean": lambda s, u: segment_reduce(s, CELLS[:, 0], "mean"),
    "where": lambda s, u: torch.where(FIXED, u - 1, scattered(s)),
    "assigned": lambda s, u: scattered(s).index_put_((FIXED,), u[FIXED] ** 2),
    "filled": lambda s, u: scattered(s).index_fill(0, IDS[:2], 0).masked_fill(FIXED, 0),
    "free nodes": lambda s, u: scattered(s)[~FIXED],
    "other terms": lambda s, u: (scattered(s) - u.exp()).tanh() + scattered(s * s).roll(1),
    "constraint": lambda s, u: torch.cat([scattered(s), u.square().mean()[None]]),
    "two rounds": lambda s, u: scattered(bend(scattered(s)[CELLS])),
    "none": lambda s, u: s,
}


@pytest.mark.parametrize(
    ("gather", "scatter"),
    [*((name, "where") for name in GATHERS), *(("index", name) for name in SCATTERS)],
)
def test_spellings(gather, scatter):
    def f(u):
        return SCATTERS[scatter](bend(GATHERS[gather](u.clone())), u)

    assert_assembles(f, point(NODES), most=3)
    assert_assembles(grad(lambda u: f(u).cos().sum()), point(NODES), most=None)


def test_fields_of_vectors():
    def f(u):
        shares = (W @ u.view(NODES, 2)[CELLS]).sin()
        inside = u.new_zeros(NODES, 2).index_add(0, IDS, shares.flatten(0, 1))
        across = u.new_zeros(2, NODES).index_add(1, IDS, u.view(2, -1)[:, IDS].cos())
        return torch.where(FIXED[:, None], 0, inside) + across.T

    assert_assembles(f, point(2 * NODES), most=NODES)


@pytest.mark.parametrize(
    "element",
    [
        lambda v: v - v.mean(0),
        lambda v: v.sin() * v.cos().view(3, E).T,
        lambda v: v.sin().flatten().roll(1).view(E, 3) * v,
        lambda v: v.sin().roll(1) * v,
        lambda v: v.sin().cumsum(0),
        lambda v: v.sin().index_fill(0, CELLS[:, 0], v[0, 0]),
        lambda v: v @ (v.T @ v),
        lambda v: F.pad(v.sin(), (0, 0, -1, 1)) * v,
        lambda v: v.sin()[:1].repeat(E, 1) * v,
        lambda v: F.avg_pool1d(v.T, 3, 1, 1).T,
        lambda v: F.embedding(CELLS[:, 0], v.sin(), padding_idx=1),
        lambda v: v.scatter_reduce(0, CELLS, v.sin(), "amax"),
    ],
)
def test_mixed_elements_are_not_taken_as_apart(element):
    assert_assembles(lambda u: scattered(element(u[CELLS] + W[:, 0])), point(NODES))


def test_a_custom_function_is_not_known_by_its_name():
    class Sin(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda v: v.flip(0))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, cotangent: cotangent.flip(0))

    for function in (Sin, type("Tanh", (Sin,), {})):  # `TanhBackward` has a rule of its own.
        assert_assembles(lambda u, f=function: scattered(f.apply(u[CELLS].cos())), point(NODES))


def test_every_rule_names_a_node_of_torch():
    nodes = {name.rstrip("0123456789") for name in dir(torch._C._functions)}
    assert [name for name in RULES if "::" not in name and f"{name}Backward" not in nodes] == []


@settings(max_examples=80)
@given(test_compositions.programs, st.integers(0, 2**16), st.booleans())
def test_random_programs(program, seed, of_gradient):
    torch.manual_seed(seed)
    f = test_compositions.compose(program)
    g = grad(lambda x: f(x).cos().sum()) if of_gradient else f
    assert_assembles(g, point(*test_compositions.SHAPE))
