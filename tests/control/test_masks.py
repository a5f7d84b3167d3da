"""A branch or a step that a sample does not take leaves no mark on it."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacfwd, jvp
from torch.testing import assert_close

import functx
from functx import cond, while_loop
from tests.control.plain import PLAIN, assert_equals_the_loop, double, either_vmap, randn
from tests.nesting import loop

W, XS = double(1.3, 0.4), double(-2.0, 0.3, 4.0, -0.5, 9.0)


def singular_branches(c):
    return lambda w, x: c.cond(x > 0, lambda x: (w * x).sqrt(), lambda _: (-w * x).log(), (x,))


def nested_branches(c):
    def f(w, x):
        def upper():
            return c.cond(x < 1, lambda: (1 - x * x).sqrt() * w, lambda: (w * (x - 1)).sqrt())

        return c.cond(x < -1, lambda: (-x).log() * w.sin(), upper)

    return f


def singular_steps(c):
    """One step too many takes the root of a negative number."""

    def f(w, x):
        return c.while_loop(lambda y: y > 0, lambda y: (y.sqrt() * w[1] + y / 2 - w[0],), (x,))

    return f


def loop_in_a_branch(c):
    """It would never end for a negative `x`."""

    def f(w, x):
        def doubled():
            return c.while_loop(lambda y: y < 20, lambda y: (y * (1 + w.sum()),), (x,))[0]

        return c.cond(x > 0, doubled, lambda: x * w[0])

    return f


def all_three(c):
    def f(w, x):
        def step(y, count):
            def mixed(y, weight):
                return c.cond(y > 2, lambda: (y - 2).sqrt() * weight, lambda: y - weight), y

            last, ys = c.scan(mixed, y, w)
            return c.while_loop(lambda z: z > 1, lambda z: (z.log(),), (last,))[0], count + ys[1]

        return c.while_loop(lambda y, _: y > -1, step, (x, x * 0))

    return f


def derivative_in_a_branch(c):
    def f(w, x):
        def slopes():
            first = grad(lambda y: (y * w).sqrt().sum())
            return w / first(x) + grad(first)(x) + jvp(torch.log, (x,), (x * w[0],))[1]

        return c.cond(x > 0, slopes, lambda: w)

    return f


def vmap_in_a_branch(c):
    def f(w, x):
        def each(v):
            return c.cond(v * x > 1, lambda: (v * x - 1).sqrt(), lambda: v * x.log())

        mapped = torch.vmap(each) if c is functx else loop(each, (0,))
        return c.cond(x > 0, mapped, torch.sin, (w,))

    return f


def first_use_without_a_graph(c):
    def f(w, x):
        def scaled():
            with torch.no_grad():
                sign = (w * x).sign()
            return sign * (w * x).sqrt()

        return c.cond(x > 0, scaled, lambda: w * x)

    return f


def writes_of_its_own(c):
    def f(w, x):
        def step(y, table):
            table = table.clone()
            table[0] += y.log()
            return y - 3, table.mul_(w)

        return c.while_loop(lambda y, _: y > 0, step, (x, w * x))

    return f


def checkpoint_inside(c):
    def f(w, x):
        root = c.checkpoint(lambda y: (y * w * x).sqrt())
        return c.cond(x > 0, root, lambda y: y * w, (x.exp(),))

    return f


def checkpoint_outside(c):
    return lambda w, x: c.checkpoint(lambda y: all_three(c)(w, y))(x)


def root_inside(c):
    def f(w, x):
        def by_a_solver():
            solver = lambda _, a: float(a * W[0]) ** 0.5  # noqa: E731
            return functx.custom_root(lambda y, a: y * y - a * w[0], solver)(x, x)

        return c.cond(x > 0, by_a_solver if c is functx else lambda: (x * w[0]).sqrt(), lambda: x)

    return f


@either_vmap
@pytest.mark.parametrize(
    "build",
    [
        singular_branches,
        nested_branches,
        singular_steps,
        loop_in_a_branch,
        all_three,
        derivative_in_a_branch,
        vmap_in_a_branch,
        first_use_without_a_graph,
        writes_of_its_own,
        checkpoint_inside,
        checkpoint_outside,
        root_inside,
    ],
)
def test_equals_the_loop(build, vmap):
    assert_equals_the_loop(build, W, XS, vmap)


def in_its_tangent(f):
    return grad(lambda v, x: jvp(lambda w: f(w, x), (torch.ones_like(v),), (v,))[1])


@pytest.mark.parametrize(
    "order", [grad, lambda f: grad(grad(f)), lambda f: grad(jacfwd(f)), in_its_tangent]
)
def test_an_infinite_slope_of_a_live_sample_stays_its_own(order):
    def f(w, x):
        return cond(x > 0, lambda: (w * x - 1).sqrt(), lambda: w**3 * x)

    w, xs = double(1.0)[0], double(1.0, -1.0, 2.0)
    got = torch.vmap(order(f), (None, 0))(w, xs)
    assert not got[0].isfinite()
    assert_close(got[1:], loop(order(f), (None, 0))(w, xs[1:]))


@pytest.mark.parametrize("in_dims", [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_each_tensor_has_its_own_vmaps_and_dims(in_dims):
    def run(c, over):
        def f(a, b, z):
            inner = lambda: c.cond(b[0] > 0, lambda: (a[0] * b[0]).log() * z, lambda: z * a[1])  # noqa: E731
            return c.cond(a[0] > 0, inner, lambda: (-a[0]).log() * b[1] + z).sum()

        by_b = over(grad(f, (0, 1, 2)), (None, in_dims[1], None))
        return over(over(by_b, (None, None, 1)), (in_dims[0], None, None))(a, b, z)

    a, b, z = double([-1, 2, 3], [2, -1, 1], [3, 1, 2]), double([1, -2], [-3, 4]), randn(3, 4)
    assert_close(run(functx, torch.vmap), run(PLAIN, loop))


@either_vmap
def test_masked_samples_raise_nothing(vmap):
    table, matrices = randn(3, 2), torch.stack([-torch.eye(2), 4 * torch.eye(2)])
    rows = vmap(lambda i: cond(i < 3, lambda: table[i[None]][0], lambda: table[0] * 0))
    assert_close(rows(torch.tensor([7, 1])), torch.stack([table[0] * 0, table[1]]))
    factors = vmap(lambda A: cond(A[0, 0] > 0, torch.linalg.cholesky, torch.neg, (A,)))
    assert_close(factors(matrices), torch.stack([torch.eye(2), 2 * torch.eye(2)]))
    counts = vmap(lambda i: cond(i[0] < 3, lambda: functx.bincount(i, length=3), lambda: i))
    assert counts(torch.tensor([[9, -1, 9], [0, 2, 2]])).tolist() == [[9, -1, 9], [1, 0, 2]]


@either_vmap
def test_a_branch_runs_once_if_any_sample_takes_it(vmap):
    def ran(xs):
        calls = []
        vmap(lambda x: cond(x > 0, *[lambda k=k: calls.append(k) or x for k in "tf"]))(xs)
        return "".join(calls)

    assert [ran(XS), ran(XS.abs()), ran(-XS.abs())] == ["tf", "t", "f"]


def test_a_branch_that_only_masked_samples_would_take_is_not_run():
    def f(x):
        return cond(x > 0, lambda: cond(x > -1, lambda: x, lambda: 1 / 0), lambda: -x)

    assert_close(torch.vmap(f)(XS), XS.abs())


def test_python_reads_only_the_live_samples():
    def python_inside(c):
        def doubled(w, x):
            while x < 20:
                x = x * (1 + w.sum())
            return x

        return lambda w, x: c.cond(x > 0, doubled, lambda w, x: x * int(x), (w, x))

    assert_equals_the_loop(python_inside, W, XS.repeat(2), functx.vmap)
    count = lambda n: cond(n > 0, lambda: torch.ones(int(n)).sum(), lambda: n * 1.0)  # noqa: E731
    assert torch.vmap(functx.transformable(count))(torch.tensor([-1, 3, 3])).tolist() == [-1, 3, 3]


def test_samples_that_have_left_a_run_do_not_loop():
    def python_outside(c):
        def f(w, x):
            if x.abs() > 5:
                return x * w[0]
            if x < 0:
                return x * w[1]
            return c.while_loop(lambda y: y < 20, lambda y: (y * (1 + w.sum()),), (x,))[0]

        return f

    assert_equals_the_loop(python_outside, W, torch.cat([XS, XS, XS.abs()]), functx.vmap)


@either_vmap
def test_a_random_walk_stays_within_its_bounds(vmap):
    values = torch.arange(5.0)

    def step(at, _):
        return at + 2 * torch.randint(2, ()) - 1, values.gather(0, at[None])[0]

    def walk(at):
        return while_loop(lambda at, _: (at >= 0) & (at < 5), step, (at, 0.0))

    torch.manual_seed(0)
    ends, last = vmap(walk, randomness="different")(torch.full((600,), 1))
    assert torch.equal(last, torch.where(ends == 5, 4.0, 0.0))
    assert abs((ends == 5).double().mean() - 2 / 6) < 0.06


@either_vmap
def test_a_module_in_a_loop(vmap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()

    def loss(c):
        def f(params, x):
            step = lambda h, t: (functional_call(model, params, h), t - 1)  # noqa: E731
            return c.while_loop(lambda h, t: t > 0, step, (x, 2 + 2 * x[0]))[0].square().sum()

        return f

    params, xs = functx.params_of(model), randn(5, 3)
    wanted = loop(lambda x: grad(loss(PLAIN))(params, x), (0,))(xs)
    assert_close(vmap(grad(loss(functx)), (None, 0))(params, xs), wanted)
    own = dict(model.named_parameters())
    vmap(loss(functx), (None, 0))(own, xs).sum().backward()
    assert_close({k: p.grad for k, p in own.items()}, {k: g.sum(0) for k, g in wanted.items()})


def test_a_selection_keeps_out_the_nan_of_what_was_computed_before():
    def f(x):
        root = x.sqrt()
        return cond(x > 0, lambda: 2 * root, lambda: x)

    assert_close(functx.vmap(grad(f))(XS), torch.where(XS > 0, XS.rsqrt(), 1))


def test_a_counter_stays_a_python_number_while_the_loop_runs():
    def step(x, count, time):
        assert (type(count), type(time)) == (int, float)
        return x - [1, 2, 3, 4][count], count + 1, time + 0.1

    _, counts, times = torch.vmap(lambda x: while_loop(lambda x, *_: x > 0, step, (x, 0, 0.0)))(XS)
    assert counts.tolist() == [0, 1, 3, 0, 4]
    assert_close(times, counts.double() / 10, rtol=1e-15, atol=0)


@either_vmap
def test_trees_numbers_and_aliases(vmap):
    def f(x):
        first = lambda: {"x": x, "again": x, "n": 1, "rest": [None, 0.0], "w": W}  # noqa: E731
        return cond(x > 0, first, lambda: {"w": W, "rest": [None, x], "n": 2, "again": -x, "x": x})

    got = vmap(lambda x: (found := f(x)) | {"rest": found["rest"][1]})(XS)
    wanted = {"x": XS, "again": XS.abs(), "n": 2 - (XS > 0).long(), "rest": XS.clamp(max=0)}
    assert_close(got, wanted | {"w": W.expand(5, 2)})


def test_an_empty_batch():
    def f(x):
        y = cond(x[:1] > 0, torch.sqrt, torch.neg, (x,))
        return while_loop(lambda y: y[:1] > 1, lambda y: (y / 2,), (y,))[0]

    assert torch.vmap(f)(randn(0, 3)).shape == (0, 3)
