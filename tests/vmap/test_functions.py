"""Each kind of function that torch's `vmap` refuses, against the loop."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special
from torch import nn
from torch.func import grad, jacfwd, jacrev
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import functx
from functx import transformable, vmap
from functx._torch.running import in_transform
from tests.paths import only_fast_paths, slow_paths
from tests.vmap.plain import assert_equals_the_loop, counted, looped, one_at_a_time, randn

POSITIONS = torch.tensor([0, 2, 1, -1, 2, -3, 1, 0])


def written(index, value=lambda x: x[0, 0].sin(), add=False):
    def f(x, i):
        y = x * 2
        y[index(i)] = y[index(i)] + value(x) if add else value(x)
        return y

    return f


def through_a_view(x, i):
    y = x * 2
    row = y[i]
    row.mul_(x[0])
    y[i][1] = 7.0
    y.add_(1)
    y[:, i] += row[:3] * 2
    return y + row


def counts(x, i):
    found = torch.zeros(3, dtype=x.dtype)
    found[i] += x[0, 0]
    found[(i + 1) % 3] = 1
    return found


# These need no second run, so `transformable` has them under torch's `vmap` too.
GATHERS = {
    "row": lambda x, i: x[i],
    "column": lambda x, i: x[:, i],
    "int32 after an ellipsis": lambda x, i: x[None, ..., i.int()],
    "two": lambda x, i: x[i, -1 - i % 3],
    "beside a list": lambda x, i: x.view(3, 2, 2)[i, :, [1, 0, 1]],
    "beside a mask": lambda x, i: x[[True, False, True], i],
    "of a constant": lambda x, i: x * torch.arange(3.0)[i],
    "window": lambda x, i: x[:, i % 3 : i % 3 + 2],
    "stepped window": lambda x, i: x.flatten()[i + 3 : i + 8 : 2],
    "window from the end": lambda x, i: x.flatten()[i - 6 : i - 4],
    "write": written(lambda i: i),
    "write a number": written(lambda i: (1, i), lambda x: 3.0),
    "write a row": written(lambda i: i, lambda x: x[None, 1].cos()),
    "add to a window": written(lambda i: (..., slice(i % 3, i % 3 + 2)), add=True),
    "write by a mask": written(lambda i: torch.arange(3) >= i, lambda x: x[0].cos()),
    "through a view": through_a_view,
}


@pytest.mark.parametrize("name", GATHERS)
def test_a_batched_index(name):
    f, x = GATHERS[name], randn(8, 3, 4)
    assert_equals_the_loop(f, x, POSITIONS, runs=1)
    assert_close(torch.vmap(transformable(f))(x, POSITIONS), looped(f, x, POSITIONS))
    slopes = torch.vmap(jacfwd(transformable(f)))(x, POSITIONS)
    by_hand = lambda x, i: torch.autograd.functional.jacobian(lambda x: f(x, i), x)  # noqa: E731
    assert_close(slopes, looped(by_hand, x, POSITIONS))


def test_a_bad_index_raises_as_in_the_loop():
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        vmap(lambda x, i: x[i])(randn(4, 3), torch.tensor([0, 3, -4, 1]))
    with pytest.raises(ValueError, match=r"differs between the samples.*functx\.vmap"):
        torch.vmap(transformable(lambda x, i: x[:i].sum()))(randn(2, 3), torch.tensor([1, 2]))


def test_a_write_that_a_view_of_a_gather_would_miss():
    def f(x, i):
        y = x.clone()
        tail = y[i][1:]
        y.mul_(2)
        return tail

    x = randn(8, 3, 4)
    with one_at_a_time("keep x.i. in a variable"):
        assert_close(vmap(f)(x, POSITIONS), looped(f, x, POSITIONS))


def test_a_filled_tensor_is_batched_only_by_the_vmaps_that_write_to_it():
    def by_the_sample(x, w):
        filled = torch.zeros(2, dtype=x.dtype)
        filled[0] = x[0]
        return (2 * x).copy_(filled.sum()) * w

    def by_both(x, w):
        filled = torch.zeros(2, dtype=x.dtype)
        filled[0], filled[1] = x[0], x[1] * w[0]
        return filled

    x, ws = randn(4, 3), randn(2, 3)
    for f in (by_the_sample, by_both):
        wanted = torch.stack([torch.stack([f(row, w) for row in x]) for w in ws])
        assert_close(torch.vmap(vmap(f, (0, None)), (None, 0))(x, ws), wanted)


@pytest.mark.parametrize(
    "make",
    [torch.tensor, torch.as_tensor, torch.ones(1).double().new_tensor, torch.ones(1).double().new],
)
def test_a_tensor_of_scalars_keeps_their_batch_and_derivatives(make):
    def f(t):
        return make([[t.cos(), -t.sin()[None]], [np.float64(0.1), 1], [t > 0, t.float()]])

    t = randn(5)
    wanted = [t.cos(), -t.sin(), 0.1 * t**0, t**0, (t > 0).double(), t.float().double()]
    assert_close(torch.vmap(transformable(f))(t), torch.stack(wanted, 1).view(5, 3, 2))
    assert_close(vmap(jacrev(f))(t)[:, 0], torch.stack([-t.sin(), -t.cos()], 1))


def piecewise(x, w):
    if x[0] < -0.5:
        return (-x[0] * w).log()
    if x[0] < 0.5:
        return (0.25 - x[0] ** 2).sqrt() * w
    return ((x[0] - 0.5) * w).sqrt()


def newton(x, w):
    a = y = (3 * x[0]).exp() * w[0]
    while abs(y * y - a) > 1e-13 * a:
        y = (y + a / y) / 2
    return y


def filled(x, w):
    out, total = torch.zeros(3, 3, dtype=x.dtype), torch.tensor(0.0, dtype=x.dtype)
    for i in range(3):
        out[i, :2] = x[i] * w[:2]
        out[i].mul_(x[0])
        total += x[i]
    return out * total


def set_by_mask(x, w):
    y = x.clone()
    y[x > 0] = (x * w[0])[x > 0].sqrt()
    return y


def guarded(x, w):
    if x[0] <= 0:
        return w.sum()
    if x[1] <= 0:
        return w.prod()
    return torch.linalg.cholesky(x[:2].diag() * w[0]).sum() + w[int(x[1] > 0) * 2 - 3]


READS = {
    "if": (piecewise, 4),
    "while": (newton, 20),
    "range": (lambda x, w: sum(w**k for k in range((x > 0).sum())) + x[0] * w, 6),
    "int of a float": (lambda x, w: w[int(x[0].abs().clamp(max=2))] * x, 4),
    "item of an integer": (lambda x, w: w[x[:3].argmax().item()] * x, 4),
    "tolist": (lambda x, w: sum(x[:2].argsort().tolist()[:1]) * w + x[0], 3),
    "a size": (lambda x, w: x.topk((x > 0).sum()).values.sum() * w, 6),
    "a roll": (lambda x, w: x.roll(int(x.argmax())) * w[0], 5),
    "a prefix": (lambda x, w: x[: x.argmax()].sum() * w, 5),
    "mask": (lambda x, w: x[x > 0].log().sum() * w, 6),
    "mask of columns": (lambda x, w: (w[:, None] * x)[1:, x > 0].sqrt().sum(1), 6),
    "mask of a matrix": (lambda x, w: x.view(2, 2)[x.view(2, 2) > 0].cumsum(0).sum() * w, 6),
    "masked_select": (lambda x, w: x.masked_select(x > 0).square().sum() * w, 20),
    "nonzero": (lambda x, w: x[(x.view(2, 2) > 0).nonzero().sum(1)].sum() * w, 6),
    "where": (lambda x, w: x[torch.where(x > 0)[0]].sqrt().sum() * w, 6),
    "equal": (lambda x, w: w * x[0] if torch.equal(x[:2], x[:2].abs()) else w, 3),
    "allclose": (lambda x, w: w * x[0] if torch.allclose(x[0], x[1], atol=1) else w, 3),
    "set by mask": (set_by_mask, 6),
    "fresh tensors": (filled, 3),
    "a count": (lambda x, w: counts(x[None] * w[0], x[:3].argmax()), 2),
    "a guarded error": (guarded, 6),
}


@pytest.mark.parametrize("name", READS)
def test_samples_run_together_as_far_as_they_agree(name):
    f, runs = READS[name]
    x, w = randn(8, 4).repeat(8, 1), randn(3).exp()
    assert_equals_the_loop(f, x, w, in_dims=(0, None), runs=runs)
    by_hand = lambda x, w: torch.autograd.functional.jacobian(f, (x, w))  # noqa: E731
    for jacobian in (jacrev, jacfwd):
        with only_fast_paths():
            got = vmap(jacobian(f, (0, 1)), (0, None))(x, w)
        assert_close([J[:8] for J in got], list(looped(by_hand, x[:8], w, in_dims=(0, None))))


def test_a_branch_on_which_all_agree_takes_one_run():
    assert_equals_the_loop(lambda x: x.log() if x > 0 else x, randn(9).exp(), runs=1)


def test_f_cannot_catch_the_error_of_another_sample():
    def f(A):
        try:
            return torch.linalg.cholesky(A)
        except torch.linalg.LinAlgError:
            return torch.zeros_like(A)

    A = torch.tensor([4.0, -1, 9]).view(3, 1, 1)
    with one_at_a_time():
        assert vmap(f)(A).flatten().tolist() == [2, 0, 3]


def test_a_bare_except_hides_nothing():
    def f(x):
        try:
            return x * x.item() if x > 0 else -x
        except:  # noqa: E722
            return x * 0

    with one_at_a_time():
        assert vmap(f)(torch.tensor([2.0, -1, 3, -4])).tolist() == [4, 1, 9, 4]


def test_the_gradient_of_a_tangent():
    def pushed(v):
        return torch.func.jvp(lambda w: vmap(piecewise, (0, None))(x, w), (w,), (v,))[1].sum()

    x, w = randn(30, 1), randn(3).exp()
    by_loop = grad(lambda w: looped(piecewise, x, w, in_dims=(0, None)).sum())(w)
    assert_close(grad(pushed)(randn(3)), by_loop)


def test_a_solver_never_meets_a_sample_that_has_left():
    def solver(x, a):
        assert a > 0
        return a.sqrt()

    def f(a):
        if a < -5:
            return a
        return -a if a < 0 else functx.custom_root(lambda x, a: x * x - a, solver)(a, a)

    a = torch.tensor([4.0, -1, 9, -6, 16, -2, -7]).double()
    assert vmap(f)(a).tolist() == [2, 1, 3, -6, 4, 2, -7]


LOOPED = {
    "item": lambda x: x * x[0].item(),
    "math": lambda x: x * math.gamma(abs(x[0])),
    "SciPy": lambda x: x * torch.from_numpy(special.erf(x.detach().cpu().numpy())).mul_(2).to(x),
    "torch's checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    "on one side": lambda x: x * float(x.detach()[1]) if x[0] > 0 else x.sin(),
}


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("name", LOOPED)
def test_anything_else_runs_one_sample_at_a_time(name):
    f, x = LOOPED[name], randn(9, 3)
    with one_at_a_time(rf"test_functions\.py:{f.__code__.co_firstlineno} with") as seen:
        assert_close(vmap(f, chunk_size=4)(x), looped(f, x))
    assert [warning.filename for warning in seen] == [__file__]
    x.requires_grad_()
    with one_at_a_time():
        got = torch.autograd.grad(vmap(f)(x).sin().sum(), x)
    assert_close(got, torch.autograd.grad(looped(f, x).sin().sum(), x))


def test_the_loop_applies_transformable_on_a_path_that_only_a_late_sample_takes():
    def f(x):
        return grad(lambda t: torch.tensor([t, t * t]).sum())(x) if x.item() > 5 else x

    with one_at_a_time():
        assert vmap(f)(torch.arange(8.0)).tolist() == [0, 1, 2, 3, 4, 5, 13, 15]


def test_many_paths_end_in_the_loop():
    def f(n):
        steps = 0
        for _ in range(7):
            steps, n = (steps + 1 if n % 2 else 2 * steps), n // 2
        return steps

    n, counting = torch.arange(256) % 128, counted(f)
    with slow_paths() as messages:
        assert vmap(counting)(n).tolist() == [f(k) for k in n]
    assert counting.runs < 1.1 * len(n)
    (message,) = messages
    assert f"many different branches at {__file__}:{f.__code__.co_firstlineno + 3}" in message


def test_the_error_is_that_of_the_first_sample_that_fails():
    def f(n):
        if n > 1:
            raise KeyError(int(n))
        return n

    with pytest.raises(KeyError, match="5") as raised:
        vmap(f)(torch.tensor([0, 5, 1, 2, 2, 2, 9]))
    assert raised.value.__context__ is None


def test_running_out_of_memory_is_not_retried():
    @counted
    def f(x):
        raise torch.OutOfMemoryError("full")

    with pytest.raises(torch.OutOfMemoryError):
        vmap(f)(randn(3))
    assert f.runs == 1


def _marked(x):
    x = x.clone()
    x.requires_grad = True
    return x


@pytest.mark.parametrize(
    "track",
    [lambda x: x.detach().requires_grad_(), lambda x: x.clone().requires_grad_(True), _marked],
)
def test_a_physics_informed_residual_stays_vectorised(track):
    net = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)).double()

    def residual(x, t):
        x, t = track(x), track(t)
        u = net(torch.stack([x, t]))[0]
        u_x, u_t = torch.autograd.grad(u, (x, t), create_graph=True)
        return u_t + u * u_x - torch.autograd.grad(u_x, x, create_graph=True)[0]

    def with_gradients(r):
        return r, torch.autograd.grad(r.square().sum(), list(net.parameters()))

    x, t, counting = randn(7), randn(), counted(residual)
    got = with_gradients(vmap(counting, (0, None))(x, t))
    assert_close(got, with_gradients(looped(residual, x, t, in_dims=(0, None))))
    assert counting.runs == 2


def test_autograd_for_arguments_that_are_tracked_already():
    def f(x, w):
        slopes = torch.autograd.grad((x * w).sin().sum(), (x, w), create_graph=True)
        return slopes[0] * slopes[1]

    x, w = randn(5, 3).requires_grad_(), randn(3).requires_grad_()
    got, wanted = vmap(f, (0, None))(x, w), x * w * (x * w).cos() ** 2
    assert_close(got, wanted)
    assert_close(torch.autograd.grad(got.sum(), (x, w)), torch.autograd.grad(wanted.sum(), (x, w)))


def test_autograd_for_a_tensor_that_f_closes_over():
    def f(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(F.linear(x, w).sum(), (x, w), allow_unused=True)[1]

    x, w = randn(5, 3), randn(1, 3).requires_grad_()
    with one_at_a_time("pass that as an argument"):
        assert_close(vmap(f)(x), x[:, None])


@pytest.mark.parametrize(
    ("f", "runs"),
    [
        (lambda x, ids: functx.bincount(ids, x).mean(), 4),
        (lambda x, ids: functx.bincount(ids, x, minlength=3).mean(), 1),
        (lambda x, ids: functx.segment_reduce(x, ids, "sum", ignore_index=2).mean(), 4),
        (lambda x, ids: functx.segment_softmax(x, ids), 1),
    ],
)
def test_each_sample_has_its_own_number_of_segments(f, runs):
    ids = torch.tensor([[0, 0, 0], [0, 1, 1], [2, 0, 0]] * 4)
    assert_equals_the_loop(f, randn(12, 3), ids, runs=runs)


def test_a_function_that_keeps_falling_to_the_loop_tries_the_batch_seldom_and_recovers():
    x, reads, tried = randn(4, 3), [True], []

    def f(x):
        if in_transform():
            tried.append(call)
        return x * (x.sum().item() if reads[0] else x.sum())

    mapped = vmap(f)
    for call in range(100):  # noqa: B007
        with one_at_a_time():
            assert_close(mapped(x), x * x.sum(1, keepdim=True))
    assert tried == [0, 1, 3, 7, 15, 31, 63, 95]
    reads[0] = False
    with one_at_a_time():
        for _ in range(27):
            mapped(x)
    with only_fast_paths():
        for _ in range(2):
            assert_close(mapped(x), x * x.sum(1, keepdim=True))
