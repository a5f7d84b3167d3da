"""The laws that every name keeps, the compiler, and the other transforms around the three."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, hessian, jacrev, jvp, linearize
from torch.testing import assert_close

import functx
from functx import cond, scan, while_loop
from tests.control.plain import PLAIN, backward, double, either_vmap, randn
from tests.nesting import assert_each_argument, assert_lawful, assert_nests, loop
from tests.paths import only_fast_paths

# The harness batches each with its entries rolled, which takes the other branch, or fewer steps.
X, W = double(1.5, -0.5), double(0.75, 1.25)


def branch(c):
    return lambda x, w: c.cond(x[0] > 0, lambda y: (w * y[0]).sqrt(), lambda y: y * w.log(), (x,))


def steps(c):
    def f(x, w):
        step = lambda y, left: ((y * w).sin() + left.sqrt(), left - 1)  # noqa: E731
        return c.while_loop(lambda y, left: left > 0, step, (x, x[0] + 0.75))

    return f


def scanned(c, **options):
    return lambda x, w: c.scan(lambda h, x: ((h * w + x).sin(), h * x), w, x, **options)


def saving(c):
    return scanned(c, checkpoint_every=1, reverse=True)


def branches_in_a_scan(c):
    return lambda x, w: c.scan(lambda h, x: (branch(c)(x, h), h * x), w, x[None])


@pytest.mark.parametrize("build", [branches_in_a_scan, steps])
def test_is_lawful(build):
    assert_lawful(build(functx), build(PLAIN), X, W, fullgraph=build is not steps)


@pytest.mark.parametrize("build", [scanned, saving])
def test_a_longer_scan_nests(build):
    assert_nests(build(functx), build(PLAIN), X, W, depth=2)


@pytest.mark.parametrize("build", [branch, steps, scanned])
def test_nests_around_functxs_vmap(build):
    def over(vmap, c):
        return lambda x, w: vmap(build(c), (0, None))(torch.stack([x, x.flip(0)]), w)

    assert_each_argument(over(functx.vmap, functx), over(loop, PLAIN), X, W, batched=[0], wrt=[1])


def compiled(f, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=fullgraph, backend="aot_eager")


@either_vmap
def test_a_compiled_branch_that_is_not_taken_gives_no_nan_and_no_bad_index(vmap):
    def run(c, over):
        def f(table, x, i):
            looked_up = lambda: (table.gather(0, i[None]) * x).sqrt().sum()  # noqa: E731
            return c.cond(i < 2, looked_up, lambda: x * table[0])

        return over(grad(f, (0, 1)), (None, 0, 0))

    args = W, X, torch.tensor([1, 5])
    assert_close(compiled(run(functx, vmap))(*args), run(PLAIN, loop)(*args))


def test_a_compiled_scan_may_checkpoint():
    assert_close(backward(compiled(saving(functx)))(X, W), backward(saving(PLAIN))(X, W))


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.add_(1),
        lambda y: y[:1].add_(1),
        lambda y: nn.functional.batch_norm(torch.eye(2), y, y + 1, training=True),
    ],
)
def test_a_compiled_branch_writes_only_if_it_is_taken(write):
    def f(x, y):
        return cond(x > 0, lambda: write(y).sum(), lambda: x)

    x, y = torch.tensor(-1.0), torch.zeros(2)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"did not make|ValueError"):
        compiled(f)(x, y)
    assert compiled(f, fullgraph=False)(x, y) == -1
    assert y.tolist() == [0, 0]


def test_a_compiled_branch_takes_modules_and_trees():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.BatchNorm1d(2)).eval()

    def f(x):
        return cond(x.sum() > 0, lambda: {"y": model(x), "x": x}, lambda: {"x": x, "y": x})

    x = torch.rand(3, 2)
    assert_close(compiled(f)(x), {"y": model(x), "x": x})


def test_a_loop_breaks_the_graph_and_runs_only_in_a_branch_that_is_taken():
    def f(x):
        return cond(x > 0, lambda: while_loop(lambda y: y < 9, lambda y: (2 * y,), (x,))[0], x.neg)

    assert_close(compiled(f, fullgraph=False)(X[1]), -X[1])
    assert_close(compiled(torch.vmap(f), fullgraph=False)(X), double(12, 0.5))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(f)(X[0])


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_linearize_takes_a_branch_and_refuses_a_batch_of_loops():
    f = lambda x: branch(functx)(x, W)  # noqa: E731
    assert_close(linearize(f, -X)[1](W), jvp(f, (-X,), (W,))[1])
    with pytest.raises(ValueError, match="no values in a trace"):
        linearize(torch.vmap(lambda x: steps(functx)(x, W)), torch.stack([X, -X]))


def torchs(c):
    def f(x, w):
        step = lambda n, own: (n - 1, {"y": (own["y"] * w).sin()})  # noqa: E731
        y = c.while_loop(lambda n, own: n > 0, step, (x[0] + 0.25, {"y": x.clone()}))[1]["y"]
        return c.cond(x[0] > 0, lambda y: (w * x[0]).sqrt() * y, lambda y: y.cos(), (y,))

    return f


@pytest.mark.parametrize(
    "around",
    [
        lambda f: torch.vmap(jacrev(functx.transformable(f), (0, 1)), (0, None)),
        lambda f: functx.vmap(jacrev(f, (0, 1)), (0, None)),
        lambda f: torch.vmap(jacrev(functx.checkpoint(f), (0, 1)), (0, None)),
    ],
    ids=["transformable", "vmap", "checkpoint"],
)
def test_torchs_control_flow_becomes_functxs(around):
    xs = torch.stack([X, X.flip(0)])
    with only_fast_paths():
        got = around(torchs(torch))(xs, W)
    assert_close(got, loop(jacrev(torchs(PLAIN), (0, 1)), (0, None))(xs, W))


def test_the_branch_of_an_exported_module():
    class Root(nn.Module):
        def forward(self, x):
            return torch.cond(x > 0, torch.sqrt, torch.neg, (x,))

    root = functx.transformable(torch.export.export(Root(), (X[0],)).module())
    assert_close(torch.vmap(grad(root))(double(-1, 4)), double(-1, 0.25))


def entrywise(c):
    over = torch.vmap if c is functx else lambda f: loop(f, (0,))
    return lambda x, w: over(lambda pair: branch(c)(pair, w) + steps(c)(pair, w)[0])(x.view(-1, 2))


@pytest.mark.parametrize("build", [branch, steps, scanned, entrywise, torchs])
def test_the_masked_and_sparse_transforms_and_roots_take_them(build):
    x = double(1.5, -0.5, -0.5, 2.0) if build is entrywise else X
    f, plain = (
        lambda x, c=c: functx.ravel_pytree(build(c)(x, W))[0]
        for c in (torch if build is torchs else functx, PLAIN)
    )
    jacobian = jacrev(plain)(x)
    assert_close(functx.masked_jacrev(f, [1])(x), jacobian[[1]])
    assert_close(functx.masked_jacfwd(f, [1])(x), jacobian[[1]])
    assert_close(functx.sparse_jacobian(f)(x).to_dense(), jacobian)
    curvature = functx.sparse_hessian(lambda x: f(x).sum())(x).to_dense()
    assert_close(curvature, hessian(lambda x: plain(x).sum())(x))
    root = functx.custom_root(lambda y, x: y - f(x), lambda _, x: plain(x))
    assert_close(jacrev(root, 1)(plain(x), x), jacobian)


def test_masked_samples_leave_a_pattern_sparse():
    x = double(1.5, -0.5, -0.5, 2.0)
    pattern = functx.jacobian_sparsity(lambda x: entrywise(functx)(x, W))(x).to_dense()
    assert torch.equal(pattern, torch.block_diag(*[torch.ones(2, 2).tril()] * 2).bool())


@pytest.mark.parametrize("build", [branch, steps, scanned, saving])
def test_the_per_sample_transforms_take_them(build):
    f, plain = (lambda w, x, c=c: functx.ravel_pytree(build(c)(x, w))[0] for c in (functx, PLAIN))
    xs = torch.stack([X, X.flip(0), 2 * X])
    with only_fast_paths():
        got = functx.per_sample_jacrev(f)(W, xs)
    assert_close(got, loop(jacrev(plain), (None, 0))(W, xs))


def test_a_layer_in_a_scan_keeps_its_factors():
    layer, xs = nn.Linear(16, 16).double(), randn(3, 4, 16)

    def loss(params, x):
        cell = lambda h, x: (functional_call(layer, params, h + x).tanh(), None)  # noqa: E731
        return scan(cell, torch.zeros_like(x[0]), x)[0].sum()

    params = functx.params_of(layer)
    with only_fast_paths():
        norms = functx.per_sample_norms(loss)(params, xs)
    assert_close(
        norms, torch.stack([functx.ravel_pytree(grad(loss)(params, x))[0].norm() for x in xs])
    )
