"""What the second run of a checkpointed function sees, keeps and refuses."""

import copy
import dataclasses
import gc
import threading
import warnings
import weakref
from collections import UserDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, stack_module_state, vjp, vmap
from torch.testing import assert_close

from functx import checkpoint, segment_reduce, transformable
from functx._effects.draws import watching_draws
from tests.checkpoint.models import Cube, Stack, double
from tests.default_device import assert_no_mode_is_left, drawn
from tests.paths import only_fast_paths, slow_paths


def backward(f):
    """`grad`, by plain autograd."""

    def gradient(tree, *rest):
        named = tree if isinstance(tree, dict) else {"": tree}
        named = {name: x.detach().requires_grad_() for name, x in named.items()}
        f(named if isinstance(tree, dict) else named[""], *rest).backward()
        grads = {name: x.grad for name, x in named.items()}
        return grads if isinstance(tree, dict) else grads[""]

    return gradient


either = pytest.mark.parametrize("gradient", [backward, grad])


@pytest.fixture(autouse=True)
def _without_the_cycle_collector():
    """Memory must come back at once, not when the collector happens to run."""
    gc.disable()
    yield
    gc.enable()


def assert_changes_nothing(job, **tolerances):
    """`job(checkpoint)` gives and draws what `job` does without it, and really is checkpointed."""
    torch.manual_seed(1)
    wanted = job(lambda f: f), torch.rand(1)
    torch.manual_seed(1)
    with only_fast_paths():
        got = job(checkpoint), torch.rand(1)
    assert_close(got, wanted, **tolerances)


def two_steps(gradient, make_block):
    """The gradients and state of a block that is used twice, under `functional_call`."""

    def job(wrap):
        block = make_block().double()
        model = Stack(wrap, block, block)
        params = {name: 1.5 * p.detach() for name, p in model.named_parameters()}
        buffers = {name: b.clone() for name, b in model.named_buffers()}

        def loss(params, buffers, x):
            return functional_call(model, (params, buffers), (x,)).sin().sum()

        return gradient(loss)(params, buffers, double(5, 4)), buffers, dict(model.named_buffers())

    return job


class OldSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * ctx.saved_tensors[0] * cotangent


class Surrogate(torch.autograd.Function):
    """Only its backward pass reads `slope`, and it asks for its saved tensors twice."""

    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x, slope)
        return x.round()

    @staticmethod
    def backward(ctx, cotangent):
        return ctx.saved_tensors[0] * ctx.saved_tensors[1] * cotangent, None


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.weight = scale, nn.Parameter(torch.randn(4))
        self.register_buffer("state", torch.ones(4))

    def forward(self, x):
        return self.scale(self, x).tanh()


def counting(self, x):
    self.state += 1
    return x * self.weight * self.state.clone()


def assigning(self, x):
    self.state = self.state * 2
    return x * self.weight * self.state


def setting_data(self, x):
    self.state.data = self.state * 2
    return x * self.weight * self.state.clone()


class First(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)[0]


BLOCKS = {
    "linear": lambda: nn.Linear(4, 4),
    "dropout": lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "lstm": lambda: First(nn.LSTM(4, 4, 2, dropout=0.3)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None)),
    "custom Function": lambda: Scaled(lambda self, x: x * Cube.apply(self.weight)),
    "vmap of a weight": lambda: Scaled(lambda self, x: vmap(torch.mul)(x.T, self.weight).T),
    "grad inside": lambda: Scaled(lambda self, x: grad(lambda x: (x * self.weight).sin().sum())(x)),
    "counter": lambda: Scaled(counting),
    "assignment": lambda: Scaled(assigning),
}


@either
@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_modules_under_functional_call(gradient, block):
    assert_changes_nothing(two_steps(gradient, block))


@either
@pytest.mark.parametrize("name", ["dropout", "spectral norm", "batch norm", "counter"])
def test_nested_checkpoints_of_modules(gradient, name):
    def job(wrap):
        return two_steps(gradient, lambda: Stack(wrap, BLOCKS[name](), BLOCKS[name]()))(wrap)

    assert_changes_nothing(job)


@pytest.mark.parametrize("scale", [setting_data, lambda self, x: x * OldSquare.apply(self.weight)])
def test_what_only_plain_autograd_allows(scale):
    assert_changes_nothing(two_steps(backward, lambda: Scaled(scale)))


def test_a_tensor_that_a_function_only_saves_is_kept_and_f_runs_again_once():
    runs = []

    def scale(self, x):
        runs.append(None)
        return Surrogate.apply(x.sin(), self.state)

    def job(wrap):
        model, state = Stack(wrap, Scaled(scale)), {"blocks.0.state": double(4)}
        return backward(lambda x: functional_call(model, state, (x,)).sum())(double(4))

    assert_changes_nothing(job)
    assert len(runs) == 1 + 2


def test_a_saved_number_is_not_taken_for_a_freed_result_whose_address_it_has():
    def f(x):
        for _ in range(50):
            x = (x + 1 + 1 + 1) / 2
        return x.sin()

    with watching_draws(print):  # A mode gets such a tensor as a number.
        assert_changes_nothing(lambda wrap: backward(total(wrap(f)))(double(3)))


def test_a_graph_that_is_retained_holds_no_intermediate():
    made = []

    def block(x):
        made.append(weakref.ref((y := x.sin().sin()).untyped_storage()))
        return y.sin()

    y = checkpoint(block)(x := double(3).requires_grad_()).sum()
    first, second = (torch.autograd.grad(y, x, retain_graph=True) for _ in range(2))
    assert_close(first, second)
    assert [storage() for storage in made] == [None] * 3


def test_an_ensemble_with_batched_state():
    def job(wrap):
        models = [Stack(wrap, BLOCKS["batch norm"]()).double() for _ in range(3)]
        for model in models:
            model.blocks[0][1].momentum = 0.1
        params, buffers = stack_module_state(models)

        def loss(params, buffers, x):
            return functional_call(models[0], (params, buffers), (x,)).sin().sum()

        return vmap(grad(loss), (0, 0, None))(params, buffers, double(5, 4)), buffers

    assert_changes_nothing(job)


def noisy(x):
    return (F.dropout(x.T).T * torch.randn(x.shape[-1], dtype=x.dtype)).sin().sum(0)


def total(f):
    return lambda x: f(x).square().sum()


def batched_backward(f):
    def jacobian(x):
        y = f(x := x.detach().requires_grad_())
        seeds = torch.eye(len(y), dtype=y.dtype)
        older = torch.autograd.grad(y, x, seeds, retain_graph=True, is_grads_batched=True)
        return older, vmap(lambda v: torch.autograd.grad(y, x, v))(seeds)

    return jacobian


RANDOM_STACKS = {
    "backward": lambda f: lambda x: backward(total(f))(x[0]),
    "batched backward": lambda f: lambda x: batched_backward(f)(x[0]),
    "jacrev": lambda f: lambda x: jacrev(f)(x[0]),
    "jacrev(jacrev)": lambda f: lambda x: jacrev(jacrev(f))(x[0]),
    "jacfwd(jacrev)": lambda f: lambda x: jacfwd(jacrev(f), randomness="same")(x[0]),
    "jacrev(jacfwd)": lambda f: lambda x: jacrev(jacfwd(f, randomness="different"))(x[0]),
    "vmap(grad), same": lambda f: vmap(grad(total(f)), randomness="same"),
    "vmap(jacrev)": lambda f: vmap(jacrev(f), randomness="different"),
    "jacrev(vmap)": lambda f: jacrev(vmap(f, 1, randomness="different")),
    "backward(vmap)": lambda f: backward(total(vmap(f, randomness="different"))),
    "only the draws batched": lambda f: grad(
        total(lambda x: vmap(lambda _: f(x[0]), randomness="different")(x))
    ),
}


@pytest.mark.parametrize("stack", RANDOM_STACKS.values(), ids=RANDOM_STACKS)
def test_draws_are_repeated(stack):
    assert_changes_nothing(lambda wrap: stack(wrap(noisy))(double(2, 3, 4)))


@either
def test_a_generator_of_the_user_s(gradient):
    def job(wrap):
        generator = torch.Generator().manual_seed(3)
        f = wrap(lambda x: (x * drawn(torch.rand, 4, generator=generator)).sin().sum())
        return gradient(f)(double(4)), generator.get_state()

    assert_changes_nothing(job)


@either
@pytest.mark.parametrize("in_forward", [True, False])
def test_autocast_is_that_of_the_first_run(gradient, in_forward):
    def job(wrap):
        block = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))

        def loss(x):
            with torch.autocast("cpu", enabled=in_forward):
                return wrap(block)(x).float().square().sum()

        with torch.autocast("cpu", enabled=not in_forward):
            return gradient(loss)(torch.randn(3, 8))

    assert_changes_nothing(job, rtol=0, atol=0)


@pytest.mark.parametrize("inside", [True, False])
def test_transformable_holds_for_the_second_run(inside):
    def job(wrap):
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0).double()
        f = wrap(transformable(layer)) if inside else transformable(wrap(layer))
        return hessian(total(f))(double(3, 4))

    assert_changes_nothing(job)


@either
def test_transformable_reaches_an_older_function_in_the_second_run(gradient):
    def job(wrap):
        f = wrap(lambda x: OldSquare.apply(x.sin()).sin())
        return gradient(transformable(total(f)))(double(3))

    assert_changes_nothing(job)


@either
def test_autocast_reaches_inside_a_custom_operator(gradient):
    with torch.library._scoped_library("checkpointed", "DEF") as library:
        library.define("square(Tensor x) -> Tensor")
        library.impl("square", lambda x: x @ x, "CompositeExplicitAutograd")

        def job(wrap):
            w = torch.randn(3, 3)
            f = wrap(lambda x: (x * torch.ops.checkpointed.square(w)).sin())
            with torch.autocast("cpu"):
                return gradient(total(f))(torch.randn(3))

        assert_changes_nothing(job)


def test_forward_mode_through_a_backward_kernel_that_has_none():
    assert_changes_nothing(lambda wrap: hessian(total(wrap(F.silu)))(double(3)))


@either
def test_transformable_asks_about_the_swapped_parameters_of_a_frozen_module(gradient):
    def job(wrap):
        model = Stack(lambda f: wrap(transformable(f)), nn.LayerNorm(4)).requires_grad_(False)
        params, x = {name: double(4) for name, _ in model.named_parameters()}, double(3, 4)
        return gradient(lambda params: functional_call(model, params, (x,)).sin().sum())(params)

    assert_changes_nothing(job)


@either
def test_the_module_s_own_parameters_may_be_of_another_type_and_device(gradient):
    def scale(self, x):
        offset = torch.full((4,), 0.1, dtype=self.weight.dtype, device=self.weight.device)
        return (x + offset) * self.weight

    def job(wrap):
        model, x = Stack(wrap, Scaled(scale)).to("meta", torch.float16), double(3, 4)
        loss = total(lambda w: functional_call(model, {"blocks.0.weight": w}, (x,)))
        return gradient(loss)(double(4))

    assert_changes_nothing(job, rtol=1e-12, atol=0)


@pytest.mark.parametrize("reduce", ["sum", "max", "prod"])
def test_functx_s_own_operators_on_what_f_closes_over(reduce):
    def job(wrap):
        ids = torch.tensor([0, 1, 0, 1])

        def f(w):
            return wrap(lambda: segment_reduce(w, ids, reduce=reduce, num_segments=2).sin())()

        return jacrev(f)(x := double(4)), hessian(f)(x), jacrev(vmap(f))(double(2, 4))

    assert_changes_nothing(job)


@either
def test_hooks_fire_once(gradient):
    def f(x):
        x.register_hook(lambda g: -3 * g)
        (y := x.sin()).register_hook(lambda g: 2 * g)
        return y.exp()

    assert_changes_nothing(lambda wrap: gradient(lambda x: wrap(f)(2 * x).sum())(double(3)))


@either
def test_containers_keep_their_types_and_unused_outputs_do_no_harm(gradient):
    @dataclasses.dataclass
    class Box:
        content: torch.Tensor

    def f(batch, box):
        assert isinstance(batch, UserDict)
        y = (batch["x"] * box.content).sin()
        return y, Box(y.exp()), (0 * y).sqrt(), "text"

    def job(wrap):
        def loss(x):
            y, box, _, text = wrap(f)(UserDict(x=x), Box(x.cos()))
            assert text == "text"
            return (y + box.content).sum()

        return gradient(loss)(double(3))

    assert_changes_nothing(job)


@either
def test_an_output_may_be_changed_in_place(gradient):
    def job(wrap):
        return gradient(lambda x: wrap(torch.sin)(x).mul_(2).exp().sum())(double(3))

    assert_changes_nothing(job)


@either
def test_a_write_to_an_output_that_views_an_input_reaches_the_input(gradient):
    def job(wrap):
        def loss(x):
            wrap(lambda x: x[:2])(x := 2 * x).mul_(3)
            return x.sin().sum()

        return gradient(loss)(double(3))

    assert_changes_nothing(job)


def test_a_write_to_outputs_that_share_memory_is_exact_or_loud():
    def loss(wrap, factor=None):
        def f(x):
            y, view = wrap(lambda x: (y := 2 * x, y[:2]))(x)
            if factor:
                y.mul_(factor)
            return (3 * view).sin().sum()

        return f

    x = double(3)
    assert_changes_nothing(lambda wrap: (grad(loss(wrap))(x), backward(loss(wrap, 3))(x)))
    with pytest.raises(ValueError, match="returned it beside a view"):
        grad(loss(checkpoint, 3))(x)


def test_an_argument_that_reaches_an_inner_grad_through_a_closure_is_exact_or_loud():
    def loss(wrap):
        return lambda x: wrap(lambda y: y * grad(lambda x: x.sin().sum())(x))(x).sum()

    assert_changes_nothing(lambda wrap: backward(loss(wrap))(double(3)))
    with pytest.raises(ValueError, match="use the argument"):
        grad(loss(checkpoint))(double(3))


def test_plain_autograd_inside_a_transform_is_exact_and_logged():
    def f(x):
        return x * torch.autograd.grad(x.sin().prod(), x, create_graph=True)[0]

    x = double(3)
    with slow_paths() as messages:
        assert_close(hessian(total(checkpoint(f)))(x), hessian(total(f))(x))
    assert "torch.autograd.grad" in messages[0]


@pytest.mark.parametrize("gradient", [backward, grad, lambda f: backward(total(vmap(f)))])
@pytest.mark.parametrize("depth", [1, 2])
def test_f_runs_once_each_way_and_no_intermediate_outlives_a_run(gradient, depth):
    made = []

    def block(x):
        assert all(storage() is None for storage in made)
        y = x.sin().sin()
        made.append(weakref.ref(torch.func.debug_unwrap(y).untyped_storage()))
        return y.sin() * Cube.apply(y)

    step = checkpoint(block) if depth == 1 else checkpoint(checkpoint(block))

    def loss(x):
        y = step(step(x)).sum()
        assert len(made) == 2
        assert all(storage() is None for storage in made)
        return y

    gradient(loss)(double(2, 3))
    assert len(made) == 2 * (1 + depth)


@either
def test_a_nested_checkpoint_does_not_keep_its_arguments(gradient):
    made = []

    def outer(x):
        made.append(weakref.ref(torch.func.debug_unwrap(y := x.sin()).untyped_storage()))
        return checkpoint(lambda y: y.sin().sin())(y)

    def loss(x):
        y = checkpoint(outer)(x).sum()
        assert made[0]() is None
        return y

    gradient(loss)(double(3))


@pytest.mark.parametrize("outer", [lambda f: f, vmap])
def test_grad_frees_each_block_s_input_and_cotangent_as_it_goes(outer):
    kept = []

    def note(x):
        kept.append(weakref.ref(torch.func.debug_unwrap(x).untyped_storage()))

    def check(_):
        assert [storage() for storage in kept] == [None, None]
        kept.append("checked")

    def loss(x):
        (x := 2 * x).register_hook(check)
        note(x := x + 1)
        (y := checkpoint(torch.sin)(x)).register_hook(note)
        return (3 * y).sum()

    outer(grad(loss))(double(2, 3))
    assert kept[-1] == "checked"


def test_a_pass_that_f_starts_inside_grad_stays_differentiable():
    def job(wrap):
        def loss(x):
            y = wrap(lambda x: x.sin() * x)(x).sum()
            return y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()

        return grad(loss)(double(3))

    assert_changes_nothing(job)


def test_inputs_are_released_by_the_backward_pass():
    for f in (checkpoint(lambda x: x.sin().sin()), vmap(checkpoint(lambda x: x.sin().sin()))):
        x = double(3).requires_grad_() * 2
        kept, y = weakref.ref(x.untyped_storage()), f(x)
        del x
        y.sum().backward()
        assert kept() is None


def delayed(gradient, f, x):
    """Run `f` now, and return what runs its backward pass."""
    if gradient is grad:
        y, pull = vjp(f, x)
        return lambda: pull(torch.ones_like(y))
    return f(x.requires_grad_()).sum().backward


@either
@pytest.mark.parametrize("which", ["argument", "closure"])
def test_an_input_changed_in_place_raises(gradient, which):
    tensors = {"argument": double(3), "closure": double(3)}
    f = checkpoint(lambda x, a: (x + a + tensors["closure"]).sin())
    finish = delayed(gradient, lambda x: f(x, tensors["argument"]), double(3))
    tensors[which].add_(1)
    with pytest.raises(ValueError, match="changed in place"):
        finish()


A, B, C = torch.rand(3), torch.rand(3), torch.rand(1)
CHANGES = {
    "one more": (lambda x: x * A, lambda x: x * A * B, "another tensor"),
    "one less": (lambda x: x * A * B, lambda x: x * A, "fewer tensors"),
    "another shape": (lambda x: x * A, lambda x: x * C, "another tensor"),
    "another use": (lambda x: x * A.exp(), lambda x: x * B, "another tensor"),
    "another order": (lambda x: (x * A).sin() * B, lambda x: (x * B).sin() * A, "another tensor"),
    "another result": (lambda x: x * A, lambda x: (x * A)[:2], "other results"),
    "no dropout": (F.dropout, lambda x: x * 2, "other random numbers"),
}


@either
@pytest.mark.parametrize(("first", "second", "message"), CHANGES.values(), ids=CHANGES)
def test_a_second_run_that_differs_raises(gradient, first, second, message):
    runs = iter([first, second])
    finish = delayed(gradient, checkpoint(lambda x: next(runs)(x).sin()), double(3))
    with pytest.raises(ValueError, match=message):
        finish()


@either
def test_an_intermediate_changed_in_place_raises_as_it_does_without(gradient):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(checkpoint(lambda x: x.exp().add_(1).sum()))(double(3))


def scripted(w):
    with warnings.catch_warnings(action="ignore"):
        tanh = torch.jit.CompilationUnit("def tanh(x):\n  return x.tanh()\n").tanh
    return lambda x: x * tanh(w)


OBSTACLES = {
    "writes to": lambda w: lambda x: x.relu_() * w,
    "gives a transform": lambda w: lambda x: x * grad(lambda w: w.sin().sum())(w),
    "outside Python": scripted,
}


@either
@pytest.mark.parametrize(("reason", "make"), OBSTACLES.items(), ids=OBSTACLES)
def test_what_cannot_run_again_is_exact_and_logged(gradient, reason, make):
    def loss(wrap):
        return lambda x: wrap(make(x.cos()))(2 * x).sin().sum()

    x = double(3)
    with slow_paths() as messages:
        assert_close(gradient(loss(checkpoint))(x), gradient(loss(lambda f: f))(x))
    assert len(messages) == 1
    assert reason in messages[0]


@pytest.mark.parametrize("stack", [backward, grad, lambda f: grad(total(vmap(f)))])
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_cond_is_a_branch(stack):
    def loss(cond, wrap):
        def f(x):
            w = x.flip(0)
            branches = lambda x: (x * w).sin(), lambda x: x.cos()
            return wrap(lambda x: cond(x.sum() > 0, *branches, (x,)).sin())(x).sum()

        return f

    def where(condition, if_true, if_false, operands):
        return torch.where(condition, if_true(*operands), if_false(*operands))

    for x in (double(2, 3).abs(), double(2, 3).abs() * torch.tensor([[1], [-9]])):
        got = stack(loss(torch.cond, checkpoint))(x)
        assert_close(got, stack(loss(where, lambda f: f))(x))


@either
def test_other_control_flow_is_exact_or_loud(gradient):
    from torch._higher_order_ops import map as mapped

    def looped(w):
        def f(x):
            return torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, (w * x).sin()), (n, x))

        return checkpoint(f)(w.cos())[1].sum()

    torch.compiler.reset()  # Loading the compiler changes how these reach a mode.
    w, n = double(3), torch.tensor(0)
    assert_close(gradient(looped)(w), grad(lambda w: (w * (w * w.cos()).sin()).sin().sum())(w))
    with pytest.raises(ValueError, match="map_impl operator"):
        gradient(lambda w: checkpoint(mapped)(lambda x: w * x, double(2, 3)).sum())(w)


def test_a_lazy_module_is_initialised_by_the_first_call():
    block, x = nn.LazyLinear(2), torch.ones(3)
    assert_close(backward(total(checkpoint(block)))(x), backward(total(block))(x))


@either
def test_the_modes_of_the_first_run_hold_for_the_second(gradient):
    class Cosine(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))

    def job(wrap):
        def loss(x):
            with Cosine():
                return wrap(lambda x: torch.sin(torch.sin(x)))(x).sum()

        return gradient(loss)(double(3))

    assert_changes_nothing(job)


def test_traces_and_functionalize_get_f():
    f, x = checkpoint(lambda x: x.sin() * x), double(3)
    wanted = x.cos() * x + x.sin()
    assert_close(grad(torch.func.functionalize(lambda x: f(x).sum()))(x), wanted)
    with warnings.catch_warnings(action="ignore"):
        assert_close(torch.func.linearize(f, x)[1](torch.ones_like(x)), wanted)


@either
def test_an_error_in_either_run_is_the_user_s_and_leaves_no_mode(gradient):
    for failing in (0, 1):
        runs = iter([KeyError if at == failing else None for at in range(2)])

        def f(x, runs=runs):
            if error := next(runs):
                raise error
            return x.sin().sin().sum()

        with pytest.raises(KeyError):
            gradient(checkpoint(f))(double(3))
        assert_no_mode_is_left()
        assert not torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        assert not nn.modules.module._global_forward_pre_hooks


def test_threads_share_a_module():
    block, barrier, got = nn.Linear(3, 3).double(), threading.Barrier(2, timeout=30), {}

    def f(x):
        barrier.wait()
        return block(block(x).sin()).sum()

    xs = {backward: double(3), grad: double(3)}
    threads = [
        threading.Thread(target=lambda g=g: got.update({g: g(checkpoint(f))(xs[g])})) for g in xs
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(got, {g: grad(lambda x: block(block(x).sin()).sum())(x) for g, x in xs.items()})


def test_a_non_function_is_refused():
    with pytest.raises(TypeError, match=r"checkpoint\(f, ...\)\(x\)"):
        checkpoint(torch.ones(2))


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("breaks", [False, True])
def test_compiled_code_recomputes(breaks):
    def scale(self, x):
        y = (x * self.weight).sin()
        if breaks:
            torch._dynamo.graph_break()
        return y.sin()

    model = Stack(checkpoint, Scaled(scale)).double()
    plain, saved = Stack(lambda f: f, *copy.deepcopy(model.blocks)), []
    params, x = {"blocks.0.weight": double(4)}, double(50, 4)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=not breaks)

    def loss(params, model):
        y = functional_call(model, params, (x,))
        saved.extend([] if breaks or model is plain else y.grad_fn.saved_tensors)
        return y.sum()

    assert_close(backward(loss)(params, model), backward(loss)(params, plain))
    assert sum(t.numel() for t in saved) <= x.numel() + 4


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch fails here without checkpoint too")
def test_a_graph_break_inside_a_compiled_grad():
    def gradient(loss):
        def broken(*args):
            torch._dynamo.graph_break()
            return loss(*args)

        torch.compiler.reset()
        return torch.compile(grad(broken), backend="eager")

    torch.manual_seed(0)
    got = two_steps(gradient, BLOCKS["counter"])(checkpoint)
    torch.manual_seed(0)
    assert_close(got, two_steps(grad, BLOCKS["counter"])(lambda f: f))


@either
def test_a_compiled_block(gradient):
    def job(wrap):
        block = nn.Linear(3, 3).double()
        f = block if wrap is not checkpoint else torch.compile(block, backend="eager")
        return gradient(total(wrap(f)))(double(3))

    assert_changes_nothing(job)
