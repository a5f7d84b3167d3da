"""Losses, layers, sparse matrices and reads that `.backward()` runs, and `torch.func` does not."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import jacobian, vhp
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

from functx import masked_jacfwd, masked_jacrev, sparse_jacobian, transformable
from tests.nesting import loop
from tests.portable.cases import fixed

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC|BSR|BSC) tensor support")

ids = torch.tensor
X, V, Y, Z = fixed(4, 3, 4)
SHARES, SIGNS, LABELS, WEIGHTS = Y.sigmoid(), Y.sign(), ids([0, 3, 1]), Z[0].exp()


def differences(f, x, v):
    return (f(x + 1e-6 * v) - f(x - 1e-6 * v)) / 2e-6


def _ctc(x, reduction):
    return F.ctc_loss(x[:, None].log_softmax(-1), ids([[1, 2]]), (3,), (2,), reduction=reduction)


def _with(loss, *args, prepare=lambda x: x):
    return lambda x, reduction: loss(prepare(x), *args, reduction=reduction)


LOSSES = {
    "binary_cross_entropy": _with(F.binary_cross_entropy, SHARES, prepare=torch.sigmoid),
    "binary_cross_entropy_with_logits": _with(F.binary_cross_entropy_with_logits, SHARES),
    "cosine_embedding_loss": _with(F.cosine_embedding_loss, Y, SIGNS[:, 0]),
    "cross_entropy": _with(F.cross_entropy, LABELS, WEIGHTS),
    "ctc_loss": _ctc,
    "gaussian_nll_loss": _with(F.gaussian_nll_loss, Y, SHARES),
    "hinge_embedding_loss": _with(F.hinge_embedding_loss, SIGNS),
    "huber_loss": _with(F.huber_loss, Y),
    "kl_div": _with(F.kl_div, SHARES),
    "l1_loss": _with(F.l1_loss, Y),
    "margin_ranking_loss": _with(F.margin_ranking_loss, Y, SIGNS),
    "mse_loss": _with(F.mse_loss, Y),
    "multi_margin_loss": _with(F.multi_margin_loss, LABELS, 2),
    "multilabel_margin_loss": _with(F.multilabel_margin_loss, ids([[2, 0, -1, 0]] * 3)),
    "multilabel_soft_margin_loss": _with(F.multilabel_soft_margin_loss, SHARES),
    "nll_loss": _with(F.nll_loss, LABELS),
    "poisson_nll_loss": _with(F.poisson_nll_loss, SHARES),
    "smooth_l1_loss": _with(F.smooth_l1_loss, Y),
    "soft_margin_loss": _with(F.soft_margin_loss, SIGNS),
    "triplet_margin_loss": _with(F.triplet_margin_loss, Y, Z),
    "triplet_margin_with_distance_loss": _with(F.triplet_margin_with_distance_loss, Y, Z),
}


def test_every_loss_is_listed():
    assert {name for name in dir(F) if name.endswith("_loss") and name[0] != "_"} <= set(LOSSES)


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("name", LOSSES)
def test_hessian_products_of_a_loss(name):
    for reduction, after in [("mean", torch.clone), ("sum", torch.sin), ("none", torch.sum)]:

        def f(x, reduction=reduction, after=after):
            return after(LOSSES[name](x, reduction))

        got = jvp(grad(transformable(f)), (X,), (V,))
        assert_close(got, (jacobian(f, X), differences(partial(jacobian, f), X, V)))


WEIGHED = {
    "cross_entropy": lambda w: F.cross_entropy(X, LABELS, w, ignore_index=1, label_smoothing=0.2),
    "cross_entropy of one": lambda w: F.cross_entropy(X[0] * w, LABELS[1], w, reduction="sum"),
    "nll_loss": lambda w: F.nll_loss(X.T[None], LABELS[None], w, reduction="none"),
    "binary": lambda w: F.binary_cross_entropy(SHARES, (X * w).sigmoid(), w),
    "logits": lambda w: F.binary_cross_entropy_with_logits(X * w, SHARES, w, pos_weight=w * w),
    "running statistics": lambda w: F.batch_norm(X, w.sin(), w, WEIGHTS),
    "statistics of a batch": lambda w: torch.stack(
        torch.native_batch_norm(X * w, None, None, None, None, True, 0.1, 0.1)[1:]
    ),
    "statistics of a layer": lambda w: torch.stack(
        torch.native_layer_norm(X * w, [4], None, None, 0.1)[1:]
    ),
}


@pytest.mark.parametrize("f", WEIGHED.values(), ids=WEIGHED)
def test_what_torch_takes_for_a_constant_has_its_derivative(f):
    for transform in (jacfwd, jacrev):
        assert_close(transform(transformable(f))(WEIGHTS) @ V[0], differences(f, WEIGHTS, V[0]))


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("flat", [False, True])
def test_ctc_with_repeats_and_with_empty_and_impossible_targets(flat, reduction):
    targets, counts = ids([[1, 1, 0], [0, 1, 9], [9, 9, 9], [1, 1, 1]]), ids([3, 2, 0, 3])
    targets = targets[torch.arange(3) < counts[:, None]] if flat else targets

    def f(x, zero_infinity=True):
        return F.ctc_loss(x, targets, ids([5, 3, 2, 4]), counts, 2, reduction, zero_infinity)

    x, v = fixed(2, 5, 4, 3)  # not normalised, so torch's own gradient is wrong
    assert_close(jvp(transformable(f), (x,), (v,)), (f(x), differences(f, x, v)))
    assert_close(vmap(transformable(f))(x[None], zero_infinity=False)[0], f(x, False))


def test_ctc_with_lengths_that_differ_between_examples():
    def f(x, *rest):
        return F.ctc_loss(x.log_softmax(-1), *rest)

    args = fixed(2, 4, 3), ids([[[1, 2]], [[2, 0]]]), ids([4, 2]), ids([2, 1])
    wanted = [
        jacobian(lambda x, at=at: f(x[:, None], *(a[at] for a in args[1:])), args[0][at])
        for at in range(2)
    ]
    got = vmap(grad(transformable(f)))(args[0][:, :, None], *args[1:])
    assert_close(got[:, :, 0], torch.stack(wanted))
    with pytest.raises(ValueError, match="input_lengths must lie between 0 and 4, got 5"):
        vmap(transformable(f))(args[0][:, :, None], args[1], ids([5, 2]), args[3])


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_labels_of_one_byte_under_vmap(loss):
    assert_close(vmap(transformable(loss))(X, LABELS.byte()), loss(X, LABELS, reduction="none"))


@pytest.mark.parametrize("loss", [F.mse_loss, F.huber_loss, F.smooth_l1_loss, F.l1_loss])
def test_a_loss_of_all_pairs(loss):
    wanted = loss(*torch.broadcast_tensors(X, Y[:, None]), reduction="none").mean(-1)
    assert_close(vmap(vmap(transformable(loss), (0, None)), (None, 0))(X, Y), wanted)


def test_batch_norm_in_training_advances_once():
    net = nn.Sequential(nn.BatchNorm1d(4, momentum=None), nn.Tanh()).double()
    twin = copy.deepcopy(net)
    got = jvp(grad(transformable(lambda x: net(x).pow(3).sum())), (X,), (V,))[1]
    assert_close(got, vhp(lambda x: twin(x).pow(3).sum(), X, V)[1])
    assert_close(net.state_dict(), twin.state_dict())


def test_second_derivatives_of_batch_norm_in_evaluation_under_vmap():
    def f(w, x):
        return F.batch_norm(x * w, Y[0], WEIGHTS, w).sin().sum()

    xs = torch.stack([X, V])
    wanted = torch.stack([torch.autograd.functional.hessian(partial(f, x=x), Z[1]) for x in xs])
    assert_close(vmap(jacrev(grad(transformable(f))), (None, 0))(Z[1], xs), wanted)


def test_a_counter_that_the_backward_pass_needs_is_not_advanced():
    count = ids(2)

    def f(x):
        y = (x * count).sum()
        count.add_(1)
        return y

    with pytest.raises(RuntimeError, match="captured Tensor"):
        grad(transformable(f))(X)


@pytest.mark.parametrize("padding", [1, -2])
def test_the_padding_row_is_fixed_in_both_modes_and_in_every_table(padding):
    def f(table, rows=LABELS):
        return F.embedding(rows % 3, table, padding).sin()

    assert_close(jacfwd(transformable(f))(X), jacobian(f, X))
    tables, rows = torch.stack([X, Y]), ids([[1, 0], [2, 1]])
    got = jacrev(vmap(transformable(f)))(tables, rows)
    assert_close(got, jacobian(lambda tables: loop(f, (0, 0))(tables, rows), tables))


def test_numpy_reads_a_detached_value():
    def f(x):
        middle = np.median(x.detach().numpy()) + np.asarray(Y).sum() + x.numpy(force=True).max()
        return (x.sin() * float(middle)).sum()

    assert_close(grad(transformable(f))(X), jacobian(f, X))
    assert_close(hessian(transformable(f))(X), torch.autograd.functional.hessian(f, X))
    with pytest.raises(RuntimeError, match="requires grad"):
        grad(transformable(lambda x: x.numpy()))(X)


DENSE = fixed(4, 6).relu()
LAYOUTS = {
    "coo": DENSE.to_sparse,
    "csr": DENSE.to_sparse_csr,
    "csc": DENSE.to_sparse_csc,
    "bsr": partial(DENSE.to_sparse_bsr, (2, 2)),
    "bsc": partial(DENSE.to_sparse_bsc, (2, 2)),
}
USES = [
    lambda A, x: A @ x,
    lambda A, x: torch.mv(A, x[:, 0]) + x[:, 1] @ A.t(),
    lambda A, x: x[:4].T @ A,
    lambda A, x: (2 * A) @ torch.stack([x, x * x]),
    lambda A, x: F.linear(x.T, A, x[:4, 0]) + F.linear(A, x.T).T,
    lambda A, x: (
        torch.addmm(x[:4], A, x, beta=2, alpha=3)
        + (torch.mm if A is DENSE else torch.sparse.mm)(A, x)
    ),
    lambda A, x: (x[:, 0] + A) + (A * 1).to_dense().mul_(2),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_constant_sparse_matrix(layout):
    A, xs = LAYOUTS[layout](), fixed(2, 6, 2)
    for use in USES:
        f, plain = transformable(partial(use, A)), partial(use, DENSE)
        assert_close(vmap(jacrev(f))(xs), vmap(jacrev(plain))(xs))
        assert_close(jacfwd(vmap(f))(xs), jacfwd(vmap(plain))(xs))


def test_sparse_matrices_at_second_order_made_inside_and_in_other_transforms():
    def f(x, make=LAYOUTS["csr"]):
        return (make() @ x.sin()).sin()

    x, plain = fixed(6), partial(f, make=lambda: DENSE)
    for outer, inner in [(jacfwd, jacfwd), (jacfwd, jacrev), (jacrev, jacfwd), (jacrev, jacrev)]:
        assert_close(outer(inner(transformable(f)))(x), outer(inner(plain))(x))
    for transform in (masked_jacfwd, masked_jacrev):
        assert_close(transform(f, [1, 2])(x), jacobian(plain, x)[1:3])
    coordinates = DENSE.to_sparse()
    got = sparse_jacobian(partial(f, make=lambda: coordinates))(x)
    assert_close(got.to_dense(), jacobian(plain, x))


def test_complex_and_stacked_sparse_matrices():
    A, (x, u) = fixed(2, 3, 3, dtype=torch.complex128), fixed(2, 2, 3, 2, dtype=torch.complex128)
    sparse = A.to_sparse()
    got = torch.func.vjp(transformable(lambda x: torch.bmm(sparse, x)), x)[1](u)[0]
    assert_close(got, A.mH @ u)


def test_a_sparse_matrix_keeps_the_gradient_of_its_values():
    def f(values):
        return (torch.sparse.mm((DENSE * values).to_sparse(), DENSE.T)).sum()

    assert_close(grad(transformable(f))(DENSE), jacobian(f, DENSE))


def experts(x, weights, choices):
    """As Hugging Face's models route their tokens."""
    ordered, order = choices.sort()
    ends = torch.histc(ordered.float(), 3, 0, 2).cumsum(0, dtype=torch.int32)
    y = F.grouped_mm(x[order], weights, offs=ends).tanh()
    return torch.empty_like(y).index_copy_(0, order, y)


def test_a_mixture_of_experts():
    def loss(f):
        return lambda *args: f(*args).pow(3).sum()

    def plain(x, weights, choices):
        return (x[:, None] @ weights[choices])[:, 0].tanh()

    xs, (weights, v) = fixed(2, 5, 4), fixed(2, 3, 4, 4)
    choices = ids([[2, 0, 2, 2, 0], [1, 1, 0, 2, 1]])
    for transform in (
        lambda f: vmap(grad(f, (0, 1)), (0, None, 0))(xs, weights, choices),
        lambda f: jvp(grad(lambda w: f(xs[0], w, choices[0])), (weights,), (v,)),
    ):
        assert_close(transform(transformable(loss(experts))), transform(loss(plain)))


@pytest.mark.parametrize(
    "shapes", [[(8, 4), (2, 4, 8)], [(2, 4, 4), (4, 8)], [(4, 8), (8, 4)], [(2, 4, 8), (2, 8, 4)]]
)
def test_every_form_of_grouped_product(shapes):
    a, b = (fixed(*shape).float() for shape in shapes)
    f = partial(F.grouped_mm, offs=None if a.ndim == b.ndim == 3 else ids([4, 8]).int())
    assert_close(jvp(transformable(f), (a, b), (a, b)), (f(a, b), 2 * f(a, b)))


def test_histograms_under_vmap():
    x = torch.cat([torch.linspace(-1.5, 2.5, 41).expand(2, -1), fixed(2, 9).float()], 1)
    f = partial(torch.histc, bins=30, min=-1, max=2)
    assert_close(vmap(transformable(f))(x), loop(f, (0,))(x))


@pytest.mark.parametrize(
    "layer", [partial(nn.Bilinear, 4, bias=False), nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell]
)
def test_layers_under_autocast(layer):
    layer = layer(4, 2)
    args = [X.float()] * (1 + isinstance(layer, nn.Bilinear))
    with torch.autocast("cpu"):
        assert_close(transformable(layer)(*args), layer(*args), rtol=0.02, atol=0.02)


AUTOCAST = {
    "linear": lambda x: F.linear(x, Y.float(), Y[:, 0].float()),
    "convolution": lambda x: F.conv1d(x, Y.float()[None]),
    "transposed": lambda x: F.conv_transpose1d(x, Y.float()[:, None], stride=2, output_padding=1),
    "cross_entropy": lambda x: F.cross_entropy(x, LABELS),
    "fft": torch.fft.fft,
    "index_copy": lambda x: x.index_copy(0, ids([2]), Y[:1].float()),
    "sine": torch.sin,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("f", AUTOCAST.values(), ids=AUTOCAST)
def test_autocast_under_vmap(f, dtype):
    xs = torch.stack([X, V]).to(dtype)
    with torch.autocast("cpu"):
        assert_close(vmap(transformable(f))(xs), loop(f, (0,))(xs), rtol=0.02, atol=0.02)


def test_autocast_under_a_compiled_vmap():
    f, xs = AUTOCAST["convolution"], X.float()[None]
    torch.compiler.reset()
    with torch.autocast("cpu"):
        compiled = torch.compile(vmap(transformable(f)), backend="eager", fullgraph=True)
        assert_close(compiled(xs)[0], f(xs[0]))


@pytest.mark.parametrize("onednn", [False, True])
def test_lstm_under_autocast(onednn, monkeypatch):
    """oneDNN's kernel runs in bfloat16, but only on a processor that has it."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    layer = nn.LSTM(4, 2)
    wanted = layer(X.float())[0]
    with torch.autocast("cpu"):
        got = transformable(layer)(X.float())[0]
        assert got.dtype == (torch.bfloat16 if onednn else layer(X.float())[0].dtype)
    assert_close(got.float(), wanted, rtol=0.02, atol=0.02)
