"""Masks, trees, randomness and unusual input."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacrev, linearize, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from functx import (
    ntk,
    params_of,
    per_sample_jacrev,
    per_sample_linearize,
    per_sample_norms,
    unravel,
)
from tests.nesting import assert_autograd, assert_nests
from tests.per_sample.zoo import (
    ZOO,
    allocations,
    assert_stands_for,
    gram,
    looped_jacobian,
    randn,
    traced_gram,
    weights,
)

pytestmark = pytest.mark.usefixtures("as_if_large")


def net(p, x, *_):
    return F.linear(F.linear(x, p["w1"], p["b"]).tanh(), p["w2"])


@pytest.fixture
def params():
    return weights(w1=(9, 8), b=(9,), w2=(6, 9))


def assert_all_match(f, mask, params, batch, J, **options):
    assert_close(per_sample_jacrev(f, mask, flat=True, **options)(params, *batch), J)
    assert_close(per_sample_norms(f, mask, **options)(params, *batch), J.norm(dim=-1))
    assert_close(ntk(f, mask, **options)(params, *batch), gram(J, J))
    jacobian = per_sample_linearize(f, mask, **options)(params, *batch)[1]
    assert_stands_for(jacobian, J, params, 1e-10 if J.dtype == torch.float64 else 1e-4)
    assert_close(
        ntk(f, mask, trace=True, **options)(params, *batch), traced_gram(J[:, None], J[:, None])
    )


@pytest.mark.parametrize(
    "mask",
    [[4, -1, 4], np.array([2, 0]), slice(1, None, 2), [True, False] * 3, (1, [0, 5]), (0, 3)],
    ids=str,
)
def test_masks(params, mask):
    x = randn(4, 2, 8)
    entries = mask if isinstance(mask, tuple) else (mask,)
    J = looped_jacobian(net, params, (x,), lambda y, _: y[..., *entries])
    assert_all_match(net, mask, params, (x,), J)


@pytest.mark.parametrize("labels", [[5, 0, 2], np.array([5, 0, 2], np.int32)])
def test_mask_of_each_sample(params, labels):
    x = randn(3, 8)
    J = looped_jacobian(net, params, (x, torch.tensor(labels)), lambda y, _, label: y[label])
    assert_all_match(net, lambda x, label: label, params, (x, labels), J, chunk_size=2)
    flags = lambda x, label: torch.arange(6) == label  # noqa: E731
    assert_all_match(net, flags, params, (x, labels), J[:, None])


@pytest.mark.parametrize("head", ["tied", "linear", "columns"])
def test_own_logits_of_a_wide_head_cost_no_wide_backward_pass(head):
    def f(p, ids, _):
        h = F.linear(F.embedding(ids, p["embed"]), p["mix"]).tanh()
        if head == "columns":
            return h @ p["columns"]
        return F.linear(h, p["embed"]) if head == "tied" else F.linear(h, p["linear"], p["bias"])

    def own(ids, labels):
        return -1, labels

    params = weights(
        embed=(150, 12), mix=(12, 12), linear=(150, 12), bias=(150,), columns=(12, 150)
    )
    batch = torch.randint(150, (3, 2)), torch.randint(150, (3, 2))
    J = looped_jacobian(f, params, batch, lambda y, _, labels: y[-1, labels])
    assert_all_match(f, own, params, batch, J)
    held = tree_leaves(per_sample_linearize(f, own)(params, *batch))
    assert sum(x.numel() for x in held if x.shape[-1] == 150) <= 3 * 2 * 150 * 2


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_tree_of_outputs_with_aux(params, chunk_size):
    def f(p, x):
        y = net(p, x)
        outputs = {"matrix": y.view(2, 3), "pair": (y.sum().float(), y[:0]), "bias": p["b"]}
        return outputs, {"best": y.argmax(), "y": y}

    x = randn(3, 8)
    wanted = vmap(jacrev(f, has_aux=True), (None, 0))(params, x)
    assert_close(per_sample_jacrev(f, has_aux=True, chunk_size=chunk_size)(params, x), wanted)
    one = per_sample_jacrev(f, {"matrix": [2]}, flat=True, has_aux=True)(params, x)[0]
    assert_close(unravel(one, params), {k: v[:, :, 2:] for k, v in wanted[0]["matrix"].items()})


def test_tree_of_real_and_complex_outputs(params):
    def parts(p, x):
        return net(p, x), net(p, x).sin()

    x = randn(3, 8)
    real, imag = vmap(jacrev(parts), (None, 0))(params, x)
    got = per_sample_jacrev(lambda p, x: (torch.complex(*parts(p, x)), net(p, x)))(params, x)
    assert_close(got, ({k: torch.complex(real[k], imag[k]) for k in real}, real))


def branching(w, x):
    return (w @ x).sin() if x[0] > 0 else x.detach() * w.detach().sum() + w[0]


def test_samples_that_branch_apart_keep_their_order_and_derivatives():
    w, x = randn(8, 8), randn(5, 8)
    x[:, 0] = torch.tensor([-1, -1, 1, -1, 1])
    with_aux = per_sample_jacrev(lambda w, x: (branching(w, x), x), has_aux=True)
    assert_close(with_aux(w, x)[1], x)

    def plain(w):
        return torch.stack([jacrev(branching)(w, row) for row in x])

    def ours(w):  # The first chunk is constant, and the second is not.
        return per_sample_jacrev(branching, chunk_size=2)(w, x)

    assert_nests(ours, plain, w, depth=1)
    assert_autograd(ours, plain, w)


def test_a_branch_inside_a_nested_call_splits_the_right_samples():
    def outer(w, x):
        inner = per_sample_norms(lambda w, y: (w @ y).sin() if x[0] > 0 else (w @ y).cos())
        return inner(w, torch.stack([x, x.flip(0)])).sum()

    w, x = randn(8, 8), randn(3, 8)
    x[:, 0] = torch.tensor([1, -1, 1])
    assert_all_match(outer, None, w, (x,), looped_jacobian(outer, w, (x,)))
    with pytest.raises(ValueError, match="differs between the samples of torch's vmap"):
        vmap(ntk(branching), (None, 0))(w, x[:, None])


def test_stock_lstm_passed_directly():
    module, x = nn.LSTM(3, 4, 2, batch_first=True).double(), randn(3, 5, 3)
    _, (hidden, _) = per_sample_jacrev(module)(params_of(module), x)
    last = lambda p, x: functional_call(module, p, x)[1][0]  # noqa: E731
    assert_close(hidden, unravel(looped_jacobian(last, params_of(module), (x,)), params_of(module)))


def test_some_of_a_modules_parameters_in_another_order():
    module, all_params, batch, _ = ZOO["mlp"]()
    some = {name: all_params[name] for name in ("4.bias", "0.weight")}
    assert_all_match(module, None, some, batch, looped_jacobian(module, some, batch))


def test_against_samples_of_another_length():
    """Two tokens are factored and forty are not, so the sides' blocks differ in kind."""
    params, short, long = weights(w1=(9, 8), b=(9,), w2=(6, 9)), randn(3, 1, 8), randn(2, 40, 8)
    for other in (long, long[:, :2]):
        J, J2 = (looped_jacobian(net, params, (x,), lambda y, _: y[:, :2]) for x in (short, other))
        assert_close(ntk(net, slice(2))(params, short, against=(other,)), gram(J, J2))
        assert_close(ntk(net, slice(2))(params, other, against=(short,)), gram(J2, J))


def test_kernel_of_many_samples_is_mirrored():
    params, x = weights(w=(1100,)), randn(150, 1100)
    J = torch.complex(x, x.flip(1))
    f = lambda p, x: torch.complex(p["w"] @ x, p["w"] @ x.flip(0))  # noqa: E731
    assert_close(ntk(f)(params, x), gram(J, J))


def test_norms_and_kernels_of_an_mlp_build_no_weight_jacobian():
    module, x = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40)), torch.randn(8, 40)
    for transform in (ntk, per_sample_norms):
        with allocations() as sizes:
            transform(module, [0, 3])(params_of(module), x)
        assert max(sizes) < 8 * 40 * 40 * 4


def test_flat_jacobian_is_written_in_place():
    params, x = weights(w1=(90, 80), b=(90,), w2=(6, 90)), randn(5, 80)
    with allocations() as sizes:
        J = per_sample_jacrev(net, flat=True)(params, x)
    assert sum(sizes) < 1.3 * J.nbytes


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_empty(params, chunk_size):
    options = {"chunk_size": chunk_size}
    assert_all_match(net, None, params, (randn(0, 8),), randn(0, 6, 135), **options)
    assert_all_match(net, [], params, (randn(3, 8),), randn(3, 0, 135), **options)
    summed = lambda p, x: net(p, x).sum()  # noqa: E731
    assert_all_match(summed, None, params, (randn(3, 0, 8),), 0 * randn(3, 135), **options)
    assert ntk(net, **options)(params, randn(3, 8), against=(randn(0, 8),)).shape == (3, 6, 0, 6)
    assert ntk(net, **options)(params, randn(0, 8), against=(randn(3, 8),)).shape == (0, 6, 3, 6)


def test_mixed_dtypes_promote():
    def f(p, x):
        return (p["narrow"] @ x.float()).double() @ p["wide"]

    params, x = {"narrow": torch.randn(8, 8), "wide": randn(8, 8)}, randn(3, 8)
    tree = per_sample_jacrev(f)(params, x)
    assert_close(tree, vmap(jacrev(f), (None, 0))(params, x))
    J = torch.cat([leaf.flatten(2) for leaf in tree.values()], -1)
    assert_close(per_sample_jacrev(f, flat=True)(params, x), J)
    assert_close(per_sample_norms(f)(params, x), J.norm(dim=-1), rtol=1e-6, atol=0)
    assert_close(ntk(f)(params, x), gram(J, J), rtol=1e-5, atol=1e-5)


def test_half_precision_sums_in_float32():
    def f(w, ids):
        return w[ids].sum()

    w, ids = torch.ones(2000, 2, dtype=torch.bfloat16), torch.zeros(1, 600, dtype=torch.int64)
    assert per_sample_jacrev(f, flat=True)(w, ids)[0, 0] == 600
    assert_close(per_sample_norms(f)(w, ids), torch.tensor([600 * 2**0.5]).bfloat16())


def test_autocast_does_not_round_the_kernel():
    w, x = torch.ones(50), torch.randn(4, 50)
    with torch.autocast("cpu"):
        got = ntk(lambda w, x: (w * x).sum())(w, x)
    assert_close(got, x @ x.T)


def test_factors_that_cancel():
    def f(w, x):
        return (F.linear(x, w) - F.linear(1.0001 * x, w)).sum()

    w, x = torch.randn(32, 32), torch.randn(6, 32)
    J = looped_jacobian(f, w, (x,))
    assert_close(per_sample_norms(f)(w, x), J.norm(dim=-1), rtol=1e-5, atol=0)
    assert_close(ntk(f)(w, x), J @ J.T, rtol=1e-4, atol=1e-9)
    batched = vmap(per_sample_norms(f), (None, 0))(w, torch.stack([0 * x, x]))
    assert_close(batched[1], J.norm(dim=-1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1e25])
def test_factors_of_extreme_size(scale):
    def f(w, x):
        return F.linear(x * scale, w).sum() / scale

    w, x = torch.randn(8, 8), torch.randn(3, 8)
    assert_all_match(f, None, w, (x,), x.repeat(1, 8))


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_sample_that_is_not_finite_spoils_only_itself(value):
    w, x = randn(8, 8), randn(3, 8)
    x[1, 2] = value
    f, J = lambda w, x: (w @ x).sum(), x.repeat(1, 8)
    assert_close(per_sample_jacrev(f, flat=True)(w, x), J, equal_nan=True)
    assert_close(per_sample_norms(f)(w, x), J.norm(dim=-1), equal_nan=True)
    assert_close(ntk(f)(w, x), J @ J.T, equal_nan=True)


def test_a_zero_norm_has_a_zero_gradient(params):
    norms = per_sample_norms(lambda p, x: (p["w1"] @ x).square().sum())
    gradient = grad(lambda x: norms(params, x).sum())(torch.zeros(2, 8).double())
    assert gradient.tolist() == [[0] * 8] * 2


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_randomness(chunk_size):
    def f(w, x):
        return F.dropout(w @ x).sum()

    w, x = randn(64, 4), randn(1, 4).expand(5, 4)
    results = {}
    for randomness in ("same", "different"):
        options = {"randomness": randomness, "chunk_size": chunk_size}
        torch.manual_seed(1)
        results[randomness] = J = per_sample_jacrev(f, flat=True, **options)(w, x)
        torch.manual_seed(1)
        assert_close(per_sample_norms(f, **options)(w, x), J.norm(dim=-1))
    torch.manual_seed(1)
    assert_close(results["same"], grad(f)(w, x[0]).flatten().expand(5, -1))
    assert len(results["different"].unique(dim=0)) == 5


def test_tensors_made_in_inference_mode():
    module, params, batch, _ = ZOO["cnn"]()
    J = looped_jacobian(module, params, batch)
    with torch.inference_mode():
        module = copy.deepcopy(module)
        assert_all_match(module, None, params_of(module), (batch[0].clone(),), J)


def test_linearize(params):
    x, tangent = randn(3, 8), randn(3, 8)
    f = lambda x: ntk(net)(params, x)  # noqa: E731
    with pytest.warns(UserWarning, match="get_attr"):  # from torch's own constant folding
        _, push = linearize(f, x)
    assert_close(push(tangent), torch.func.jvp(f, (x,), (tangent,))[1])


def test_the_transforms_nest_in_each_other(params):
    def inner(p, xs):
        return per_sample_norms(net)(p, xs).sum() + ntk(net, [0])(p, xs).sum()

    xs = randn(3, 2, 8)
    assert_all_match(inner, None, params, (xs,), looped_jacobian(inner, params, (xs,)))


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("how", ["whole", "with a graph break in f", "excluded"])
def test_modules_compile(how):
    module, params, (x,), _ = ZOO["mlp"]()

    def broken(p, x):
        y = functional_call(module, p, x)
        torch.compiler.disable(lambda: None)()
        return y

    kernel = ntk(module, chunk_size=3)
    if how == "with a graph break in f":
        kernel, params = per_sample_norms(broken), {"0.weight": params["0.weight"]}
    step = torch.compiler.disable(kernel) if how == "excluded" else kernel
    torch.compiler.reset()
    compiled = torch.compile(
        lambda p, x: step(p, 2 * x) + 1, backend="aot_eager", fullgraph=how == "whole"
    )
    assert_close(compiled(params, x), kernel(params, 2 * x) + 1)


@pytest.mark.parametrize("transform", [per_sample_jacrev, per_sample_norms, ntk])
def test_progress_and_name(params, transform, capsys):
    function = transform(net, chunk_size=2, progress=True)
    function(params, randn(5, 8))
    assert "3/3" in capsys.readouterr().err
    assert function.__name__ == "net"


def test_a_branch_on_a_draw_is_not_drawn_again_until_the_samples_agree():
    def layer_drop(w, x):
        return w * (1 if torch.rand(()) < 0.1 else 0)

    torch.manual_seed(0)
    w, x = randn(1), randn(100, 8)
    assert 4 < per_sample_norms(layer_drop, randomness="different")(w, x).sum() < 20
    pairs = per_sample_norms(layer_drop, randomness="different", chunk_size=2)(w, randn(600, 1))
    assert 42 < pairs.sum() < 80  # Drawing again for those that disagree would give 20.
    assert 4 < per_sample_norms(layer_drop, randomness="different", chunk_size=1)(w, x).sum() < 20

    def on_sample(w, x):
        return branching(w, x) * (2 if x[1] > 0 else 1) + torch.rand(())

    w = randn(8, 8)
    plain = torch.stack([jacrev(on_sample)(w, row) for row in x[:12]])
    assert_close(per_sample_jacrev(on_sample, randomness="different")(w, x[:12]), plain)
