"""The transforms on functions that gather, treat each element apart, and scatter."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.func import functionalize, grad, jacrev, vmap
from torch.testing import assert_close

from benchmarks import meshes
from functx import Sparsity, hessian_sparsity, jacobian_sparsity, sparse_hessian, sparse_jacobian
from tests.nesting import (
    assert_autograd,
    assert_compiles,
    assert_dtypes,
    assert_duals_inside_transforms,
    assert_each_argument,
    assert_nests,
)
from tests.operators import operators_run
from tests.paths import only_fast_paths, slow_paths
from tests.sparse.oracles import dense_jacobian, point

NODES, EDGES, PADDING = 4, 7, 1000
FIRST = torch.arange(EDGES) % NODES
ENDS = torch.stack([FIRST, (FIRST + 1 + torch.arange(EDGES) % 2) % NODES], 1)
FIXED = torch.arange(NODES) == 2
LENGTHS = torch.linspace(0.5, 1.25, EDGES, dtype=torch.float64)[:, None]
FULL = torch.ones(NODES, NODES, dtype=torch.bool)


def residual(u, p, ends=ENDS, lengths=LENGTHS):
    at_ends = torch.where(FIXED, 0.5, u)[ends]
    shares = (at_ends * p).sin() * at_ends.sum(1, keepdim=True) * lengths.to(u.dtype)
    inside = torch.zeros_like(u).index_add(0, ends.flatten(), shares.flatten())
    return torch.where(FIXED, u, inside + u**2)


def energy(u, p):
    return ((u[ENDS] * p).sin().prod(1, keepdim=True) * LENGTHS.to(u.dtype)).sum() + (u**3).sum()


def crowded(mask):
    """`mask`, beside a block of many colours, so that elements pay in a problem this small."""
    block = torch.zeros(PADDING, PADDING, dtype=torch.bool)
    block[0] = block[:, 1] = True
    return Sparsity(torch.block_diag(mask, block))


CROWDED = crowded(FULL)


def by_elements(f, pattern=CROWDED, **options):
    """The dense Hessian of `energy`, or Jacobian of another `f`, taken in a `crowded` pattern."""
    rows, columns = pattern.to_dense()[:NODES].nonzero().T

    def padded(x, *args):
        y = f(x[:NODES], *args)
        return y if f is energy else F.pad(y, (0, PADDING))

    sparse = (sparse_hessian if f is energy else sparse_jacobian)(padded, pattern, **options)

    def dense(u, *args):
        values = sparse(F.pad(u, (0, PADDING)), *args).values[: len(rows)]
        places = (rows * NODES + columns).to(u.device)
        return values.new_zeros(NODES**2).scatter(0, places, values).view(NODES, NODES)

    return dense


def plain(f):
    return jacrev(grad(f) if f is energy else f)


def assert_right(pattern, *args):
    u, p = point(NODES), point(2)
    got = by_elements(residual, pattern, check=False)(u, p, *args)
    assert_close(got, dense_jacobian(lambda u: residual(u, p, *args), u))


def test_a_jacobian_nests():
    compared = by_elements(residual), plain(residual), point(NODES), point(2)
    with only_fast_paths():
        assert_nests(*compared, depth=2)
        assert_each_argument(*compared)
        assert_autograd(*compared)
        assert_dtypes(*compared)
        assert_duals_inside_transforms(*compared)


@pytest.mark.parametrize("f", [residual, energy])
def test_compiles_and_takes_elements_there(f):
    compared, u, p = by_elements(f), point(NODES), point(2)
    torch.compiler.reset()
    compiled = torch.compile(compared, backend="aot_eager", fullgraph=True)
    assert_close(compiled(u, p), plain(f)(u, p))
    with operators_run() as ran:
        compiled(u, p)
    assert ran["functx::assemble"] == 1


def test_compiled_derivatives():
    assert_compiles(by_elements(residual), plain(residual), point(NODES), point(2), fullgraph=True)


def test_compiled_code_follows_its_indices_and_its_pattern():
    u, p, ends = point(NODES), point(2), ENDS.clone()
    lacking = FULL.clone()
    lacking[0, 1] = False
    torch.compiler.reset()
    compiled = torch.compile(lambda f: f(u, p, ends), backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_close(compiled(by_elements(residual)), plain(residual)(u, p, ends))
        with pytest.raises(ValueError, match="misses an entry in column 1"):
            compiled(by_elements(residual, crowded(lacking)))
        ends[:, 1] = ends[:, 1].roll(4)


def test_a_compiled_stencil_needs_no_operator_and_follows_its_pattern():
    def stencil(u):
        edged = F.pad(u, (3, 3))
        return u.exp() - edged[:-6] - edged[2:-4] - edged[4:-2] - edged[6:]

    u = point(1500)
    wanted = u.exp().diag() - sum(torch.ones(1500 - abs(k)).diag(k) for k in (-3, -1, 1, 3))
    torch.compiler.reset()
    compiled = torch.compile(
        lambda pattern: sparse_jacobian(stencil, pattern)(u).values,
        backend="aot_eager",
        fullgraph=True,
        dynamic=False,
    )
    for corner in [(0, -1), (-1, 0)]:
        mask = wanted != 0
        mask[corner] = True
        assert_close(compiled(pattern := Sparsity(mask)), wanted[mask])
    with operators_run() as ran:
        compiled(pattern)
    assert (ran["scatter_add"], ran["functx::assemble"]) == (1, 0)
    mask[1, 2] = False
    with pytest.raises(ValueError, match="misses an entry in column 2"):
        compiled(Sparsity(mask))


def test_a_hessian_nests():
    compared = by_elements(energy), plain(energy), point(NODES), point(2)
    with only_fast_paths():
        assert_nests(*compared, depth=2)
        assert_autograd(*compared)


@pytest.mark.parametrize("f", [residual, energy])
def test_chunks_nest(f):
    with only_fast_paths():
        assert_nests(by_elements(f, chunk_size=1), plain(f), point(NODES), point(2), depth=1)


def test_a_mesh_and_a_scene_take_elements():
    residual, scene = meshes.residual_on(meshes.mesh(400, 3)), meshes.scene(8, 150)
    u, x = point(400).float(), scene.x.double()
    jacobian = sparse_jacobian(residual, jacobian_sparsity(residual)(u))
    hessian = sparse_hessian(scene.loss, hessian_sparsity(scene.loss)(x))
    w, v = torch.randn_like(u), torch.randn_like(x)
    with only_fast_paths():
        wanted = torch.autograd.functional.vjp(residual, u, w)[1]
        assert_close(w @ jacobian(u), wanted, rtol=0, atol=1e-5 * wanted.abs().max())
        assert_close(v @ hessian(x), torch.autograd.functional.vhp(scene.loss, x, v)[1])


def test_trees_and_two_kinds_of_element():
    pairs, triples = torch.randint(30, (5000, 2)), torch.randint(30, (4000, 3))

    def f(tree):
        u, v = tree["u"], tree["v"]
        first = torch.zeros_like(u).index_add(0, pairs[:, 0], (u[pairs] * v[pairs]).sin().sum(1))
        return first, v.index_put((triples,), u[triples].softmax(1), accumulate=True)

    x = point(60)
    with only_fast_paths():
        got = sparse_jacobian(f, torch.ones(60, 60).bool())({"u": x[:30], "v": x[30:]})
    assert_close(got.to_dense(), dense_jacobian(lambda x: f({"u": x[:30], "v": x[30:]}), x))


def test_a_pattern_serves_other_indices_constants_and_functions():
    pattern, ends = pickle.loads(pickle.dumps(CROWDED)), ENDS.clone()
    with only_fast_paths():
        assert_right(pattern, ends, LENGTHS * (FIRST[:, None] % 2))
        assert_right(pattern, ends)
        ends.data[:, 1] = FIRST.flip(0)  # This leaves no trace on the tensor.
        assert_right(pattern, ends)
        assert_right(pattern, ends.int())
        assert_right(pattern, ends[:-2], LENGTHS[:-2])
    u = point(NODES)
    assert_close(by_elements(torch.sin, pattern)(u), u.cos().diag())


def test_threads_share_a_pattern(device):
    def shifted_by(k):
        with device:
            assert_right(CROWDED, (ENDS + k) % NODES)

    with only_fast_paths(), ThreadPoolExecutor(4) as pool:
        list(pool.map(shifted_by, range(12)))


def test_what_is_kept_outlives_transforms_and_inference_mode():
    compared, u, p = by_elements(residual, crowded(FULL)), point(NODES), point(2)
    with torch.inference_mode():
        vmap(compared, (0, None))(point(2, NODES), p)
    assert_autograd(compared, plain(residual), u, p)
    assert_close(functionalize(compared)(u, p), plain(residual)(u, p))


@pytest.mark.parametrize("f", [residual, energy])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_missing_entry_is_caught(f, dtype):
    u, p = torch.linspace(0.3, 1, NODES, dtype=dtype), torch.tensor([0.7, 1.1], dtype=dtype)
    wanted = plain(f)(u, p)
    for row, column in [(0, 1), (3, 3), (2, 2)]:
        mask = wanted != 0
        mask[row, column] = False
        pattern = crowded(mask)
        with only_fast_paths():
            with pytest.raises(ValueError, match=f"misses an entry in column {column};"):
                vmap(by_elements(f, pattern), (0, None))(u.expand(2, -1), p)
            assert_close(by_elements(f, pattern, check=False)(u, p), wanted * mask)


def test_elements_that_cancel_need_no_entry():
    def f(u):
        shares = (u[ENDS[:, 1]] * LENGTHS[:, 0]).sin()
        return u.exp().index_add(0, FIRST, shares * 0.3).index_add(0, FIRST, -shares / 10 * 3)

    u = point(NODES)
    with only_fast_paths():
        assert_close(by_elements(f, crowded(torch.eye(NODES).bool()))(u), u.exp().diag())


def test_batched_indices_take_colours():
    u, p, ends = point(NODES), point(2), torch.stack([ENDS, (3 * ENDS) % NODES])
    with slow_paths() as messages:
        got = vmap(by_elements(residual), (None, None, 0))(u, p, ends)
    assert_close(got, torch.stack([jacrev(residual)(u, p, own) for own in ends]))
    assert "vmap gives each example other indices" in messages[0]


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # by torch 2.11, for a hook
def test_a_hook_that_mixes_elements_takes_colours():
    def f(u):
        shares = u[ENDS].sin().sum(1)
        shares.register_hook(lambda cotangent: cotangent.roll(1))
        return torch.zeros_like(u).index_add(0, FIRST, shares)

    u = point(NODES)
    with slow_paths() as messages:
        assert_close(by_elements(f, check=False)(u), dense_jacobian(f, u))
    assert "hook" in messages[0]
    torch.compiler.reset()
    compiled = torch.compile(by_elements(f, check=False), backend="aot_eager")
    assert_close(compiled(u), dense_jacobian(f, u))


def test_an_operation_with_no_rule_is_named_on_each_call():
    def f(u):
        shares = u[ENDS].sin().kthvalue(1, 1, True).values.prod(1)
        return torch.zeros_like(u).index_add(0, FIRST, shares)

    u, jacobian = point(NODES), sparse_jacobian(f, FULL)
    with slow_paths() as messages:
        for _ in range(2):
            assert_close(jacobian(u).to_dense(), dense_jacobian(f, u))
    assert ["Kthvalue may mix the elements" in message for message in messages] == [True] * 2


def test_a_hub_between_two_rounds_takes_colours():
    """On average an index is rare, but all elements meet at one."""
    count = 3000
    hub, own = torch.zeros(count).long(), torch.arange(count) % 64

    def f(u):
        sums = u.new_zeros(count).index_add(0, hub, u[own].sin())
        return u.index_add(0, own, sums[hub].cos())

    u = point(64)
    with slow_paths() as messages:
        got = sparse_jacobian(f, torch.ones(64, 64).bool())(u).to_dense()
    assert_close(got, dense_jacobian(f, u))
    assert "too many elements meet" in messages[0]
