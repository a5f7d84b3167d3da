"""When `dedup` gives up and runs `f` on everything: the result, the reason, and the errors."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functionalize, grad, hessian, jacfwd, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from functx import Dedup, dedup
from tests.default_device import drawn
from tests.paths import only_fast_paths, slow_paths

X = torch.tensor([2.0, 0.0, 2.0, 3.0, 2.0], dtype=torch.float64)
BATCH, SCALES = X + torch.arange(4)[:, None] * 10, torch.arange(1.0, 5.0).double()


def plain(f, *args, **options):
    return f


def gradient(f, x=X, scale=1.0):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x).double().sum() * scale, x)[0]


def dual(f):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(X, X)))


def own_generator(v):
    return v + drawn(torch.rand, len(v), generator=torch.Generator().manual_seed(0))


def per_example_gradients(d):
    return vmap(grad(lambda w, x: d(lambda v: (w * v).sin())(x).sum()), (None, 0))(X[0], BATCH)


def many_keys(d):
    return hessian(lambda x: d(lambda *keys: sum(keys).sin())(*[x * n for n in range(9)]).sum())(X)


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda d: d(torch.sin)(X.cumsum(0)[1:]), "all 4 values: none repeats"),
        (lambda d: gradient(d(torch.sin, dim=0)), "all 5 rows: they are differentiated"),
        (lambda d: gradient(jacfwd(d(torch.sin))), "require grad inside a transform"),
        (lambda d: gradient(d(torch.sqrt)), "order 1 is not finite"),
        (lambda d: hessian(lambda x: d(lambda v: v**1.5)(x).sum())(X), "order 2 is not finite"),
        (lambda d: functionalize(d(torch.sin))(X), "functionalized"),
        (lambda d: d(torch.sin)(X.to("meta")).shape, "no values"),
        (lambda d: d(lambda v: v.squeeze())(torch.ones(3)), "drops a batch of one"),
        (lambda d: d(own_generator)(X), "its own generator"),
        (lambda d: jacfwd(d(torch.no_grad()(torch.sin)))(X), "under no_grad"),
        (lambda d: dual(d(torch.no_grad()(torch.sin))), "under no_grad"),
        (lambda d: vmap(lambda x, s: d(s.mul)(x))(BATCH, SCALES), "values of all the others"),
        (per_example_gradients, "values of all the others"),
        (lambda d: gradient(lambda x: vmap(lambda s: d(s.mul)(x))(SCALES)), "a batched tensor"),
        (lambda d: gradient(d(lambda v: v[:, None][:, :0])), "is empty"),
        (many_keys, "9 keys have too many derivatives of order 2"),
    ],
)
def test_the_logger_gives_the_reason(run, reason):
    with slow_paths() as reasons:
        got = run(dedup)
    assert_close(got, run(plain), equal_nan=True)
    assert len(reasons) == 1 and reason in reasons[0], reasons


def test_the_logger_says_how_to_keep_the_gain_after_an_embedding():
    embedding, tower, ids = nn.Embedding(3, 4), nn.Linear(4, 2), torch.tensor([0, 2, 0, 0])
    with slow_paths() as reasons:
        Dedup(tower, dim=0)(embedding(ids))
        Dedup(nn.Sequential(embedding, tower), dim=0)(ids)
    assert len(reasons) == 1 and "move that layer inside dedup" in reasons[0]


def assign(y, w):
    y[:] = w
    return y


@pytest.mark.parametrize("write", [torch.Tensor.mul_, torch.Tensor.__iadd__, assign])
@pytest.mark.parametrize("outer", [lambda g: g, lambda g: grad(lambda *a: g(*a).sum(), (0, 1))])
def test_f_may_write_a_batched_tensor_into_its_own(write, outer):
    def run(d):
        example = outer(lambda x, w: d(lambda v: write(v.sin(), w) * v)(x))
        return vmap(example)(X.expand(4, 5), SCALES)

    assert_close(run(dedup), run(plain))


def test_writes_that_vmap_allows_keep_the_gain():
    def run(d):
        return vmap(lambda x, w: d(lambda v: (v.exp().mul_(2) * w).add_(w))(x))(
            X.expand(4, 5), SCALES
        )

    with only_fast_paths():
        assert_close(run(dedup), run(plain))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("width", [1, 8])
def test_loss_scaling_prevents_underflow_in_float16(dtype, width):
    def f(v):
        return ((v.half()[:, None].repeat(1, width) * 1e-4).tanh() * 1e-4).to(dtype)

    for run in (
        lambda f: gradient(f, X.to(dtype), scale=2**15),
        lambda f: grad(lambda x: f(x).float().sum() * 2**15)(X.to(dtype)),
        lambda f: jvp(f, (X.to(dtype),), (torch.full((5,), 2**15, dtype=dtype),))[1],
    ):
        assert run(f).all()
        assert_close(run(dedup(f)), run(f), rtol=2**-9, atol=0)


def test_float16_that_does_not_underflow_keeps_the_gain():
    net = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 64), nn.SiLU(), nn.Linear(64, 8))
    with only_fast_paths(), torch.autocast("cpu", torch.float16):
        got, wanted = (gradient(f, X.float(), scale=2**8) for f in (dedup(net), net))
    assert_close(got, wanted, rtol=2**-7, atol=0)


def failing_backward(error, sizes):
    def f(v):
        def fail(_):
            raise error

        sizes.append(len(v))
        v.register_hook(fail)
        return v.sin()[:, None].repeat(1, 8)

    return dedup(f)


@pytest.mark.parametrize("run", [gradient, lambda f: grad(lambda x: f(x).sum())(X)])
def test_errors_of_the_backward_pass_reach_the_user(run):
    sizes = []
    with pytest.raises(torch.OutOfMemoryError):
        run(failing_backward(torch.OutOfMemoryError(), sizes))
    assert len(X) not in sizes
    with pytest.raises(RuntimeError, match=r"^the user's own$"):
        run(failing_backward(RuntimeError("the user's own"), sizes))


@pytest.mark.parametrize("run", [gradient, dual, lambda f: jacfwd(f)(X), lambda f: f(X)])
@pytest.mark.parametrize("kind", [RuntimeError, torch.OutOfMemoryError])
def test_an_error_of_f_is_not_retried(run, kind):
    sizes = []

    def f(v):
        sizes.append(len(v))
        raise kind("the user's own")

    with pytest.raises(kind, match=r"^the user's own$"):
        run(dedup(f))
    assert len(sizes) == 1


class Cube(torch.autograd.Function):
    """Without `setup_context`, which `torch.func` demands and `forward_ad` does not."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_forward(x)
        return x**3

    @staticmethod
    def jvp(ctx, tangent):
        return 3 * ctx.saved_tensors[0] ** 2 * tangent


class Reversed(torch.autograd.Function):
    """Its two rules disagree, as those of gradient reversal do."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, cotangent: -cotangent)
    jvp = staticmethod(lambda ctx, tangent: tangent)


def hooked(v):
    y = v.sin()
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y.sin()


@pytest.mark.parametrize("f", [Reversed.apply, hooked])
def test_forward_mode_ignores_the_rules_of_a_backward_pass(f):
    assert_close(jacfwd(dedup(f))(X), jacfwd(f)(X))
    assert_close(dual(dedup(f)), dual(f))
    with only_fast_paths():
        assert_close(gradient(dedup(f)), gradient(f))


@pytest.mark.parametrize(
    "f",
    [
        lambda v: v.exp().add_(1),
        lambda v: torch.heaviside(v, v),
        lambda v: checkpoint(torch.sin, v, use_reentrant=True),
    ],
)
def test_a_backward_pass_that_would_raise_is_not_taken_ahead(f):
    x = X.clone().requires_grad_()
    with slow_paths() as reasons:
        assert_close(dedup(f)(x), f(x))
    assert "cannot be taken ahead" in reasons[0]


def test_forward_mode_allows_overwriting_what_reverse_mode_needs():
    assert_close(jacfwd(dedup(lambda v: v.exp().add_(1)))(X), X.exp().diag())


def test_a_custom_function_before_a_weight_is_no_obstacle():
    def run(d):
        x, w = X.clone().requires_grad_(), SCALES[0].clone().requires_grad_()
        scale = Reversed.apply(w)
        return torch.autograd.grad(d(lambda v: (v * scale).sin())(x).sum(), [x, w])

    with only_fast_paths():
        assert_close(run(dedup), run(plain))


def test_a_backward_pass_may_write_a_batched_tensor():
    def run(d):
        def example(w):
            def f(v):
                y = v[:, None].repeat(1, 2) * w
                y[:, 0].mul_(w)
                return y

            return jacfwd(d(f))(X)

        return vmap(example)(SCALES)

    assert_close(run(dedup), run(plain))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # The compiler reads it on its inputs.
def test_compiled_code_that_overwrites_what_it_saved():
    torch.compiler.reset()
    f = torch.compile(
        lambda v: (v.softmax(1) * v).softmax(1).sin(), backend="aot_eager", dynamic=True
    )
    wanted = gradient(lambda x: f(x[:, None] * SCALES))
    assert_close(gradient(dedup(lambda v: f(v[:, None] * SCALES))), wanted)


def test_forward_mode_takes_what_reverse_mode_refuses():
    assert_close(dual(dedup(Cube.apply)), (X**3, 3 * X**3))
    assert not dual(dedup(torch.sin)).primal.requires_grad
    f = dedup(lambda v: checkpoint(torch.sin, v, use_reentrant=False))
    assert_close(jvp(f, (X,), (X,)), (X.sin(), X.cos() * X))


@pytest.mark.parametrize("hide", [lambda m: m, lambda m: lambda x: m(x)])
def test_a_lazy_module_is_initialized_as_without_dedup(hide):
    rows, results = torch.ones(4, 3), []
    for d in (dedup, plain):
        torch.manual_seed(0)
        f = d(hide(nn.Sequential(nn.LazyLinear(2), nn.LazyLinear(2))), dim=0)
        results.append(f(rows))
        with only_fast_paths():
            assert_close(f(rows), results[0])
    assert_close(*results)


def test_the_draws_of_another_thread_are_left_alone():
    draws = []

    def f(v):
        with ThreadPoolExecutor(1) as pool:
            draws.append(pool.submit(torch.rand, 3, device=v.device).result())
        return v.sin()

    assert_close(dedup(f)(X), X.sin())
    draws.append(torch.rand(3))
    torch.manual_seed(0)
    assert_close(draws, [torch.rand(3) for _ in range(3)])


def test_overlapping_calls_leave_no_warning_filter_or_hook():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))
    filters = list(warnings.filters)

    def waiting(arrived, awaited):
        return dedup(lambda v: (arrived.set(), awaited.wait(20), v.sin())[-1])(X)

    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(lambda: first_in.wait(20) and waiting(second_in, first_out))
        first = waiting(first_in, second_in)
        first_out.set()
    assert_close([first, second.result()], [X.sin()] * 2)
    assert warnings.filters == filters
    nn.BatchNorm1d(1)(torch.randn(2, 1))


def test_threads_may_share_a_module():
    net = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 8), nn.Tanh()).double()
    module = Dedup(net)

    def step(f, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(f(x).square().sum(), [x, *net.parameters()])

    inputs = [X.repeat(n) + n for n in range(1, 25)]
    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(lambda x: step(module, x), inputs))
    assert_close(got, [step(net, x) for x in inputs])


@pytest.mark.parametrize("x", [X, X[1:4]], ids=["repeats", "none"])
def test_derivatives_are_true_whether_or_not_values_repeat(x):
    def f(v, w):  # Under `vmap`, torch's own forward derivative of this is wrong.
        return (torch.eye(2) * w + v[:, None, None] * torch.ones(2, 2).triu()).logdet()

    got = vmap(jacfwd(dedup(f, 0), 1), (None, 0))(x, SCALES)
    assert_close(got, 2 / (x + SCALES[:, None]))
