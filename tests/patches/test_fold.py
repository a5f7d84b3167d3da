from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import vmap
from torch.testing import assert_close

from functx import fold, patch_counts, patchwise, unfold
from tests import nesting
from tests.operators import operators_run
from tests.patches import plain


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def without_size(options):
    return {name: value for name, value in options.items() if name != "size"}


def test_is_lawful():
    def of(g):
        return lambda patches, window: g(
            patches, (3, 2, 5), (2, 0), (2, 1), padding=((1, 0), 0), reduce="mean", window=window
        )

    window = 2 + randn(3, 2).sin()
    nesting.assert_lawful(of(fold), of(plain.fold), randn(2, 2, 2, 3, 2), window, fullgraph=True)


@pytest.mark.parametrize("options", [{}, {"reduce": "mean", "window": "hann"}], ids=str)
def test_other_reductions_nest(options):
    f, oracle = (partial(g, shape=(4, 3), dim=(0, 1), **options) for g in (fold, plain.fold))
    patches = randn(2, 2, 3, 2)
    nesting.assert_nests(f, oracle, patches, depth=2)
    nesting.assert_dtypes(f, oracle, patches)
    nesting.assert_compiles(f, oracle, patches, fullgraph=True)
    nesting.assert_stays_on_meta(f, patches)


@settings(max_examples=100)
@given(plain.geometries())
def test_is_the_adjoint_of_unfold(geometry):
    shape, options = geometry
    x = randn(*shape)
    patches = unfold(x, **options)
    other = torch.randn_like(patches)
    f = partial(fold, shape=shape, **without_size(options))
    assert_close((patches * other).sum(), (x * f(other)).sum())
    assert_close(vmap(f)(other[None])[0], f(other))  # A small call takes another road under vmap.


@settings(max_examples=100)
@given(plain.geometries(), st.sampled_from([None, "hann", "gaussian", "tensor"]))
def test_the_mean_inverts_unfold_and_matches_the_loop(geometry, window):
    shape, options = geometry
    window = randn(*options["size"]).exp() if window == "tensor" else window
    settings = {**without_size(options), "shape": shape, "reduce": "mean", "window": window}
    x = randn(*shape)
    patches = unfold(x, **options)
    assert_close(fold(patches, **settings), x * (patch_counts(shape, **options) > 0))
    other = randn(*patches.shape)
    wanted = plain.fold(other, **settings)
    assert_close(fold(other, **settings), wanted)
    assert_close(vmap(partial(fold, **settings))(other[None])[0], wanted)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(pairs(7, 12), pairs(1, 4), pairs(1, 3), pairs(1, 2), pairs(0, 2))
def test_both_agree_with_torch_in_two_dims(extents, size, step, dilation, padding):
    x, options = randn(2, 3, *extents), {"dilation": dilation, "padding": padding}
    patches, columns = (
        unfold(x, (2, 3), size, step, **options),
        F.unfold(x, size, stride=step, **options),
    )
    assert torch.equal(patches.permute(0, 1, 4, 5, 2, 3).reshape(columns.shape), columns)
    columns = torch.randn_like(columns)
    patches = columns.view(2, 3, *size, *patches.shape[2:4]).permute(0, 1, 4, 5, 2, 3)
    wanted = F.fold(columns, extents, size, stride=step, **options)
    assert_close(fold(patches, x.shape, (2, 3), step, **options), wanted)


@pytest.mark.parametrize("step", [(5, 1), (16, 2), (20, 3)])
def test_long_runs_are_added_in_place(step):
    x, options = randn(2, 20, 40, 90), {"dim": (2, 0), "step": step, "dilation": (1, 2)}
    patches = randn(2, *unfold(x[0], size=(16, 3), **options).shape)
    f = vmap(partial(fold, shape=x.shape[1:], **options))
    scattered = f(patches.clone().requires_grad_())
    with operators_run() as ran:
        assert_close(f(patches), scattered)
    assert "scatter_add" not in ran
    cut = unfold(x.requires_grad_()[0], size=(16, 3), **options)
    assert_close(torch.autograd.grad(cut, x, patches, is_grads_batched=True)[0][:, 0], scattered)


def test_a_compiled_call_keeps_its_kernels():
    def f(x):
        return fold(unfold(x, (1, 2), 16, 8).sin(), x.shape, (1, 2), 8)

    def step(g, x):
        y = g(x.requires_grad_())
        return y, torch.autograd.grad(y.square().sum(), x)

    torch.compiler.reset()
    compiled = torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (randn(3, 43, 50), randn(4, 56, 64)):
        assert_close(step(compiled, x), step(f, x))
    with operators_run() as ran:
        step(compiled, x)
    assert "add_" in ran and "scatter_add" not in ran


def test_a_small_call_is_checked_each_time():
    patches = torch.ones(2, 2)
    assert fold(patches, (3,), 0, 1).tolist() == [1, 2, 1]
    for step in (True, 1.0, (True,)):
        with pytest.raises(TypeError, match="step must be an int"):
            fold(patches, (3,), 0, step)
    with pytest.raises(ValueError, match="must have shape"):
        fold(torch.ones(3, 2), (3,), 0, 1)


def test_the_result_never_shares_memory_with_the_patches():
    for patches in (torch.ones(2, 3), torch.ones(2, 2**14)):
        fold(patches, (patches.numel(),), 0, patches.shape[1]).zero_()
        assert patches.all()


def test_hopeless_sizes_are_refused():
    x = torch.ones(6, requires_grad=True)
    for call in (
        lambda: fold(torch.ones(2, 2), (10**13,), 0, 6 * 10**12),
        lambda: unfold(x, 0, 2, padding=10**12),
        lambda: unfold(x, 0, 2, padding=10**12, padding_mode="reflect"),
        lambda: torch.func.jvp(lambda x: unfold(x, 0, 10**6, padding=10**6), (x,), (x,)),
        lambda: patch_counts((10**7, 10**7), (0, 1), 2),
        lambda: patchwise(torch.sin, (0, 1), (10**12, 4), 2, halo=1)(torch.ones(9, 9)),
        lambda: patch_counts((6,), 0, 2, padding=10**12),
        lambda: patchwise(torch.sin, (0, 1), 1000)(torch.ones(1, 1).expand(4000, 4000)),
    ):
        with pytest.raises(ValueError, match="over the limit"):
            call()


def test_overlaps_are_averaged():
    assert fold([[1.0, 2, 3], [7, 8, 9]], (5,), 0, 2, reduce="mean").tolist() == [1, 2, 5, 8, 9]


def test_no_weight_gives_zero():
    patches, window = randn(2, 3), torch.tensor([0.0, 1, 2], dtype=torch.float64)
    jacobians = [
        torch.func.jacrev(lambda w, g=g: g(patches, (6,), 0, 2, reduce="mean", window=w))(window)
        for g in (fold, plain.fold)
    ]
    assert_close(*jacobians)
    assert fold(patches, (6,), 0, 2, reduce="mean", window=[0, 1, 2])[[0, 5]].tolist() == [0, 0]


def test_dtypes_and_special_values():
    assert fold(torch.ones(600, 600, dtype=torch.bfloat16), (1199,), 0).max() == 600
    assert fold(torch.full((2, 2), 200, dtype=torch.uint8), (3,), 0).tolist() == [200, 400, 200]
    assert fold([[1j, 2], [4j, 1]], (3,), 0, reduce="mean").tolist() == [1j, 1 + 2j, 1]
    got = fold([[torch.nan, 1], [1, torch.inf]], (3,), 0, reduce="mean")
    assert_close(got, torch.tensor([torch.nan, 1, torch.inf]), equal_nan=True)
    assert fold(torch.ones(0, 2, 2), (0, 3), 1, reduce="mean", window="hann").shape == (0, 3)
    assert fold(torch.tensor(2.0), (), (), reduce="mean") == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"step": 1}, ValueError, r"must have shape \(2, 5, 3\) to tile shape \(2, 7\)"),
        ({"shape": (3, 7)}, ValueError, r"must have shape \(3, 3, 3\)"),
        ({"shape": (7,)}, ValueError, "must have 2 dims"),
        ({"shape": 7}, TypeError, "shape must be a tuple"),
        ({"dim": 2}, IndexError, "dim=2 is out of range for shape"),
        ({"reduce": "max"}, ValueError, "reduce must be"),
        ({"window": "hann"}, ValueError, 'pass reduce="mean"'),
        ({"reduce": "mean", "window": "box"}, ValueError, "window must be one of"),
        ({"reduce": "mean", "window": [1, 1]}, ValueError, r"shape \(3,\) of a patch"),
        ({"reduce": "mean", "window": [1, -1, 1]}, ValueError, r"at least 0, got -1\.0"),
    ],
)
def test_bad_arguments(options, error, message):
    f = partial(fold, **{"shape": (2, 7), "dim": -1, "step": 2, **options})
    with pytest.raises(error, match=message):
        f(randn(2, 3, 3))
    with pytest.raises(error, match=message):
        vmap(f)(randn(4, 2, 3, 3))


def test_the_mean_of_integers_is_refused():
    with pytest.raises(TypeError, match="needs floats"):
        fold([[1, 2]], (2,), 0, reduce="mean")
