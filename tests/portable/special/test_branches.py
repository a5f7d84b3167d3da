"""The branch not taken."""

import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import where
from torch.func import functionalize, grad, hessian, jacrev, linearize, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import functx
from functx import transformable
from tests.portable.special.comparing import T, assert_true, compiled

X, W = T([-1.0, 0.0, 4.0, 2.5]), T(0.7)
KEPT = X > 1
SAFE = T([3.0, 3.0, 0.0, 0.0])  # moves the dropped entries to where nothing is singular


def scaled_in_place(x, w):
    y = x.log()
    y *= w
    y += x
    return where(KEPT, y, 0)


def filled_in_place(x, w):
    y = w * x.log()
    y.masked_fill_(~KEPT, 2.0)
    return y * x


def assigned(x, w):
    y = w * x.log()
    y[~KEPT] = 1.0
    return y * x


def copied_by_mask(x, w):
    y = 3 * x
    y[KEPT] = (w * x.sqrt())[KEPT]
    return y


def operand_overwritten(x, w):
    shift = 2 * x
    y = w * x.log() + shift
    shift += 1
    return where(KEPT, y, shift)


def used_twice(x, w):
    y = w * x.sqrt()
    return where(KEPT, y, 1) + y.masked_fill(x < 3.5, 0) * (X > 3)


def many_steps(x, w):
    y = x.log()
    for _ in range(70):
        y = y.sin() * 1.01
    return where(KEPT, w * y, 0)


CASES = {
    "root": lambda x, w: where(KEPT, x.sqrt(), 3 * x),
    "other side": lambda x, w: where(~KEPT, w * x, w * torch.log(x).square()),
    "method": lambda x, w: (w / x.rsqrt()).where(KEPT, x),
    "by name": lambda x, w: where(condition=~KEPT, other=torch.pow(x, exponent=w), input=x),
    "masked_fill": lambda x, w: F.gelu(w * x**0.5).masked_fill(~KEPT, 0),
    "index": lambda x, w: (w / x)[KEPT],
    "columns": lambda x, w: (x.log() * torch.stack([w, w * w])[:, None])[:, KEPT],
    "positions": lambda x, w: (w * x.log())[[2, 3, 3]],
    "masked_select": lambda x, w: torch.masked_select(x * x.log() * w, KEPT),
    "triangle": lambda x, w: (w * x.log()).expand(2, 4).triu(2),
    "nested": lambda x, w: where(KEPT, where(X < 3, x.log(), w * x.sqrt()), x),
    "reshaped": lambda x, w: where(KEPT[:, None], x.log()[:, None] * x * w, 0).T,
    "constant": lambda x, w: where(KEPT, w * x * (X + (x.detach() - X).round()).log(), 0),
    "overflow": lambda x, w: where(KEPT, (w * (2.5 - x) * 800).exp().log1p(), x),
    "aten": lambda x, w: torch.ops.aten.where.self(KEPT, torch.ops.aten.sqrt.default(x) * w, x),
    **{
        f.__name__: f
        for f in (scaled_in_place, filled_in_place, assigned, copied_by_mask, operand_overwritten)
    },
    "used_twice": used_twice,
    "many_steps": many_steps,
}


def safely(name):
    """Only the kept entries, which the shift leaves alone, go through the singular steps."""
    f = CASES[name]
    plain = {
        "root": lambda x, w: where(KEPT, (x + SAFE).sqrt(), 3 * x),
        "other side": lambda x, w: where(~KEPT, w * x, f(x + SAFE, w)),
        "filled_in_place": lambda x, w: where(KEPT, w * (x + SAFE).log(), 2) * x,
        "assigned": lambda x, w: where(KEPT, w * (x + SAFE).log(), 1) * x,
        "copied_by_mask": lambda x, w: where(KEPT, f(x + SAFE, w), 3 * x),
        "operand_overwritten": lambda x, w: where(KEPT, f(x + SAFE, w), 2 * x + 1),
        "used_twice": lambda x, w: where(KEPT, f(x + SAFE, w), 1),
        "reshaped": lambda x, w: where(KEPT[:, None], (x + SAFE).log()[:, None] * x * w, 0).T,
    }
    if name in ("method", "by name", "nested", "overflow", "aten"):
        return lambda x, w: where(KEPT, f(x + SAFE, w), x)
    return plain.get(name, lambda x, w: f(x + SAFE, w))


@pytest.mark.parametrize("name", CASES)
def test_has_the_derivatives_of_the_branch_taken(name):
    stacks = ["r", "aa", "rf", "fr"]
    if name in ("root", "filled_in_place", "columns"):
        stacks += ["f", "rr", "ff", "vr", "rv", "vfr", "rrr", "rfr"]
    assert_true(CASES[name], safely(name), X, W, stacks=stacks)


def loss(f):
    return lambda x, w: f(x, w).square().sum()


def wanted_gradients(name):
    return grad(loss(safely(name)), (0, 1))(X, W)


@pytest.mark.parametrize("name", ["other side", "filled_in_place"])
def test_compiles(name):
    got = compiled(grad(transformable(loss(CASES[name])), (0, 1)))(X, W)
    assert_close(got, wanted_gradients(name))


def test_under_other_tracers():
    f = transformable(loss(CASES["other side"]))
    assert_close(functionalize(grad(f, (0, 1)))(X, W), wanted_gradients("other side"))
    with pytest.warns(UserWarning, match="get_attr"):
        pushed = linearize(lambda w: grad(f, 1)(X, w), W)[1](torch.ones_like(W))
    assert_close(pushed, hessian(loss(safely("other side")), 1)(X, W))


def through_a_view(x):
    y = x.log()
    y.view(2, 2).T[0] += 1
    return where(x > 1, y, 0)


def through_data(x):
    y = x.log()
    y.data.mul_(2)
    return where(x > 1, y, 0)


def without_a_graph(x):
    y = x.log()
    with torch.no_grad():
        y += 1
    return where(x > 1, y, 0)


@pytest.mark.parametrize("f", [through_a_view, through_data, without_a_graph])
def test_a_write_to_the_branch_keeps_its_value(f):
    x = X.clone().requires_grad_()
    assert_close(transformable(f)(x), f(x))
    if f is through_a_view:
        assert_close(compiled(transformable(f))(x), f(x))
        assert_close(functionalize(transformable(f))(x), f(x))


def test_a_selection_by_value():
    x = T([0.0, 0.5])
    assert_close(grad(transformable(lambda p: p.log().clamp(min=-9).sum()))(x), T([0.0, 2]))
    got = hessian(transformable(lambda p: torch.nan_to_num(p * p.log()).sum()))(x)
    assert_close(got, T([0.0, 2]).diag())


def test_a_batched_mask_and_a_shared_weight():
    def f(w, x):
        return where(x > 1, (w * x).sqrt(), 3 * w * x)

    assert_close(vmap(grad(transformable(f)), (None, 0))(T(1.0), T([-1.0, 4])), T([-3.0, 1]))
    assert_close(functx.clipped_grad(f, 100.0)(T(1.0), T([-1.0, 4])).grads, T(-2.0))


def test_a_mask_that_keeps_nothing():
    assert not grad(transformable(lambda x: x.log()[x > 9].sum()))(X).any()


def test_gaps_in_the_data():
    y = T([1.0, math.nan, 3.0])
    f = transformable(lambda w: where(y.isnan(), 0, (w * y - 1) ** 2).sum())
    assert_close(grad(f)(T(1.0)), T(12.0))


def test_a_derivative_that_is_undefined_stays_nan():
    def f(x):
        y = x.sqrt()
        return (where(x > 1, y, 0) + y.sin()).sum()

    assert not grad(transformable(f))(X)[:2].isfinite().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wider_scalar_leaves_the_type_alone(dtype):
    f, x = CASES["other side"], X.to(dtype)
    y, pull = torch.func.vjp(transformable(f), x, W)
    assert_close(y, f(x, W))
    assert all(g.isfinite().all() for g in pull(torch.ones_like(y)))


def test_the_gradient_of_an_intermediate_result():
    def f(x):
        y = x.log()
        total = where(KEPT, 1 / y.sqrt(), 0).sum() + y[2:].sum()
        return torch.autograd.grad(total, y)[0]

    wanted = where(KEPT, 1 - X.log() ** -1.5 / 2, 0)
    assert_close(transformable(f)(X.clone().requires_grad_()), wanted)


def test_a_bypassed_result_has_no_partial_gradient():
    def f(x):
        y = x.log()
        return y, where(KEPT, y, 0).sum() + y[2]

    y, total = transformable(f)(X.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="not have been used in the graph"):
        torch.autograd.grad(total, y)


def test_a_hook_sees_the_whole_gradient_or_is_refused():
    def f(x, early):
        y = x.log()
        z = 2 * y
        if early:
            y.register_hook(seen.append)
        total = where(KEPT, z, 0).sum()
        y.retain_grad()
        return total

    seen = []
    transformable(f)(X.clone().requires_grad_(), early=True).backward()
    assert_close(seen, [T([0.0, 0, 2, 2])])
    with pytest.raises(ValueError, match="call retain_grad before the selection"):
        transformable(f)(X.clone().requires_grad_(), early=False)


@pytest.mark.parametrize("inside", [False, True])
def test_with_checkpoint(inside):
    f = loss(CASES["other side"])
    f = functx.checkpoint(transformable(f)) if inside else transformable(functx.checkpoint(f))
    assert_close(grad(f, (0, 1))(X, W), wanted_gradients("other side"))
    x, w = X.clone().requires_grad_(), W.clone().requires_grad_()
    assert_close(torch.autograd.grad(f(x, w), (x, w)), wanted_gradients("other side"))


@pytest.mark.parametrize("name", ["functx", "torch"])
def test_a_checkpoint_between_the_steps_still_runs(name):
    def pick(y):
        return where(y > -9, y * y, 0)

    def f(x):
        if name == "functx":
            return functx.checkpoint(pick)(x.log()).sum()
        return torch.utils.checkpoint.checkpoint(pick, x.log(), use_reentrant=False).sum()

    x = T([1e-60, 2.0]).requires_grad_()
    assert_close(torch.autograd.grad(transformable(f)(x), x), torch.autograd.grad(f(x), x))


def test_compiles_inside_a_checkpoint():
    f = functx.checkpoint(lambda x: (1 / 2**x).sum())
    x = T([1.0, 2.0]).requires_grad_()
    assert_close(compiled(transformable(lambda x: f(x.sqrt())))(x), f(x.sqrt()))


def test_sparse_transforms():
    f, plain = (lambda x, f=f: loss(f)(x, W) for f in (CASES["root"], safely("root")))
    assert_close(functx.sparse_hessian(f)(X).to_dense(), hessian(plain)(X))
    assert_close(
        functx.sparse_jacobian(CASES["root"])(X, W).to_dense(), jacrev(safely("root"))(X, W)
    )


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **(kwargs or {}))


def operators_of(f, x):
    with Operators() as mode:
        grad(f)(x)
    return mode.seen


@pytest.mark.parametrize(
    "f",
    [
        lambda x: where(x > 1, x.tanh() ** 2 / 3, x * x).sum(),
        lambda x: where(x > 1, (x * x + 1).sqrt(), x.exp()).sum() + x.norm() ** 2,
    ],
    ids=["no singular operator", "no singular value"],
)
def test_runs_no_more_operators_than_torch(f):
    assert operators_of(transformable(f), X) == operators_of(f, X)


def test_a_loop_of_selections_takes_linear_work():
    def work(rounds):
        def f(x):
            for _ in range(rounds):
                x = x + where(x > 1, x.log(), 0) / 100
            return x.sum()

        assert grad(transformable(f))(X).isfinite().all()
        return len(operators_of(transformable(f), X))

    assert work(80) < 2.5 * work(40)


def test_keeps_nothing_alive():
    def f(x):
        y = x.log() + x
        references.append(weakref.ref(y))
        del y
        assert references[0]() is None
        y = x.sqrt()
        return y, where(x > 1, y, 0)

    references, x = [], X.clone().requires_grad_()
    gc.collect()
    gc.disable()
    try:
        result = transformable(f)(x)
        assert not [x for x in gc.get_objects() if type(x).__name__ == "_Step"]
    finally:
        gc.enable()
    assert result[1].requires_grad
