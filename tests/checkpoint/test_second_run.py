"""A second run that would differ from the first is made the same, or is refused."""

import copy
import inspect
import pickle
import random
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, hessian, jacrev, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from functx import checkpoint, dedup, transformable
from functx._torch.calls import unseen
from tests.checkpoint.models import double
from tests.checkpoint.test_checkpoint import backward, delayed, either, total
from tests.paths import only_fast_paths, slow_paths

SCALE = 1.0


def plain(f):
    return f


def assert_same(job):
    """`job(checkpoint)` equals `job` without it, and leaves every generator as that does."""
    results = []
    for wrap in (checkpoint, plain):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        results.append([job(wrap), torch.rand(1), random.random(), np.random.rand()])
    assert_close(*results)


@contextmanager
def beside_a_thread():
    done = threading.Event()
    (other := threading.Thread(target=done.wait)).start()
    try:
        yield
    finally:
        done.set()
        other.join()


@dataclass
class Options:
    dt: float


class Solver:
    def __init__(self):
        self.dt, self.mass = 1.0, torch.ones(3)

    def step(self, x):
        return (x * self.dt * self.mass).sin()


class Counting(nn.Module):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return (x * self.steps).sin()


def loop_variable(wrap, x):
    for scale in (1.0, 2.0, 3.0):
        x = wrap(lambda x: (x * scale).sin())(x)  # noqa: B023
    return x


def loop_over_layers(wrap, x):
    for layer in (
        nn.Linear(3, 3, dtype=x.dtype),
        nn.Tanh(),
        nn.Linear(3, 3, dtype=x.dtype),
        nn.ELU(),
    ):
        x = wrap(lambda x: layer(x.sin()))(x)  # noqa: B023
    return x


def loop_over_tensors(wrap, x):
    for w in (weights := [double(3), double(1)]):
        x = wrap(lambda x: (x * w).sin())(x)  # noqa: B023
    return x * weights[0] * weights[1]


def global_variable(wrap, x):
    global SCALE
    for SCALE in (2.0, 3.0):
        x = wrap(lambda x: (x * SCALE).sin())(x)  # noqa: B023
    return x


def containers(wrap, x):
    history, options, space = [], {}, SimpleNamespace()
    for at in range(1, 4):
        history.append(at)
        options["shift"], space.power = at % 2, at
        x = wrap(lambda x: (x * history[-1]).roll(options["shift"]).sin() ** space.power + x)(x)
    return x


def attribute(wrap, x):
    solver = Solver()
    for solver.dt in (0.5, 2.0):
        x = wrap(solver.step)(x)
    return x


def refilled_array(wrap, x):
    forcing = np.empty(3)
    for forcing[:] in (2.0, 3.0):
        x = wrap(lambda x, array: (x * torch.tensor(array)).sin())(x, forcing)
        x = wrap(lambda x: (x * torch.from_numpy(forcing).exp()).sin())(x)
    return x


def counters(wrap, x):
    module, count = Counting(), 0

    def f(x):
        nonlocal count
        count += 1
        return module(x * count)

    for _ in range(2):
        x = wrap(f)(x)
    return x


def switched_to_eval(wrap, x):
    x = wrap(block := nn.Sequential(nn.Dropout(0.3), nn.Tanh()))(x)
    block.eval()
    return x


def switched_to_training(wrap, x):
    x = wrap(block := nn.Sequential(nn.Dropout(0.3), nn.Tanh()).eval())(x)
    block.train()
    return x


def forward_hooks(wrap, x):
    first, second = nn.Tanh(), nn.Tanh()
    with first.register_forward_hook(lambda _, __, y: y.sin() * 2):
        x = wrap(second)(wrap(first)(x))
    second.register_forward_pre_hook(lambda _, args: 3 * args[0])
    return x


def stopped_gradient(wrap, x):
    for stops in (True, False):
        x = wrap(lambda x: x.sin() + (x.detach() if stops else x))(x)  # noqa: B023
    return x


def number_in_a_hook(wrap, x):
    def f(x):
        (y := x.sin()).register_hook(lambda g, factor=factor: factor * g)
        return y.sin()

    for factor in (2.0, 3.0):  # noqa: B007
        x = wrap(f)(x)
    return x


def number_in_a_function(wrap, x):
    class Reversal(torch.autograd.Function):
        shift = 0
        forward = staticmethod(lambda x: x.clone())
        backward = staticmethod(lambda ctx, g: -ctx.factor * g)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.factor = factor + Reversal.shift

    for factor, Reversal.shift in ((1, 0), (2, 1), (2, 2)):  # noqa: B007
        x = wrap(lambda x: Reversal.apply(x).sin())(x)
    return x


def object_of_settings(wrap, x):
    for dt in (2.0, 3.0):
        options = Options(dt)
        x = wrap(lambda x: (x * options.dt).sin())(x)  # noqa: B023
    return x


def autocast_inside(wrap, x):
    def f(x):
        with torch.autocast("cpu", enabled=narrow):
            return (x.float() @ torch.rand(3, 3)).double().sin()

    for narrow in (True, False):  # noqa: B007
        x = wrap(f)(x)
    return x


def python_draws(wrap, x):
    rng, own = np.random.default_rng(0), random.Random(0)

    def f(x):
        noise = torch.tensor(np.random.rand(3) + rng.random(3))
        return (x * noise * random.random() * own.random()).sin()

    return wrap(f)(wrap(f)(x))


def default_dtype(wrap, x):
    try:
        torch.set_default_dtype(torch.float64)
        return wrap(lambda x: (x * torch.rand(3)).sin())(x)
    finally:
        torch.set_default_dtype(torch.float32)


def attention_kernel(wrap, x):
    with sdpa_kernel(SDPBackend.MATH):
        return wrap(lambda x: F.scaled_dot_product_attention(x, x, x + 1))(x.view(1, 1, 3, 1))


def reseeding(wrap, x):
    def f(x):
        torch.manual_seed(5)
        return (x * torch.rand(3)).sin()

    return wrap(f)(x) * torch.rand(3)


def setting_the_state(wrap, x):
    torch.rand(1)
    state = torch.get_rng_state()

    def f(x):
        torch.set_rng_state(state)
        return (x * torch.rand(3)).sin()

    return wrap(f)(x) * torch.rand(3)


PROGRAMS = [loop_variable, loop_over_layers, loop_over_tensors, global_variable, containers]
PROGRAMS += [attribute, refilled_array, counters, switched_to_eval, switched_to_training]
PROGRAMS += [forward_hooks, stopped_gradient, number_in_a_hook, python_draws, default_dtype]
PROGRAMS += [attention_kernel, reseeding, setting_the_state, number_in_a_function]
PROGRAMS += [object_of_settings, autocast_inside]


@either
@pytest.mark.parametrize("size", [1, 0], ids=["", "at zero"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_python_is_as_it_was(gradient, program, size):
    """At zero, most of these have the same results in both runs, and other derivatives."""
    assert_same(lambda wrap: gradient(lambda x: program(wrap, x).sum())(size * double(3)))


@pytest.mark.parametrize("program", [loop_variable, counters, python_draws])
@pytest.mark.parametrize("inside", [plain, transformable, checkpoint])
def test_at_higher_orders_and_nested(program, inside):
    def job(wrap):
        f = total(lambda x: program(lambda f: wrap(f if wrap is plain else inside(f)), x))
        return vmap(hessian(f))(double(2, 3)), backward(f)(double(3))

    assert_same(job)


@either
def test_draws_beside_another_thread(gradient):
    with beside_a_thread():
        assert_same(lambda wrap: gradient(lambda x: python_draws(wrap, x).sum())(double(3)))


def test_a_thread_that_draws_meanwhile_never_gets_a_number_twice():
    theirs = []

    def f(x):
        (other := threading.Thread(target=lambda: theirs.append(np.random.rand()))).start()
        other.join()
        return x.sin().sin()

    with beside_a_thread():
        backward(total(checkpoint(f)))(double(3))
    assert len({*theirs, np.random.rand()}) == 3


@either
def test_the_present_is_put_back_and_the_third_run_is_logged(gradient):
    scale, history, array, module = 2.0, [1], np.ones(3), Counting()
    f = checkpoint(lambda x: module(x * scale * len(history) * torch.tensor(array)))
    finish = delayed(gradient, f, double(3))
    scale, array[:] = 3.0, 5
    history.append(2)
    with slow_paths() as messages:
        finish()
    assert (scale, history, array[0], module.steps) == (3.0, [1, 2], 5, 1)
    assert "a third time" in messages[0]


@either
def test_a_module_counts_a_step_once_even_if_the_count_changes_nothing(gradient):
    module = nn.Tanh()
    module.steps = 0
    module.register_forward_pre_hook(lambda self, _: setattr(self, "steps", self.steps + 1))
    with only_fast_paths():
        gradient(total(checkpoint(module)))(double(3))
    assert module.steps == 1


@either
def test_a_cache_that_a_module_fills(gradient):
    class Cached(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(3.0).exp()
            return (x * self.table).sin()

    assert_same(lambda wrap: gradient(total(wrap(Cached())))(double(3)))


class Opaque(torch.autograd.Function):
    """As with a kernel of one's own, no mode sees what it does."""

    generate_vmap_rule = True
    factors = iter(())

    @staticmethod
    def forward(x):
        with unseen():
            return x * next(Opaque.factors)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent


HIDDEN = {
    "number": (lambda x, at: x * at, "gave mul other Python values"),
    "array": (lambda x, at: x * torch.tensor(np.full(3, at)), "other Python values"),
    "shared array": (lambda x, at: x * torch.from_numpy(np.full(3, at)), "other Python values"),
    "index": (lambda x, at: x[[0, at]], "other Python values"),
    "write": (lambda x, at: (y := x.clone()).__setitem__(at, 0) or y, "other Python values"),
    "operation": (lambda x, at: x.tanh() if at == 1 else x.relu(), "other operations"),
    "operand": (lambda x, at: [x.sin(), 2 * x, 3 * x][at], "other Python values"),
}


@either
@pytest.mark.parametrize(("f", "message"), HIDDEN.values(), ids=HIDDEN)
def test_a_change_that_cannot_be_rewound_raises_though_the_results_agree(gradient, f, message):
    runs = iter([1, 2])
    finish = delayed(gradient, checkpoint(lambda x: f(x, next(runs)).sin()), 0 * double(3))
    with pytest.raises(ValueError, match=message):
        finish()


@pytest.mark.parametrize("stack", [backward, grad, lambda f: grad(total(vmap(f)))])
def test_a_change_that_no_mode_sees_shows_in_the_results(stack):
    Opaque.factors = iter([1.0, 1.001])
    with pytest.raises(ValueError, match="returned other results"):
        stack(total(checkpoint(lambda x: Opaque.apply(x).sin())))(double(4, 300))


@either
@pytest.mark.parametrize("size", [3, 300_000])
@pytest.mark.parametrize("how", ["data", "new data", "numpy"])
def test_a_write_that_no_version_counts_raises(gradient, size, how):
    w = torch.randn(size)
    finish = delayed(gradient, checkpoint(lambda x: (x * w.exp()).sin()), torch.zeros(size))
    if how == "new data":
        w.data = 2 * w
    else:
        (w.data if how == "data" else w.numpy())[:] *= -1
    with pytest.raises(ValueError, match=r"through \.data or NumPy"):
        finish()


@either
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["scaled", "cancelled", "read"])
def test_rounding_raises_no_alarm(gradient, dtype, name):
    Opaque.factors, x = iter([1, 1 + torch.finfo(dtype).eps, 1]), torch.randn(500).to(dtype)

    def f(x):
        y = Opaque.apply(x.sin())
        error = y - x.sin()
        if name == "read":
            return y + error.mean().item()
        return y if name == "scaled" else error

    got, wanted = (gradient(lambda x, w=w: w(f)(x).sum())(x) for w in (checkpoint, plain))
    assert_close(got, wanted)


@either
def test_what_leads_to_no_result_may_differ(gradient):
    runs, log = iter(range(3)), []

    def f(x):
        if at := next(runs):
            log.append(x.detach().norm() * at)
        return x.sin().sin()

    assert_same(lambda wrap: gradient(total(wrap(f)))(double(3)))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("gradient", [backward, grad, jacrev])
@pytest.mark.parametrize("inner", [plain, vmap])
def test_an_argument_keeps_its_class_and_attributes(gradient, inner):
    def f(x, w, tagged):
        assert isinstance(w, nn.Parameter)
        assert isinstance(tagged, Tagged)
        return (inner(torch.mul)(x, w) * w.factor * x.factor * tagged.shape[0]).sin()

    def job(wrap):
        w, tagged = nn.Parameter(double(3)), double(2).as_subclass(Tagged)

        def loss(x):
            w.factor, x.factor = 3.0, 2.0
            return wrap(f)(x, w, tagged).sum()

        return gradient(loss)(double(3))

    assert_same(job)


@either
def test_a_result_keeps_its_attributes(gradient):
    def f(x):
        (y := x.sin()).factor = 2.0
        return y

    assert_same(lambda wrap: gradient(lambda x: (y := wrap(f)(x)).sum() * y.factor)(double(3)))


@pytest.mark.parametrize("gradient", [backward, grad, jacrev])
def test_an_argument_keeps_its_identity(gradient):
    def job(wrap):
        w, attention = nn.Parameter(double(4)), nn.MultiheadAttention(4, 2, batch_first=True)
        factors, _ = {w: 2.0}, attention.double()

        def loss(x):
            return wrap(lambda q, w: attention(q, x, x)[0] * w * factors[w])(x, w).sin().sum()

        return gradient(loss)(double(1, 3, 4))

    with only_fast_paths():
        assert_same(job)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_wrapped_layer_runs_its_own_weights(duplicate):
    layer = nn.Linear(2, 2, bias=False)
    layer.forward = checkpoint(layer.forward)
    nn.init.zeros_((twin := duplicate(layer)).weight)
    assert_close(twin(torch.ones(2)), torch.zeros(2))
    assert_close(layer(torch.ones(2)), layer.weight.sum(1))


def test_it_decorates_a_method():
    class Layer(nn.Linear):
        @checkpoint
        def forward(self, x):
            return super().forward(x).sin()

    layer, x = Layer(2, 2), torch.ones(2)
    assert str(inspect.signature(layer.forward)) == "(*args, **kwargs)"
    assert_close(jacrev(layer)(x), jacrev(lambda x: nn.Linear.forward(layer, x).sin())(x))


def hooked(wrap, where, used=(0, 1), batch=plain):
    def loss(x):
        left = []

        def f(x):
            left.append(y := x.sin())
            return (z := y.exp()), z * z, x * z.detach()

        results = batch(wrap(f))(x)
        if where == "written":
            results = (results[0], results[1].mul_(2))
        {"left": left[0], "written": results[1]}.get(where, results[where == "last"]).register_hook(
            lambda g: g * g
        )
        return sum(results[at].sum() for at in used)

    return loss


@pytest.mark.parametrize(
    ("where", "used"), [("last", (0, 1)), ("first", (0,)), ("first", (0, 2)), ("written", (0, 1))]
)
def test_a_later_hook_that_sees_its_whole_gradient(where, used):
    assert_same(lambda wrap: grad(hooked(wrap, where, used))(double(3)))


@pytest.mark.parametrize("where", ["first", "left"])
def test_a_later_hook_that_would_miss_a_part_is_exact_or_loud(where):
    assert_same(lambda wrap: backward(hooked(wrap, where))(double(3)))
    with pytest.raises(ValueError, match="register the hook inside f"):
        grad(hooked(checkpoint, where))(double(3))


def test_a_hook_of_f_below_a_tensor_that_left_it_is_exact_or_loud():
    def loss(wrap, x, uses):
        left = []

        def f(x):
            (y := x.sin()).register_hook(lambda g: g * g)
            left.append(2 * y)
            return y.exp()

        return (wrap(f)(x) + (left[0] if uses else 0)).sum()

    assert_same(lambda wrap: grad(loss, 1)(wrap, double(3), False))
    assert_same(lambda wrap: backward(lambda x: loss(wrap, x, True))(double(3)))
    with pytest.raises(ValueError, match="have f return each tensor"):
        grad(loss, 1)(checkpoint, double(3), True)


@either
def test_no_tensor_is_kept_that_f_could_reach_but_did_not_read(gradient):
    solver, items, tensor = Solver(), [torch.ones(3)], torch.ones(3)
    kept = [weakref.ref(x) for x in (solver.mass, items[0], tensor)]
    f = checkpoint(lambda x: x.sin().sin() if x.ndim else (solver, items, tensor))
    finish = delayed(gradient, f, double(3))
    solver = items = tensor = None
    assert [x() for x in kept] == [None] * 3
    finish()


def test_a_result_that_is_returned_twice_stays_one_tensor():
    def loss(wrap, x):
        a, b = wrap(lambda x: (y := x.sin(), y))(x)
        a.register_hook(lambda g: g * g)
        return (a + b).sum()

    assert_same(lambda wrap: grad(loss, 1)(wrap, double(3)))


@pytest.mark.parametrize("gradient", [backward, grad, jacrev])
def test_three_deep_and_an_assigned_buffer(gradient):
    class Decay(nn.Linear):
        def forward(self, x):
            self.t = self.t * 1.5
            return super().forward(x * self.t).sin()

    def job(wrap):
        layer = Decay(3, 3).double()
        layer.register_buffer("t", torch.ones(3))
        once = gradient(total(wrap(layer)))(double(3))
        layer.t = torch.func.debug_unwrap(layer.t)
        return once, gradient(total(wrap(wrap(wrap(layer)))))(double(3))

    with only_fast_paths():
        assert_same(job)


def test_the_attributes_that_grad_hides_are_seen_as_under_backward():
    def f(x, w):
        return (x * w * getattr(w, "factor", 1.0)).sin().sum()

    x, w = double(3), double(3)
    w.factor = 3.0
    assert_close(grad(checkpoint(f))(x, w), backward(f)(x, w))


@pytest.mark.parametrize("make", [lambda x: nn.Parameter(2 * x), nn.Parameter, dedup(torch.sin)])
def test_a_leaf_that_f_makes_without_an_operator(make):
    def f(x):
        return x.sin() * torch.autograd.grad((y := make(x)).sin().sum(), y)[0] * y

    x = double(2).repeat(2)
    assert_same(lambda wrap: [backward(total(wrap(f)))(x) for _ in range(5)])


class Scaling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * args[0].factor if func is torch.exp else result


@pytest.mark.parametrize(
    ("gradient", "kind"), [(backward, Tagged), (backward, torch.Tensor), (grad, torch.Tensor)]
)
def test_a_subclass_that_f_closes_over_keeps_its_behaviour(gradient, kind):
    w = double(3).as_subclass(Scaling)
    w.factor = 3.0

    def f(x):
        return (x * torch.exp(w).as_subclass(torch.Tensor)).sin()

    def loss(wrap, x):
        y = wrap(f)(x)
        assert type(y) is torch.Tensor
        return y.sum().as_subclass(kind)

    assert_same(lambda wrap: gradient(lambda x: loss(wrap, x))(double(3)))
