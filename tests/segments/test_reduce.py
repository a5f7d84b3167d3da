import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from functx import segment_reduce, segment_softmax
from tests import nesting
from tests.default_device import drawn
from tests.operators import operators_run
from tests.paths import slow_paths
from tests.segments import plain

INF, NAN = torch.inf, torch.nan
SMOOTH = ["sum", "mean", "prod", "max", "min", "logsumexp", "var", "std"]
ALL = [*SMOOTH, "argmax", "argmin"]
IDS = torch.tensor([3, 0, 3, 1, 0, 3])  # Segment 1 has one entry, and segment 2 none.


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def pair(reduce, num_segments, **options):
    """functx's function and the plain one."""
    if reduce == "softmax":
        functions = segment_softmax, plain.segment_softmax
    else:
        functions = (partial(f, reduce=reduce) for f in (segment_reduce, plain.segment_reduce))
    return [partial(f, num_segments=num_segments, **options) for f in functions]


def assert_same_derivatives(f, oracle, x, ids, second=True):
    """At exactly `x`, which the harness moves away from, in both modes and in plain autograd."""
    f, oracle = (lambda x, g=g: g(x, ids) for g in (f, oracle))
    assert_close(f(x), oracle(x), equal_nan=True)
    assert_close(f(x.clone().requires_grad_()), oracle(x), equal_nan=True)
    if f(x).is_floating_point():
        wanted = jacrev(oracle)(x)
        for jacobian in (jacrev(f)(x), jacfwd(f)(x), torch.autograd.functional.jacobian(f, x)):
            assert_close(jacobian, wanted)
        if second:
            assert_close(hessian(f)(x), jacrev(jacrev(oracle))(x))


@pytest.mark.parametrize("reduce", [*ALL, "softmax"])
def test_is_lawful(reduce):
    wrt = () if "arg" in reduce else None
    x = randn(6) / 4  # The gradient of a saturated softmax is all cancellation in float32.
    nesting.assert_lawful(*pair(reduce, 4), x, IDS, wrt=wrt, fullgraph=True)


@pytest.mark.parametrize("reduce", ["max", "prod", "std", "softmax"])
def test_nests_with_ids_shaped_like_the_data(reduce):
    ids = torch.tensor([[0, 1, 0], [-1, 1, 1]])
    f, oracle = pair(reduce, 2, dim=-1, ignore_index=-1)
    nesting.assert_each_argument(f, oracle, randn(2, 3), ids)
    nesting.assert_autograd(f, oracle, randn(2, 3), ids)


def test_generates_code():
    pairs = [pair(reduce, 4, ignore_index=1) for reduce in ("max", "prod", "std", "softmax")]
    f, oracle = (lambda x, ids, at=at: [p[at](x, ids) for p in pairs] for at in (0, 1))
    nesting.assert_generates_code(f, oracle, randn(6, 2), IDS, fullgraph=True)


@pytest.mark.parametrize("reduce", [*ALL, "softmax"])
@settings(max_examples=15)
@given(data=st.data())
def test_ties_and_zeros_match_the_loop(reduce, data):
    shape = data.draw(st.sampled_from([(1,), (7,), (5, 2), (2, 3, 2)]))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 1000)))
    x = drawn(torch.randint, -1, 3, shape, generator=generator).double()
    ids = drawn(
        torch.randint, 3, shape if data.draw(st.booleans()) else (shape[dim],), generator=generator
    )
    options = {"dim": dim, "ignore_index": data.draw(st.sampled_from([None, 0, 2]))}
    if reduce != "softmax":
        options["fill_value"] = data.draw(st.sampled_from([None, 7]))
        options["correction"] = data.draw(st.sampled_from([1, 0, 1.5, 2, -1]))
    f, oracle = pair(reduce, 3, **options)
    if reduce == "std":  # In forward mode and at second order, torch has NaN at zero spread.
        assert_close(f(x, ids), oracle(x, ids))
        assert_close(jacfwd(f)(x, ids), jacrev(oracle)(x, ids))
        assert hessian(f)(x, ids).isfinite().all()
    else:
        assert_same_derivatives(f, oracle, x, ids)


@pytest.mark.parametrize("reduce", [*ALL, "softmax"])
def test_infinities_and_nans_stay_in_their_segments(reduce):
    x = double([1, 2, -INF, 3, -INF, -INF, INF, 1, NAN, 4, NAN, INF, NAN])
    ids = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 4, 5, -1])
    f, oracle = pair(reduce, 7, ignore_index=-1)
    for tracked in (False, True):
        assert_close(f(x.clone().requires_grad_(tracked), ids), oracle(x, ids), equal_nan=True)
    if "arg" not in reduce:
        got, wanted = (grad(lambda x, g=g: g(x, ids)[0])(x) for g in (f, oracle))
        assert_close(got[:2], wanted[:2])
        assert got[-1] == 0


@pytest.mark.parametrize("reduce", [*SMOOTH, "softmax"])
def test_degenerate_segments_put_no_nan_in_a_gradient(reduce):
    x, ids = double([-INF, -INF, 0.1, 0.1, 0.1, 5, -INF]), [0, 0, 2, 2, 2, 3, 4]
    f = pair(reduce, 6)[0]
    assert not grad(lambda x: f(x, ids).sum())(x).isnan().any()
    assert not torch.autograd.grad(f(x.requires_grad_(), ids).sum(), x)[0].isnan().any()


@pytest.mark.parametrize("reduce", ["max", "min", "logsumexp", "softmax"])
def test_a_masked_entry_gets_the_derivative_from_torch(reduce):
    x, ids = double([-INF, 1, 2, 0]), torch.tensor([0, 0, 0, 1])
    assert_same_derivatives(*pair(reduce, 2), x, ids, second=False)


@pytest.mark.parametrize("reduce", [*SMOOTH, "softmax"])
def test_a_vectorised_jacobian_keeps_its_graph(reduce):
    def curvature(g, x):
        jacobian = torch.autograd.functional.jacobian(
            lambda x: g(x.sin(), IDS).clamp(-9, 9).sin(), x, create_graph=True, vectorize=True
        )
        return torch.autograd.grad(jacobian.square().sum(), x)

    x = randn(6).requires_grad_()
    assert_close(*(curvature(g, x) for g in pair(reduce, 4)))


@pytest.mark.parametrize("reduce", ["max", "prod"])
def test_a_trace_made_without_derivatives_has_them(reduce):
    f, oracle = pair(reduce, 4)
    x, traced = randn(6), make_fx(lambda x, ids: f(x, ids))(randn(6), IDS.flip(0))
    assert_close(jacrev(traced)(x, IDS), jacrev(oracle)(x, IDS))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_products_are_divided_only_where_that_is_safe(dtype):
    f, oracle = pair("prod", 4)
    for first, divides in [(2, True), (0, False), (1e-320, False)]:
        x = torch.cat([torch.tensor([first], dtype=dtype), torch.randn(5, dtype=dtype)])
        with slow_paths() as messages:
            y, cotangent = f(x.requires_grad_(), IDS), torch.randn(4, dtype=dtype)
        assert (not messages) == divides
        assert_close(*(torch.autograd.grad(z, x, cotangent) for z in (y, oracle(x, IDS))))


def test_sum_under_vmap():
    got = vmap(segment_reduce, (0, None))(torch.tensor([[1, 2, 3], [6, 5, 4]]), [0, 1, 0])
    assert got.tolist() == [[4, 2], [10, 5]]


@pytest.mark.parametrize("sign", [1, -1])
def test_ties_share_the_gradient(sign):
    got = grad(lambda x: sign * segment_reduce(x, [0, 0, 1, 1], "max").sum())(double([0, -1, 4, 4]))
    assert (sign * got).tolist() == [1, 0, 0.5, 0.5]


def by_masks(reduce, num_segments, dim=0):
    """A plain maximum or minimum that is quick for long segments."""
    worst = -INF if reduce == "max" else INF

    def oracle(x, ids):
        if ids.ndim == 1:
            ids = ids.view(-1, *[1] * (x.ndim - 1 - dim))
        results = []
        for s in range(num_segments):
            top = getattr(x.detach().where(ids == s, worst), f"a{reduce}")(dim, keepdim=True)
            wins = (ids == s) & (x == top)
            offsets = torch.where(wins, x - top.nan_to_num(0, 0, 0), 0).sum(dim, keepdim=True)
            mean = top.nan_to_num(0, 0, 0) + offsets / wins.sum(dim, keepdim=True).clamp(min=1)
            results.append(torch.where(wins.any(dim, keepdim=True), mean, worst))
        return torch.cat(results, dim)

    return oracle


def assert_same_products(f, oracle, x, ids):
    """As `assert_same_derivatives`, for an `x` too large for its Jacobian in forward mode."""
    f, oracle = (lambda x, g=g: g(x, ids) for g in (f, oracle))
    wanted, tangent = jacrev(oracle)(x), torch.randn_like(x)
    assert_close(jacrev(f)(x), wanted)
    assert_close(torch.autograd.functional.jacobian(f, x), wanted)
    assert_close(jvp(f, (x,), (tangent,)), (oracle(x), torch.tensordot(wanted, tangent, x.ndim)))


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("full_ids", [False, True])
def test_long_segments_are_differentiated_through_their_winners(reduce, full_ids):
    x = torch.randint(-9, 9, (2, 2101, 2)).double()
    x[0, -1], x[1, :, 0] = double([INF, -INF]), -INF
    ids = torch.randint(2, x.shape if full_ids else (2101,)) * 2
    (f, loop), oracle = pair(reduce, 3, dim=1), by_masks(reduce, 3, dim=1)
    few = x[:, -40:], ids[:, -40:] if full_ids else ids[-40:]
    assert_close(jacrev(oracle)(*few), jacrev(loop)(*few))
    assert_same_products(f, oracle, x, ids)
    for run in (grad(lambda x: f(x, ids).sum()), lambda x: f(x.clone().requires_grad_(), ids)):
        with operators_run() as ran:
            run(x)
        assert "nonzero" in ran
    with operators_run() as ran:
        make_fx(lambda x, ids: f(x, ids))(x, ids)  # A trace must hold for other values.
        grad(functionalize(lambda x: f(x, ids).sum()))(x)
    assert "nonzero" not in ran


@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
@pytest.mark.parametrize("full_ids", [False, True])
def test_winners_of_like_segments_are_found_without_the_ids(reduce, sign, full_ids):
    x, ids = torch.rand(2, 4501).double().T, torch.arange(4501) % 2
    x[[0, 2, 4500]], x[4, 0], x[7] = 3, 2.5, 2  # a tie, a loser above the other maximum, and that
    ids = ids[:, None].expand(4501, 2) if full_ids else ids
    f, oracle = pair(reduce, 2)[0], by_masks(reduce, 2)
    with operators_run() as ran:
        f((sign * x).requires_grad_(), ids)
    assert "nonzero" in ran and not {"gt_", "lt_"} & set(ran)
    assert_same_products(f, oracle, sign * x, ids)
    scale = double([sign, sign])
    assert_close(*(hessian(lambda s, g=g: g(s * x, ids) ** 3)(scale) for g in (f, oracle)))


def test_the_search_for_winners_nests():
    ids = torch.arange(8200) % 2
    f, oracle = pair("max", 2)[0], by_masks("max", 2)
    nesting.assert_nests(f, oracle, randn(8200), ids, depth=2)
    nesting.assert_autograd(f, oracle, randn(8200), ids)


@pytest.mark.parametrize("reduce", ["sum", "max", "var", "softmax"])
def test_the_paired_kernels_have_second_derivatives(reduce):
    def wide(g):
        return lambda x: g(x[:, None] * torch.linspace(1, 2, 1400), IDS)

    f, oracle = pair(reduce, 4)
    nesting.assert_autograd(
        lambda x: wide(f)(x)[:, ::700],
        lambda x: oracle(x[:, None] * torch.linspace(1, 2, 1400)[::700], IDS),
        randn(6),
    )


def test_the_derivatives_of_a_product_hold_at_zeros_under_plain_autograd():
    x, ids = double([0, 2, 0, 3, 5, 0, 7, 0.5, -1]), torch.tensor([0, 0, 0, 0, 1, 1, 0, 0, 1])
    nesting.assert_autograd(*pair("prod", 3), x, ids)


@pytest.mark.parametrize("reduce", ["sum", "max", "softmax"])
def test_the_data_may_be_overwritten_before_the_backward_pass(reduce):
    f, oracle = pair(reduce, 4)
    x = randn(6, 2).requires_grad_()
    copy = x.clone()
    y = f(copy, IDS)
    copy.zero_()
    assert_close(*(torch.autograd.grad(z[0].sin().sum(), x) for z in (y, oracle(x, IDS))))


@pytest.mark.parametrize(
    ("reduce", "shape", "kernel"),
    [
        ("max", (2**13,), "nonzero"),
        ("sum", (2**15, 16), "embedding_bag"),
        ("softmax", (9,), "aminmax"),
        ("prod", (9,), "all"),
    ],
)
def test_a_compiled_call_keeps_the_paths_that_depend_on_values(reduce, shape, kernel):
    def step(g, x):
        y = g(x.requires_grad_(), ids)
        return y, torch.autograd.grad(y.sin().sum(), x)

    torch.compiler.reset()
    size = 64 if reduce == "sum" else 4  # Longer segments would be summed in float64.
    f, ids = pair(reduce, size)[0], torch.arange(shape[0]) % size
    compiled = torch.compile(f, fullgraph=True, backend="aot_eager")
    for x in (torch.randn(shape).round().mul(50), torch.randn(shape)):
        assert_close(step(compiled, x), step(f, x))
    with operators_run() as ran:
        step(compiled, x)
    assert kernel in ran
    for bad in (-1, size):
        with pytest.raises(IndexError, match=f"id {bad},"):
            compiled(x, ids.index_fill(0, torch.tensor(1), bad))


@pytest.mark.parametrize("reduce", ["max", "prod", "softmax"])
def test_a_captured_graph_has_second_derivatives_and_takes_other_shapes(reduce):
    torch.compiler.reset()
    f, oracle = pair(reduce, 4)
    compiled = torch.compile(f, fullgraph=True, dynamic=True, backend="eager")

    def curvature(g, x):
        y = g(x, IDS[: len(x)])[0].sin().sum()
        (gradient,) = torch.autograd.grad(y, x, create_graph=True)
        return gradient, torch.autograd.grad(gradient.square().sum(), x)

    for x in (randn(6, 2).requires_grad_(), randn(5, 3).requires_grad_()):
        assert_close(curvature(compiled, x), curvature(oracle, x))


@pytest.mark.parametrize("bad", [-1, 4])
@pytest.mark.parametrize("reduce", [*ALL, "softmax"])
def test_every_reduction_refuses_a_bad_id(reduce, bad):
    f, ids = pair(reduce, 4)[0], IDS.index_fill(0, torch.tensor(2), bad)
    for g in (
        f,
        jacfwd(lambda x, ids: f(x, ids).double()),
        lambda x, ids: vmap(f)(x[None], ids[None]),
    ):
        for x in (randn(6), randn(6, 2), randn(6, 32), randn(6, 32).requires_grad_(), randn(6, 0)):
            with pytest.raises(IndexError, match=f"ids holds the id {bad},"):
                g(x, ids)


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8"])
def test_wide_unsigned_types(dtype):
    top = int(np.iinfo(dtype).max)
    x, ids = np.array([1, top, 3, 2, 9], dtype), [0, 0, 1, 1, -1]
    f = partial(segment_reduce, x, ids, num_segments=3, ignore_index=-1)
    assert f("max").numpy(force=True).dtype == dtype
    assert f("max").tolist() == [top, 3, 0]
    assert f("min").tolist() == [1, 2, top]
    assert f("min", fill_value=top - 1).tolist() == [1, 2, top - 1]
    assert f("argmax").tolist() == [1, 2, -1]
    assert f("sum")[1:].tolist() == [5, 0]


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("full_ids", [False, True])
def test_short_segments_share_the_gradient_by_a_mask(reduce, full_ids):
    x = torch.randint(-2, 2, (2, 12, 2)).double()
    x[0, -1], x[1, :, 0] = double([INF, -INF]), -INF
    ids = torch.randint(3, x.shape if full_ids else (12,)) * 2
    f, oracle = pair(reduce, 5, dim=1)
    with operators_run() as ran:
        f(x.clone().requires_grad_(), ids)
    assert not {"nonzero", "sub"} & set(ran)
    assert_same_derivatives(f, oracle, x, ids, second=False)


def test_an_infinite_cotangent_reaches_only_the_winners():
    x = double([0, -1, 4, 4]).requires_grad_()
    segment_reduce(x, [0, 0, 1, 1], "max").relu_().sqrt().sum().backward()
    assert x.grad.tolist() == [0, 0, 0.125, 0.125]
    y = segment_reduce(x, [0, 0, 1, 1], "max")
    assert torch.autograd.grad(y, x, double([INF, 1]))[0].tolist() == [INF, 0, 0.5, 0.5]


@pytest.mark.parametrize("copies", [1, 2500])
def test_max_keeps_signed_zeros_and_nans(copies):
    x, ids = torch.tensor([-0.0, -1, NAN, 1]).repeat(copies), torch.tensor([0, 0, 1, 1] * copies)
    y = segment_reduce(x.requires_grad_(), ids, "max")
    assert y[0].signbit() and y[1].isnan()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0].isnan(), ids == 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.bool], ids=str)
@pytest.mark.parametrize("reduce", ["sum", "max", "min", "argmax"])
def test_a_long_strided_vector(reduce, dtype):
    x, ids = torch.randint(100, (2**17 + 6,)).to(dtype)[::2], torch.randint(5, (2**16 + 3,)) * 2
    if dtype.is_floating_point:
        x[[0, 1, -1]], ids[[0, 1, -1]] = torch.tensor([INF, -INF, NAN]), torch.tensor([0, 2, 4])
    wanted = segment_reduce(x[None], ids, reduce, dim=1)[0]  # which takes the general road
    assert_close(segment_reduce(x, ids, reduce), wanted, rtol=0, atol=0, equal_nan=True)


def test_a_compiled_sum_of_a_long_vector_keeps_a_narrow_dtype():
    torch.compiler.reset()
    x, ids = torch.ones(2**16, dtype=torch.int32), torch.arange(2**16) % 2
    f = partial(segment_reduce, num_segments=2, dtype=torch.int32)
    assert_close(torch.compile(f, fullgraph=True, backend="aot_eager")(x, ids), x[:2] * 2**15)


@pytest.mark.parametrize("size", [2**15, 2**15 + 1])
def test_ids_are_sorted_in_a_type_that_holds_them(size):
    x, ids = torch.randn(size, 16), torch.randperm(size)
    assert torch.equal(segment_reduce(x, ids)[ids], x)


def test_many_long_rows_are_summed_in_sorted_order():
    x, ids = torch.randn(2**15, 4, 4, requires_grad=True), torch.randint(1, 10**4, (2**15,))
    with operators_run() as ran:
        got = segment_reduce(x, ids, num_segments=10**4 + 5).mul_(2)
    assert_close(got, 2 * torch.zeros_like(got).index_add(0, ids, x))
    assert_close(torch.autograd.grad(got, x, got)[0], 2 * got[ids])
    assert "embedding_bag" in ran
    for bad in (-1, 10**4, 2**32):
        with pytest.raises(IndexError, match=f"id {bad},"):
            segment_reduce(x, ids.index_fill(0, torch.tensor(7), bad), num_segments=10**4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize(("row", "offset"), [((2, 3), 0), ((3,), 0), ((4,), 1)])
def test_many_short_rows_are_reduced_by_columns_to_the_same_bits(row, offset, dtype):
    count = 2**15
    x = (9 * torch.randn(count * math.prod(row) + offset)).to(dtype)[offset:].view(count, *row)
    if dtype.is_floating_point:
        x.view(count, -1)[:2, 0] = torch.tensor([INF, NAN])
    ids = torch.randint(5000, (count,))
    shaped = ids.view(-1, *[1] * len(row)).expand(x.shape)  # which takes the general road
    for reduce, size in itertools.product(("sum", "max", "prod"), (5000, 5003)):
        with operators_run() as ran:
            got = segment_reduce(x, ids, reduce, size)
        assert "permute" in ran and got.is_contiguous()
        assert_close(got, segment_reduce(x, shaped, reduce, size), rtol=0, atol=0, equal_nan=True)
    with pytest.raises(IndexError, match="outside range"):
        segment_reduce(x, ids, "sum", 4000)


@pytest.mark.parametrize(
    ("bound", "shifted"), [(40, False), (-40, False), (41, True), (-200, True), (-INF, True)]
)
def test_modest_logits_are_not_shifted(bound, shifted):
    x = torch.tensor([40, -40, -40, bound, -39.5, 39])
    f, oracle = pair("softmax", 4)
    with operators_run() as ran:
        y = f(x, IDS)
    assert_close(y, oracle(x.double(), IDS).float(), rtol=1e-6, atol=0)
    assert ("scatter_reduce" in ran) == shifted


def test_softmax_works_in_place_under_plain_autograd():
    f, oracle = (partial(g, ids=IDS) for g in pair("softmax", 4))
    x = randn(6, 2).requires_grad_()
    with operators_run() as ran:
        f(x)
    assert "div_" in ran and "div" not in ran
    jacobian = partial(torch.autograd.functional.jacobian, inputs=x, vectorize=True)
    assert_close(jacobian(f), jacobian(oracle))


@pytest.mark.parametrize("reduce", ["var", "std"])
def test_a_large_mean_costs_no_digits(reduce):
    x, ids = 1e6 + torch.randn(20_000), torch.arange(20_000) % 2
    wanted = getattr(x.double().view(-1, 2), reduce)(0).float()
    assert_close(segment_reduce(x, ids, reduce), wanted, rtol=1e-4, atol=0)
    assert segment_reduce(torch.full((999,), 0.1), [0] * 999, reduce) == 0


def test_half_precision_is_summed_in_float32_both_ways():
    x, ids = torch.ones(600, dtype=torch.bfloat16), [0] * 600
    assert (segment_reduce(x, ids), segment_reduce(x, ids, "mean")) == (600, 1)
    assert_close(segment_softmax(x, ids), x / 600)
    assert grad(lambda x: segment_softmax(x, ids).sum())(x).abs().max() < 1e-7
    assert segment_reduce([2.0**24] + [1.0] * 8, [0] * 9, dtype=torch.float64) == 16777224


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.complex128], ids=str)
@pytest.mark.parametrize("reduce", ALL)
def test_other_dtypes_follow_torch(dtype, reduce):
    x = (
        torch.randn(5, dtype=dtype)
        if dtype.is_complex
        else torch.tensor([3, 0, 200, 200, 9]).to(dtype)
    )
    ordered = reduce.endswith(("max", "min"))
    if ordered if dtype.is_complex else reduce in ("mean", "var", "std"):
        with pytest.raises(TypeError, match=f"reduce='{reduce}'"):
            segment_reduce(x, [0] * 5, reduce)
    else:
        own = x.byte() if "arg" in reduce and dtype == torch.bool else x
        wanted = getattr(own, {"max": "amax", "min": "amin"}.get(reduce, reduce))(0)
        assert_close(segment_reduce(x, [0] * 5, reduce)[0], wanted)


def test_integer_limits_fill_empty_segments():
    x = torch.tensor([-128, 127], dtype=torch.int8)
    assert segment_reduce(x, [0, 2], "max").tolist() == [-128, -128, 127]
    assert segment_reduce(x, [0, 2], "min").tolist() == [-128, 127, 127]
    assert segment_reduce(x, [0, 2], "max", fill_value=0).tolist() == [-128, 0, 127]
    assert segment_reduce(x, [0, 2], "argmax").tolist() == [0, -1, 1]
    assert segment_reduce([2**62 + 1], [0], "max").item() == 2**62 + 1
    assert segment_reduce(x, [0, 0], "mean", dtype=torch.float32) == -0.5


@pytest.mark.parametrize("reduce", ALL)
def test_empty_and_zero_dimensional_data(reduce):
    f, oracle = pair(reduce, 2)
    for tracked in (False, True):
        nothing = randn(0).requires_grad_(tracked)
        assert_close(f(nothing, []), oracle(nothing, torch.tensor([])))
        assert segment_reduce(nothing, [], reduce).shape == (0,)
        assert f(randn(3, 0).requires_grad_(tracked), [0, 1, 1]).shape == (2, 0)
    assert_close(f(double(3), 1), oracle(double([3]), torch.tensor([1])))


def test_other_kinds_of_input():
    got = segment_reduce(np.array([1.0, 2]), np.array([1, 1], np.int32), fill_value=np.float32(9))
    assert got.tolist() == [9, 3]
    assert segment_softmax(torch.tensor(3.0), 0).shape == ()
    assert segment_softmax(torch.ones(0, 2), []).shape == (0, 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ids": [0, -1, 1]}, IndexError, "ids holds the id -1"),
        ({"num_segments": 1}, IndexError, r"id 1, which is outside range\(1\).*num_segments"),
        ({"ids": [0, 1]}, ValueError, r"ids must have shape \(3,\)"),
        ({"ids": [[0], [1], [1]]}, ValueError, r"or the shape \(3, 2\) of data"),
        ({"ids": [0.0, 1.0, 1.0]}, TypeError, "ids must hold integers"),
        ({"ids": [0, 1, 10**15]}, ValueError, "id 1000000000000000, .* num_segments"),
        ({"dim": 2}, IndexError, "dim=2 is out of range for data"),
    ],
)
@pytest.mark.parametrize("f", [segment_reduce, segment_softmax])
def test_bad_ids(f, options, error, message):
    options = {"ids": [0, 1, 1], **options}
    ids = torch.tensor(options.pop("ids"))
    with pytest.raises(error, match=message):
        f(randn(3, 2), ids, **options)
    with pytest.raises(error, match=message):
        vmap(partial(f, **options))(randn(2, 3, 2), torch.stack([ids * 0, ids]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reduce": "amax"}, ValueError, "reduce must be one of .* got str 'amax'"),
        ({"reduce": 2}, ValueError, "reduce must be one of"),
        ({"correction": "1"}, TypeError, "correction must be a number"),
        ({"correction": NAN}, ValueError, "correction must be finite"),
        ({"fill_value": "0"}, TypeError, "fill_value must be a number"),
        ({"fill_value": 1j}, ValueError, "cannot hold fill_value=1j"),
        ({"fill_value": 0.5, "reduce": "argmax"}, ValueError, "cannot hold"),
        ({"fill_value": NAN, "dtype": torch.int64}, ValueError, "cannot hold"),
        ({"fill_value": -1e9, "dtype": torch.float16}, ValueError, "cannot hold"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        vmap(partial(segment_reduce, ids=[0, 2], **options))(randn(3, 2))


def test_softmax_of_integers_is_refused():
    with pytest.raises(TypeError, match="floating point"):
        segment_softmax([1, 2], [0, 0])


@pytest.mark.parametrize("size", [1e20, 1e-25, 1e38])
def test_std_of_values_whose_squares_are_out_of_range(size):
    x = torch.tensor([size, -size, 1.0, 3.0], requires_grad=True)
    y = segment_reduce(x, [0, 0, 1, 1], "std")
    torch.testing.assert_close(y, torch.tensor([size, 1.0]) * 2**0.5, rtol=1e-6, atol=0)
    gradient = torch.tensor([1.0, -1.0, -1.0, 1.0]) / 2**0.5
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], gradient)
