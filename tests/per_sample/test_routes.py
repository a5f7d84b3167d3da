"""Functions that `vmap` refuses, and what every route must keep: state, draws and derivatives."""

import copy
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import functx
from functx import (
    clipped_grad,
    ntk,
    params_of,
    per_sample_jacrev,
    per_sample_linearize,
    per_sample_norms,
)
from tests import nesting
from tests.default_device import here
from tests.paths import only_fast_paths, slow_paths
from tests.per_sample.zoo import (
    assert_stands_for,
    call,
    factored_in,
    gram,
    looped_jacobian,
    randn,
    without_vmap,
)

FIVE = {
    "jacrev": lambda f, **options: per_sample_jacrev(f, flat=True, **options),
    "norms": per_sample_norms,
    "ntk": ntk,
    "linearize": per_sample_linearize,
    "clipped": lambda f, **options: clipped_grad(f, 1.0, **options),
}
each_transform = pytest.mark.parametrize("transform", FIVE.values(), ids=FIVE)
either_route = pytest.mark.parametrize("wrap", [lambda f: f, without_vmap], ids=["vmap", "loop"])
quietly = pytest.mark.filterwarnings("ignore:.* ran the samples one at a time")
jacobian = FIVE["jacrev"]


def one_at_a_time():
    return pytest.warns(UserWarning, match="ran the samples one at a time")


def loss(w, x):
    return (w @ x).sin().sum()


@each_transform
def test_one_warning_names_the_cause(transform):
    with pytest.warns(UserWarning, match=r"one at a time.*RuntimeError: vmap.*\.item\(\)") as seen:
        transform(without_vmap(loss), chunk_size=2)(randn(3, 3), randn(5, 3))
    assert len(seen) == 1
    assert seen[0].filename == __file__


@each_transform
def test_the_error_of_the_loop_is_the_one_raised(transform):
    def f(w, x):
        raise KeyError(f"sample {x.item()} is missing")

    with pytest.raises(KeyError, match="sample 7 is missing") as raised:
        transform(f)(randn(3), torch.tensor([7, 8]))
    assert raised.value.__context__ is None


def test_running_out_of_memory_is_not_retried():
    calls = []

    def f(w, x):
        calls.append(1)
        raise torch.OutOfMemoryError("full")

    with pytest.raises(torch.OutOfMemoryError):
        per_sample_norms(f)(randn(3), randn(2, 3))
    assert len(calls) == 1


@each_transform
def test_a_function_that_ignores_params_gives_zeros_and_warns(transform):
    with pytest.warns(UserWarning, match="no output of f depends on params"):
        result = transform(lambda p, x: x.sum())(torch.ones(3), torch.randn(4, 3))
    if isinstance(result, tuple):
        result = result.norms if len(result) == 3 else result[1].to_dense()
    assert not result.any()


class OldStyle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.new_tensor(np.tanh(x.numpy(force=True)))

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent / ctx.saved_tensors[0].cosh() ** 2


def _residual(w, x):
    x.requires_grad_()
    (slope,) = torch.autograd.grad(F.layer_norm(w @ x, [4]).sin().sum(), x, create_graph=True)
    return slope[:2]


REFUSED = {
    "a Function that calls NumPy": lambda w, x: OldStyle.apply(w @ x).mul_(2),
    "NumPy in place": lambda w, x: w @ here(torch.from_numpy(x.cpu().numpy() + 1)).mul_(2),
    "sparse gradient": lambda w, x: F.embedding(x.argmax()[None], w, sparse=True) * x[0].item(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_functions_that_vmap_refuses(name, as_if_large):
    f, w, x = REFUSED[name], randn(4, 4), randn(3, 4)
    with one_at_a_time():
        J = jacobian(f)(w, x)
    dense = (lambda w, x: w[x.argmax()][None] * x[0]) if name == "sparse gradient" else f
    assert_close(J, looped_jacobian(dense, w, (x,)))
    assert not J.requires_grad


VECTORISED = {
    "shape from values": lambda w, x: (w @ x)[x > 0].sum() + (w @ x)[int(x.argmax())],
    "in place on a constant": lambda w, x: torch.zeros(4, dtype=x.dtype).add_(w @ x).sin(),
    "a label": lambda w, x: (w @ x).log_softmax(0)[x.argmax()],
    "a gradient for the sample": _residual,
}


@pytest.mark.parametrize("name", VECTORISED)
def test_functions_that_only_torchs_vmap_refuses(name, as_if_large):
    f, w, x = VECTORISED[name], randn(4, 4), randn(3, 4).repeat(3, 1)
    with only_fast_paths():
        J = jacobian(f)(w, x)
    assert_close(J, looped_jacobian(f, w, (x,)))
    assert not J.requires_grad


def test_packed_bidirectional_lstm():
    class Packed(nn.LSTM):
        def forward(self, x, lengths):
            packed = pack_padded_sequence(x, lengths.cpu(), True)
            return super().forward(packed)[1][0].transpose(0, 1)

    module = Packed(3, 2, batch_first=True, bidirectional=True).double()
    batch = randn(3, 4, 3), torch.tensor([2, 4, 2])
    J = jacobian(module)(params_of(module), *batch)
    assert_close(J, looped_jacobian(module, params_of(module), batch))


class Checkpointed(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.first, self.how, self.runs = nn.Linear(4, 4), how, 0
        self.block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 4))

    def second(self, h):
        self.runs += 1
        return self.first(self.block(h))

    def forward(self, x):
        h = self.first(x)
        if self.how == "functx":
            return functx.checkpoint(self.second)(h)
        return (
            self.second(h)
            if self.how is None
            else checkpoint(self.second, h, use_reentrant=self.how)
        )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("closure", [False, True])
def test_checkpointing_runs_again_with_params(reentrant, closure, as_if_large):
    module, x = Checkpointed(None).double(), randn(3, 4)
    params = {name: 2 * p for name, p in params_of(module).items() if name != "block.3.bias"}
    wanted = looped_jacobian(module, params, (x,))
    module.how, module.runs = reentrant, 0
    f = (lambda p, x: call(module, p, x)) if closure else module
    with one_at_a_time(), torch.no_grad():
        assert_close(jacobian(f)(params, x), wanted)
    assert module.runs >= 3 + 3 * 4  # again for each output of each sample
    assert all(type(p) is nn.Parameter and p.grad is None for p in module.parameters())
    with pytest.raises(ValueError, match=r"torch\.no_grad\(\), or use functx\.checkpoint"):
        jacobian(f)(params, x)


def test_checkpointing_of_the_modules_own_parameters_stays_differentiable():
    module, x = Checkpointed(False).double(), randn(3, 4)
    params = dict(module.named_parameters())
    with one_at_a_time():
        got = torch.autograd.grad(per_sample_norms(module)(params, x).sum(), module.first.weight)
    module.how = None
    norms = looped_jacobian(module, params, (x,), create_graph=True).norm(dim=-1)
    assert_close(got, torch.autograd.grad(norms.sum(), module.first.weight))


def test_functx_checkpoint_needs_no_loop_and_works_in_one():
    module, x = Checkpointed(None).double(), randn(3, 4)
    wanted = looped_jacobian(module, params_of(module), (x,))
    module.how = "functx"
    assert_close(jacobian(module)(params_of(module), x), wanted)
    with one_at_a_time():
        assert_close(jacobian(without_vmap(module))(params_of(module), x), wanted)


def test_a_compiled_submodule():
    module, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double(), randn(4, 3)
    wanted = looped_jacobian(module, params_of(module), (x,))
    module[0] = torch.compile(module[0], backend="aot_eager")
    assert_close(jacobian(module)(params_of(module), x), wanted)


@quietly
def test_the_loop_holds_one_sample_at_a_time():
    alive = []

    def f(w, x):
        assert all(reference() is None for reference in alive)
        h = (w @ x * x[0].item()).tanh()
        alive.append(weakref.ref(h.untyped_storage()))
        return (w @ h).sum()

    per_sample_norms(f)(randn(300, 300), randn(4, 300))
    clipped_grad(f, 1.0)(randn(300, 300), randn(4, 300))
    assert len(alive) == 8


@quietly
def test_the_loop_nests(as_if_large):
    def f(w, x, ids):
        return (w @ (w @ x).tanh())[ids.item()].sin()

    def ours(w, x):
        return per_sample_norms(f)(w, x, ids)

    def plain(w, x):
        return torch.stack([grad(f)(w, *sample).norm() for sample in zip(x, ids, strict=True)])

    ids, args = torch.tensor([0, 2]), (randn(5, 5), randn(2, 5))
    nesting.assert_nests(ours, plain, *args, depth=2)
    nesting.assert_autograd(ours, plain, *args)


@quietly
def test_the_loop_keeps_the_graph_of_what_f_closes_over():
    scale, w, x = randn().requires_grad_(), randn(3, 3), randn(4, 3)
    f = lambda w, x: loss(w, scale * x)  # noqa: E731
    got, wanted = (per_sample_norms(g)(w, x).sum() for g in (without_vmap(f), f))
    assert_close(torch.autograd.grad(got, scale), torch.autograd.grad(wanted, scale))


def test_many_different_branches_are_looped_without_a_warning():
    def f(p, n):
        return p * sum(2**bit for bit in range(6) if n & 2**bit)

    order = torch.randperm(80) // 2
    with slow_paths() as messages:
        assert per_sample_jacrev(f)(torch.ones(()), order).tolist() == order.tolist()
    (message,) = messages
    assert f"one at a time, because they take many different branches at {__file__}" in message


def test_large_parameters_without_factors_are_looped_without_a_warning():
    def f(p, x):
        return loss(p["w"] * 2, x)

    params, x = {"w": torch.randn(1500, 1500) / 100}, torch.randn(2, 1500)
    with slow_paths() as messages:
        norms = per_sample_norms(f)(params, x)
    assert "does not factor leaf 'w' of params" in messages[0]
    assert "one at a time, because most of their Jacobians have no factors" in messages[1]
    assert_close(
        norms.double(), looped_jacobian(f, params, (x,)).double().norm(dim=1), rtol=1e-5, atol=0
    )
    with only_fast_paths():
        per_sample_norms(loss)(params["w"], x)


class Counting(nn.Linear):
    def __init__(self, how):
        super().__init__(3, 3)
        self.how = how
        self.register_buffer("count", torch.ones(2))

    def forward(self, x):
        self.how(self, x)
        return super().forward(x) * self.count[0]


def _new_data(module, _):
    module.count.data = module.count.data + 1


STATEFUL = {
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
    "in place": lambda: Counting(lambda m, _: m.count.add_(1)),
    "through a view": lambda: Counting(lambda m, _: m.count.detach()[:1].mul_(2)),
    "by keyword": lambda: Counting(lambda m, _: torch.exp_(input=torch.detach(input=m.count))),
    "a new buffer": lambda: Counting(lambda m, _: setattr(m, "count", m.count + 1)),
    "new data": lambda: Counting(_new_data),
}


@quietly
@either_route
@pytest.mark.parametrize("name", STATEFUL)
def test_every_sample_sees_the_first_state_which_advances_once(name, wrap):
    module, x = STATEFUL[name]().double(), randn(5, 3)
    with torch.no_grad():
        for p in module.parameters():  # away from where the power iteration has converged
            p.normal_()
    params, start, rows = params_of(module), copy.deepcopy(module.state_dict()), []
    for row in x:
        module.load_state_dict(start)
        rows.append(looped_jacobian(module, params, (row[None],)))
    advanced, J = copy.deepcopy(module.state_dict()), torch.cat(rows)
    for transform, wanted in [(jacobian, J), (ntk, gram(J, J))]:
        module.load_state_dict(start)
        assert_close(transform(wrap(module), chunk_size=2)(params, x), wanted)
        assert_close(module.state_dict(), advanced)


def _running_maximum(module, x):
    if x.max() > module.count[1]:
        module.count[1] = x.max()


@either_route
@pytest.mark.parametrize(
    "how",
    [
        lambda m, x: m.count.add_(x.sum()),
        lambda m, x: setattr(m, "count", m.count + x.sum()),
        lambda m, x: m.bias.detach().copy_(x[0]),
        _running_maximum,
    ],
)
def test_a_write_that_depends_on_a_sample_raises(how, wrap):
    module = Counting(how)
    before, x = copy.deepcopy(module.state_dict()), torch.arange(12.0).view(4, 3) / 4
    with pytest.raises(ValueError, match="writes values that depend on the sample"):
        per_sample_norms(wrap(module))(params_of(module), x)
    assert_close(module.state_dict(), before, rtol=0, atol=0)


@either_route
def test_running_statistics_are_refused(wrap):
    mean, variance = torch.zeros(3), torch.ones(3)

    def f(w, x):
        return F.batch_norm(x, mean, variance, w, training=True).sum()

    with pytest.raises(ValueError, match="updates running statistics"):
        per_sample_norms(wrap(f))(torch.ones(3), torch.randn(1, 4, 3))
    assert not mean.any()


@quietly
@either_route
def test_a_table_that_f_builds_once_is_not_state(wrap):
    tables = []

    def f(w, x):
        if not tables:
            tables.append(torch.zeros(3, dtype=x.dtype))
            tables[0][1:] = 2
        return loss(w, x * tables[0])

    w, x = randn(3, 3), randn(4, 3)
    assert_close(jacobian(wrap(f), chunk_size=2)(w, x), looped_jacobian(f, w, (x,)))
    assert tables[0].tolist() == [0, 2, 2]


def dropping(w, x):
    h = F.dropout(w @ x.abs())
    return h.sum() if x[0] > 0 else -h.sum()


@quietly
@either_route
def test_draws(wrap):
    w, x = randn(64, 1), torch.tensor([[1.0], [-1], [1], [1], [-1]]).double()
    with pytest.raises(ValueError, match=r'draws random numbers.*randomness="different"'):
        jacobian(wrap(dropping))(w, x)
    torch.manual_seed(1)
    wanted, after = grad(dropping)(w, x[0]).T * x, torch.rand(())
    torch.manual_seed(1)
    assert_close(jacobian(wrap(dropping), randomness="same", chunk_size=3)(w, x), wanted)
    assert torch.rand(()) == after
    assert len(jacobian(wrap(dropping), randomness="different")(w, x).abs().unique(dim=0)) == 5


@pytest.mark.parametrize(
    "draw",
    [
        lambda _: torch.rand(()),
        lambda own: torch.rand((), generator=own),
        lambda own: torch.poisson(torch.ones(()), own),
    ],
)
def test_a_draw_by_a_later_sample_is_refused(draw):
    def f(w, x):
        return loss(w, x) * (draw(torch.Generator()) if x[0].item() > 5 else 1)

    with pytest.raises(ValueError, match="draws random numbers"):
        per_sample_norms(f)(randn(3, 3), torch.arange(9.0).double().view(3, 3))


@quietly
@either_route
def test_all_samples_share_a_draw_from_the_users_own_generator(wrap):
    def f(w, x):
        return w * torch.rand((), generator=own) if x > 0 else w

    own, x = torch.Generator().manual_seed(1), torch.arange(5.0)
    J = per_sample_jacrev(wrap(f), randomness="same", chunk_size=2)(torch.ones(()), x)
    drawn = torch.rand(2, generator=torch.Generator().manual_seed(1))
    assert J.tolist() == [1, *[drawn[0]] * 4]
    assert torch.rand((), generator=own) == drawn[1]


def _with_cond(w, x):
    return torch.cond(x[0] > 0, lambda x: (w @ x).sin(), lambda x: (w @ x).cos(), (x,)) + w[0]


def _with_while_loop(w, x):
    start = torch.zeros((), dtype=x.dtype), x
    return torch.while_loop(lambda n, _: n < x[0] + 1, lambda n, h: (n + 1, w @ h), start)[1] + w[0]


def _with_python(w, x):
    h, n = x, 0
    while n < x[0] + 1:
        h, n = w @ h, n + 1
    return h + w[0]


@quietly
@either_route
def test_torchs_control_flow_differentiates_what_its_functions_close_over(wrap):
    w, x = randn(3, 3), randn(5, 3)
    x[:, 0] = torch.tensor([1, -1, -0.5, 2, 1])
    branching = lambda w, x: (w @ x).sin() + w[0] if x[0] > 0 else (w @ x).cos() + w[0]  # noqa: E731
    for f, plain in [(_with_cond, branching), (_with_while_loop, _with_python)] * 2:
        assert_close(jacobian(wrap(f))(w, x), looped_jacobian(plain, w, (x,)))


def test_torchs_other_control_flow_is_refused():
    from torch._higher_order_ops import map as mapped

    with pytest.raises(ValueError, match="needs the compiler"):
        jacobian(lambda w, x: mapped(lambda row: w @ row, x))(randn(3, 3), randn(2, 4, 3))


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped product")
@pytest.mark.parametrize("transposed", [False, True])
def test_the_weights_of_experts_are_factored(transposed):
    def f(p, x, ends):
        first, second = (w.mT if transposed else w for w in p.values())
        hidden = F.grouped_mm(x, first, offs=ends).tanh()
        return F.grouped_mm(hidden, second, offs=ends).sin().sum(0)[:2]

    shapes = [(3, 32, 16), (3, 16, 32)] if transposed else [(3, 16, 32), (3, 32, 16)]
    params = {"first": torch.randn(shapes[0]) / 4, "second": torch.randn(shapes[1]) / 4}
    batch = torch.randn(3, 5, 16), torch.tensor([[1, 3, 5], [0, 0, 5], [2, 2, 5]]).int()
    J = per_sample_linearize(f)(params, *batch)[1]
    assert factored_in(J) == set(params)
    assert_stands_for(J, looped_jacobian(f, params, batch), params, 1e-4)


@quietly
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_draws_under_checkpointing_are_those_of_a_loop(randomness):
    def f(w, x):
        return checkpoint(lambda: F.dropout(w @ x).square().sum(), use_reentrant=False)

    w, x, rows = randn(9, 3), randn(4, 3), []
    for at, row in enumerate(x):
        if at == 0 or randomness == "same":
            torch.manual_seed(1)
        rows.append(looped_jacobian(f, w, (row[None],)))
    torch.manual_seed(1)
    assert_close(jacobian(f, randomness=randomness)(w, x), torch.cat(rows))


def test_threads_may_share_a_module():
    module = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 256))
    params, x, results = params_of(module), torch.randn(4, 8), []
    norms = per_sample_norms(module, [0])

    def work():
        results.extend([norms(params, x) for _ in range(15)])

    with warnings.catch_warnings():
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert_close(results, [norms(params, x)] * 45)
    assert all(type(p) is nn.Parameter for p in module.parameters())
