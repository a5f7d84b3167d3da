"""What dedup computes, how much `f` sees, and what it refuses."""

import copy
import math
import pickle
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from functx import Dedup, dedup, params_of
from tests.dedup.operands import largest_operands, operator_counts
from tests.paths import only_fast_paths, slow_paths

X = torch.tensor([2.0, 5.0, 2.0, 3.0, 2.0], dtype=torch.float64)
BATCH = torch.stack([X, X.flip(0) + 1])  # 2, 3, 4, 5 and 6
ROWS = torch.tensor([[1.0, 2.0], [3.0, 4.0], [1.0, 2.0], [1.0, 2.0]])


class Spy:
    """Records how many slices each call got. A run on the distinct ones follows a probe."""

    def __init__(self, f=torch.sin):
        self.f, self.seen = f, []

    def __call__(self, x, *args, **kwargs):
        self.seen.append(len(x))
        return self.f(x, *args, **kwargs)


def test_each_occurrence_gets_its_own_gradient():
    def loss(x):
        return (dedup(lambda v: v**3)(x) * torch.arange(1, 6)).sum()

    x = X.clone().requires_grad_()
    loss(x).backward()
    assert x.grad.tolist() == grad(loss)(X).tolist() == [12, 150, 36, 108, 60]


def test_equal_means_equal_bits():
    assert dedup(torch.reciprocal)([0.0, -0.0, 0.0]).tolist() == [math.inf, -math.inf, math.inf]
    spy = Spy()
    assert dedup(spy)(torch.full((3,), math.nan)).isnan().all()
    assert spy.seen == [3, 1]


def test_keys_of_mixed_dtypes_are_not_promoted():
    spy = Spy(lambda n, x: n % 2 + x)
    n = torch.tensor([2**24, 2**24 + 1, 2**24])
    assert dedup(spy)(n, torch.full((3,), 0.5)).tolist() == [0.5, 1.5, 0.5]
    assert spy.seen == [3, 2]


def total(f):
    return lambda *args: f(*args).sum()


def dual(f):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(X, X))).tangent


def twice(f, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


@pytest.mark.parametrize(
    ("run", "seen"),
    [
        (lambda f: f(X), [4, 3]),
        (lambda f: twice(f, X), [4, 3]),
        (lambda f: grad(total(f))(X), [4, 3]),
        (lambda f: jacrev(f)(X), [4, 3]),
        (lambda f: jacfwd(f)(X), [4, 3]),
        (dual, [4, 3]),
        (lambda f: vmap(f)(BATCH), [3, 5]),
        (lambda f: vmap(vmap(f), 1)(BATCH), [3, 5]),
        (lambda f: twice(vmap(f), BATCH), [3, 5]),
        (lambda f: twice(vmap(f, 1), BATCH), [3, 5]),
        (lambda f: vmap(grad(f))(X), [4, 3]),
        (lambda f: vmap(grad(total(f)))(BATCH), [3, 5]),
        (lambda f: grad(total(vmap(f)))(BATCH), [3, 5]),
        (lambda f: vmap(jacfwd(f))(BATCH), [3, 5]),
        (lambda f: jacfwd(jacfwd(lambda s: s * s * f(X + 0)))(X[0]), [4, 3]),
        (lambda f: torch.compile(f, backend="aot_eager")(X), [4, 3]),
        (lambda f: jacrev(jacrev(f))(X), [4, 3]),
        (lambda f: grad(total(f))(X.clone().requires_grad_()), [5]),
    ],
)
def test_how_many_values_f_sees(run, seen):
    spy = Spy()
    assert_close(run(dedup(spy)), run(torch.sin))
    assert spy.seen == seen


def test_mixed_derivatives_stay_on_the_distinct_values():
    spy = Spy(lambda x, w: (w * x).sin())
    w = torch.tensor(0.3, dtype=torch.float64)
    for outer, inner in [(0, 1), (1, 0)]:
        got, wanted = (jacfwd(jacrev(f, inner), outer)(X, w) for f in (dedup(spy, 0), spy.f))
        assert_close(got, wanted)
    grad(total(dedup(spy, 0)), (0, 1))(X, w)
    dedup(spy, 0)(X.clone().requires_grad_(), w.requires_grad_()).sum().backward()
    assert spy.seen == [4, 3] * 4


def test_rows_are_merged_unless_they_are_differentiated():
    spy, w = Spy(lambda x, w: (x @ w).sin()), torch.randn(2, 3)
    f = dedup(spy, 0, dim=0)
    grad(total(f), 1)(ROWS, w)
    jvp(lambda w: f(ROWS * 2, w), (w,), (w,))
    vmap(f, (None, 0))(ROWS, torch.stack([w, -w]))
    vmap(f, (0, None))(torch.stack([ROWS, ROWS.flip(0)]), w)
    with torch.no_grad():
        f(ROWS.clone().requires_grad_(), w)
    grad(total(f))(ROWS, w)
    assert spy.seen == [3, 2] * 5 + [4]


def test_f_that_reads_the_batch_does_not_get_every_example_s_values():
    x, scales, finished = torch.randint(100, (50, 4)).double(), torch.rand(50), []

    def example(x, scale):
        def f(v):
            y = v.sin() * scale
            finished.append(len(v))
            return y

        return dedup(f)(x)

    assert_close(vmap(example)(x, scales), x.sin() * scales[:, None])
    assert finished == [4]


@pytest.mark.parametrize(
    "layout", [lambda x: x, lambda x: x.sort()[0], lambda x: x[torch.randperm(len(x))]]
)
@pytest.mark.parametrize("size", [20_000, 300_000])
def test_a_tenth_of_repeats_is_always_found(layout, size):
    values = torch.arange(size * 9 // 10) * 7
    spy, x = Spy(torch.neg), layout(torch.cat([values, values[: size // 10]]))
    assert torch.equal(dedup(spy)(x), -x)
    assert spy.seen == [64, len(values)]


def test_distinct_input_is_not_searched():
    x = torch.arange(100_000.0)
    with largest_operands() as sizes, slow_paths() as reasons:
        y = dedup(torch.neg)(x)
    assert torch.equal(y, -x)
    assert reasons == ["dedup runs f on all 100000 values: under a tenth of them repeat"]
    assert {name for name, size in sizes.items() if size > 20_000} == {"aten::clone", "aten::neg"}


def test_wide_outputs_take_few_backward_passes():
    net = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 16), nn.SiLU(), nn.Linear(16, 64))
    x = X.float().requires_grad_()
    for run in (
        lambda f: torch.autograd.grad(f(x).square().sum(), x),
        lambda f: jacrev(f)(x.detach()),
    ):
        wanted = run(net)
        with only_fast_paths(), operator_counts() as counts:
            assert_close(run(dedup(net)), wanted)
        assert counts["aten::mm"] <= 12  # A pass for each column would take 128.


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize(
    ("dtype", "count", "width"),
    [(torch.bfloat16, 600, 1), (torch.float32, 10**6, 1), (torch.float32, 10**5, 9)],
)
def test_parameter_gradients_keep_their_accuracy_over_many_repeats(dtype, count, width, tracked):
    w = torch.ones(width, dtype=dtype, requires_grad=True)
    x = torch.ones(count, dtype=dtype, requires_grad=tracked)
    cotangent = torch.full((count, width), 0.1, dtype=dtype)
    dedup(lambda v: v[:, None] * w)(x).backward(cotangent)
    assert torch.equal(w.grad, cotangent.double().sum(0).to(dtype))


@pytest.mark.parametrize(
    ("width", "distinct", "total"), [(1, 50, 140_000), (12, 5, 20_000), (12, 9000, 20_000)]
)
def test_large_input(width, distinct, total):
    x = torch.randn(distinct, dtype=X.dtype)[torch.randint(distinct, (total,))]
    w = torch.randn(width, dtype=X.dtype)

    def loss(d):
        return lambda x, w: d(lambda v: (v[:, None] * w).relu())(x).square().sum(1) @ x

    with only_fast_paths():
        wanted = by_autograd(loss(lambda f: f))(x, w)
        assert_close(by_autograd(loss(dedup))(x, w), wanted)
        assert_close(grad(loss(dedup), (0, 1))(x, w), wanted)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (1,), (2, 1, 2)])
def test_any_shape(shape):
    x = torch.ones(shape, requires_grad=True)
    y = dedup(lambda v: torch.stack([v, 2 * v], 1))(x)
    assert y.shape == (*shape, 2)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.full(shape, 3.0))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.uint16, torch.int32, torch.complex64]
)
def test_any_dtype(dtype):
    spy, x = Spy(torch.clone), torch.tensor([1, 0, 1, 1]).to(dtype)
    assert torch.equal(dedup(spy)(x), x)
    assert spy.seen == [3, 2]


def test_arrays_and_lists_are_keys_only_without_tensors():
    assert_close(dedup(torch.sin)(X.numpy(force=True)[::-1]), X.flip(0).sin())
    assert_close(dedup(torch.add, (0, 1))(X, X.tolist()), 2 * X)
    assert_close(
        dedup(lambda x, c, name: x * c[0] + c[1])(X, np.array([2, 1]), name="a"), 2 * X + 1
    )


def test_trees_keywords_and_shared_tensors():
    def f(batch, *, bias, scale, label):
        seen.append(len(batch["x"]))
        assert (bias.shape, scale.shape) == ((1, 2), ())
        assert label == "a"
        return {"y": (batch["x"] + bias) * scale, "none": None, "n": [batch["n"]]}

    seen = []
    batch = types.MappingProxyType({"x": ROWS, "n": torch.tensor([7, 8, 7, 7])})
    out = dedup(f, dim=0)(batch, bias=torch.ones(1, 2), scale=torch.tensor(2.0), label="a")
    assert out.pop("none") is None and seen == [3, 2]
    assert_close(out, {"y": (ROWS + 1) * 2, "n": [batch["n"]]})


@pytest.mark.parametrize("argnums", [1, -1, "x", (1, "x"), [np.int64(1)]])
def test_argnums_by_position_or_name(argnums):
    def f(table, x):
        assert len(x) < len(X)
        return table[x.long()]

    table = torch.arange(7.0) * 2
    assert_close(dedup(f, argnums)(table, X), 2 * X.float())
    if argnums != -1:
        assert_close(dedup(f, argnums)(table, x=X), 2 * X.float())


def test_f_may_squeeze_view_and_work_in_place():
    assert_close(
        dedup(lambda x: x.sum(1, True).squeeze(), dim=0)(torch.ones(4, 2)), torch.full((4,), 2.0)
    )
    assert_close(dedup(lambda x: x.view(-1).view(2, -1), dim=1)(ROWS.T.contiguous()), ROWS.T)
    x = X.clone().requires_grad_()
    inner = x * 1
    y = dedup(lambda v: v.mul_(2).exp())(inner)
    assert torch.equal(inner, X)
    inner.zero_()
    y.add_(1).sum().backward()
    assert_close(x.grad, 2 * (2 * X).exp())


def test_checkpointing_and_autocast():
    layer = nn.Linear(1, 5)

    def gradients(d):
        x = X.float().requires_grad_()
        with torch.autocast("cpu"):
            y = checkpoint(d(lambda v: layer(v[:, None]).exp()), x, use_reentrant=False)
        return y, torch.autograd.grad(y.sum(), [x, layer.weight])

    assert_close(gradients(dedup), gradients(lambda f: f), rtol=2**-6, atol=0)  # 2 bfloat16 steps


def test_function_that_is_differentiable_once():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, cotangent):
            return 2 * ctx.saved_tensors[0] * cotangent

    x, w = X.clone().requires_grad_(), torch.tensor(3.0, requires_grad=True)
    dedup(lambda v: Square.apply(v) * w)(x).sum().backward()
    assert_close((x.grad, w.grad), (6 * X, X.square().sum().float()))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler reads it on its inputs.
@pytest.mark.parametrize("f", [lambda v, w: (v * w).sin(), lambda v, w: (v * w).exp()])
def test_compiled_f_has_first_derivatives_and_refuses_second_ones(f):
    torch.compiler.reset()
    compiled = torch.compile(f, backend="aot_eager")
    x, w = X.clone().requires_grad_(), torch.tensor(0.3, dtype=X.dtype, requires_grad=True)
    got, wanted = (torch.autograd.grad(g(x, w) @ X, (x, w)) for g in (dedup(compiled, 0), f))
    assert_close(got, wanted)
    with pytest.raises(RuntimeError, match="double backward"):
        twice(lambda x: dedup(compiled, 0)(x, w.detach()).square(), X)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
@pytest.mark.parametrize("tracked", [False, True])
def test_vectorized_autograd_jacobian(tracked, strategy):
    def jacobian(d):
        def f(x, w):
            return d(lambda v: (v * w).sin())(x if tracked else X) + x

        return torch.autograd.functional.jacobian(f, (X, X[0]), vectorize=True, strategy=strategy)

    assert_close(jacobian(dedup), jacobian(lambda f: f))


def by_autograd(f, create_graph=False):
    def gradient(*args):
        args = [x.clone().requires_grad_() for x in args]
        return torch.autograd.grad(f(*args), args, create_graph=create_graph)

    return gradient


@pytest.mark.parametrize(
    "derivative",
    [
        grad,
        lambda f: grad(f, (0, 1)),
        lambda f: lambda x, w: vmap(grad(f, (0, 1)), (0, None))(torch.stack([x, -x]), w),
        by_autograd,
        lambda f: by_autograd(f, create_graph=True),
    ],
)
def test_infinite_cotangent_stops_where_f_is_flat(derivative):
    def run(d):
        return derivative(lambda x, w: d(lambda v: (v * w).relu())(x).sqrt().sum())(X - 2.5, X[0])

    assert_close(run(dedup), run(lambda f: f))


def test_infinite_tangent_stops_where_f_is_flat():
    tangent = torch.where(X == 2, math.inf, X)
    got, wanted = (jvp(f, (X - 2.5,), (tangent,)) for f in (dedup(torch.relu), torch.relu))
    assert_close(got, wanted)


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
@pytest.mark.parametrize("first", [0, 1])
def test_derivative_of_zero_keeps_its_mixed_derivative(outer, inner, first):
    spy, w = Spy(lambda x, w: (w * x).sin()), X.new_zeros(())
    got, wanted = (outer(inner(f, first), 1 - first)(X, w) for f in (dedup(spy, 0), spy.f))
    assert_close(got, wanted)
    assert spy.seen == [4, 3]


@pytest.mark.parametrize("run", [dual, lambda f: jacfwd(f)(X), lambda f: jacrev(f)(X)])
def test_only_forward_mode_differentiates_a_no_grad_block(run):
    def f(v):
        written = torch.zeros_like(v)
        with torch.no_grad():
            written[:] = v
        return v * written

    for g in (f, lambda v: v * torch.no_grad()(torch.sin)(v)):
        assert_close(run(dedup(g)), run(g))


@pytest.mark.parametrize(
    ("dtype", "scalar"),
    [
        (torch.float16, torch.float32),
        (torch.float16, torch.bfloat16),
        (torch.float32, torch.float64),
        (torch.float32, torch.complex128),
        (torch.complex64, torch.float64),
        (torch.uint8, torch.int64),
        (torch.int64, torch.float16),
    ],
)
def test_scalar_tensor_does_not_widen_the_result(dtype, scalar):
    spy, x, w = Spy(torch.mul), X.to(dtype), torch.tensor(100).to(scalar)
    assert_close(dedup(spy)(x, w), x * w)
    assert spy.seen == [4, 3]


def test_check_runs_f_in_the_caller_s_grad_mode():
    def force(v):
        v = v.detach().requires_grad_()
        return torch.autograd.grad(v.sin().sum(), v)[0]

    assert_close(dedup(force, check=True)(X), X.cos())


def test_meta_tensors_keep_their_device():
    assert dedup(torch.sin)(X.to("meta")).is_meta


def test_keeps_name_and_docstring():
    assert (dedup(total).__name__, dedup(Spy()).__doc__) == ("total", Spy.__doc__)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dedup(torch.sum)(x), ValueError, r"output has shape \(\), not \d along dim 0"),
        (lambda x: dedup(lambda v: {"a": v[1:]})(x), ValueError, "leaf 'a' of f's output"),
        (lambda x: dedup(lambda v: v.sum(1), dim=1)(x), ValueError, "reduce outside"),
        (lambda x: dedup(lambda v: [v, object()])(x), TypeError, "leaf '1'.*tensors only"),
        (lambda x: dedup(lambda v: [1.0] * len(v))(x), TypeError, "leaf '0'.*tensors only"),
        (lambda x: dedup(lambda v: ["a"] * len(v))(x), TypeError, "leaf '0'.*tensors only"),
        (lambda x: dedup(torch.add)(x, ROWS.to_sparse()), TypeError, "argument 1 is a.*sparse"),
        (lambda x: dedup(torch.add)(x, x[:3]), ValueError, r"argument 1 has shape \(3, 2\)"),
        (lambda x: dedup(torch.add, dim=0)(x, other=x[:3]), ValueError, "disagree.*other has"),
        (lambda x: dedup(torch.sin, dim=2)(x), IndexError, "dim=2 is out of range for argument 0"),
        (lambda x: dedup(torch.sin, 1)(x), ValueError, "argnums names argument 1"),
        (lambda x: dedup(torch.add, 1)(x, "a"), TypeError, "argument 1 is in argnums"),
        (lambda x: dedup(math.sin)(1.0), TypeError, "no tensor to deduplicate"),
        (lambda x: dedup(torch.sin, ()), ValueError, "argnums is empty"),
        (lambda x: dedup(torch.sin, dim=0.5), TypeError, "dim must be an int"),
        (lambda x: dedup(x), TypeError, "dedup takes a function"),
        (lambda x: dedup(torch.sin, check=True, allow_random=True), ValueError, "only one"),
        (lambda x: dedup(lambda v: v - v.mean(), check=True)(x), ValueError, "differs from f by"),
        (lambda x: dedup(lambda v: v.argsort(), check=True)(x), ValueError, "differs from f"),
        (lambda x: dedup(lambda v: v @ v.T, dim=0, check=True)(x), ValueError, "has shapes"),
    ],
)
def test_bad_input(call, error, message, batched):
    with pytest.raises(error, match=message):
        vmap(call)(ROWS[None]) if batched else call(ROWS)


def test_check_accepts_an_independent_f():
    net = nn.Sequential(nn.Linear(2, 300), nn.LayerNorm(300), nn.Linear(300, 7))
    assert_close(dedup(net, dim=0, check=True)(ROWS.repeat(50, 1)), net(ROWS.repeat(50, 1)))
    x = torch.tensor([-1.0, 0.0, 0.0, 2.0])
    assert_close(vmap(dedup(torch.log, check=True))(x), x.log(), equal_nan=True)


@pytest.mark.parametrize("rows", [ROWS, ROWS[:2]])
def test_randomness_is_refused_unless_allowed(rows):
    state = torch.get_rng_state()
    with pytest.raises(ValueError, match=r"dropout.*allow_random=True"):
        dedup(nn.Dropout(), dim=0)(rows)
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(dedup(nn.Dropout().eval(), dim=0)(rows), rows)
    draws = dedup(torch.rand_like, allow_random=True)(X)
    assert draws[0] == draws[2] != draws[1]


@pytest.mark.parametrize("hide", [lambda m: m, lambda m: lambda x: m(x)])
def test_batch_norm_is_refused_before_it_learns(hide):
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(ValueError, match=r"BatchNorm1d.* in training mode.*\.eval\(\)"):
        dedup(hide(net), dim=0)(ROWS)
    assert_close(net.state_dict(), before)
    net(ROWS)  # No hook is left behind.
    assert_close(dedup(hide(net.eval()), dim=0)(ROWS), net(ROWS))
    with pytest.raises(ValueError, match="GroupNorm"):
        dedup(hide(nn.BatchNorm1d(2, track_running_stats=False).eval()), dim=0)(ROWS)


def test_compiled_module_inside_a_function_is_compiled_once():
    graphs = []
    torch.compiler.reset()
    net = torch.compile(nn.Linear(2, 2), backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(3):
        dedup(lambda x: net(x), dim=0)(ROWS)
    assert len(graphs) == 1


def test_compiled_f_stays_compiled_and_may_not_draw():
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *args: runs.append(len(args[0])) or graph(*args)

    torch.compiler.reset()
    f = dedup(torch.compile(lambda v: v.sin() * v, backend=backend))
    for _ in range(3):
        f(X)
    assert (len(graphs), runs) == (1, [3, 3, 3])
    with pytest.raises(ValueError, match="draws random numbers"):
        dedup(torch.compile(nn.functional.dropout, backend="aot_eager"))(X)


def test_module_behaves_as_one():
    net = nn.Sequential(nn.Linear(2, 3), nn.Dropout()).eval()
    module = Dedup(net, dim=0)
    assert not module.training
    assert module.train().f.training and not module.eval().f.training
    assert "dim=0" in repr(module)
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert clone.f is not net
        assert_close(clone.double()(ROWS.double()).float(), net(ROWS))

    def gradients(m):
        params = {name: 2 * p for name, p in params_of(m).items()}
        return list(grad(lambda p: functional_call(m, p, ROWS).square().sum())(params).values())

    assert_close(gradients(module), gradients(net))


def test_stored_state_dict_loads():
    module = Dedup(nn.Linear(2, 1), dim=0)
    module.load_state_dict({"f.weight": torch.tensor([[1.0, 2.0]]), "f.bias": torch.tensor([5.0])})
    assert module(ROWS).flatten().tolist() == [10, 16, 10, 10]


def test_backward_after_functional_call_uses_the_parameters_it_was_given():
    module = Dedup(nn.PReLU())
    x, slope = (-X).requires_grad_(), torch.tensor([3.0], dtype=torch.float64, requires_grad=True)
    functional_call(module, {"f.weight": slope}, x).sum().backward()
    assert (x.grad.tolist(), slope.grad.item()) == ([3] * 5, -14)


def test_transformers_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model = transformers.BertModel(config).double().eval()
    ids = torch.randint(1, 9, (2, 4))[[0, 1, 0, 0]]
    batch = {"input_ids": ids, "attention_mask": torch.ones(4, 4).tril(1).long()}

    def run(f):
        out = f(**batch)
        loss = (out.pooler_output * torch.arange(4)[:, None]).sum()
        return type(out), dict(out), torch.autograd.grad(loss, list(model.parameters()))

    got, wanted = run(dedup(model, dim=0)), run(model)
    assert got[0] is wanted[0]
    assert_close(got[1:], wanted[1:])
