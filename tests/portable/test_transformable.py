import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import jvp, vmap
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

from functx import transformable
from functx._core.pytree import flatten
from tests.default_device import assert_no_mode_is_left
from tests.nesting import assert_compiles, assert_lawful, loop

SIZES = {"d_model": 4, "nhead": 2, "dim_feedforward": 6, "dropout": 0.0}
PADDING = torch.tensor([[False, False, False], [False, False, True]])


def packed(layer, x):
    sequences = pack_padded_sequence(x, [2, 3], batch_first=True, enforce_sorted=False)
    output, state = layer(sequences)
    return pad_packed_sequence(output, True, padding_value=0.5, total_length=4)[0], state


def call(layer, x):
    return layer(x)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(**SIZES, batch_first=True), 2)


# Each is a layer, and how to call it on [2, 3, 4].
LAYERS = {
    "lstm": (lambda: nn.LSTM(4, 3), call),
    "deep lstm": (lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), call),
    "projected lstm": (lambda: nn.LSTM(4, 3, 2, proj_size=2, dropout=0.5), call),
    "projected lstm, no bias": (lambda: nn.LSTM(4, 3, bias=False, proj_size=2), call),
    "unbatched lstm": (lambda: nn.LSTM(4, 3), lambda m, x: m(x[0])),
    "packed lstm": (lambda: nn.LSTM(4, 3, 2, bidirectional=True), packed),
    "gru": (lambda: nn.GRU(4, 3, 2, bidirectional=True), call),
    "gru with a state": (lambda: nn.GRU(4, 4, bias=False), lambda m, x: m(x, x[:1])),
    "packed gru": (lambda: nn.GRU(4, 3), packed),
    "tanh rnn": (lambda: nn.RNN(4, 3, 2), call),
    "relu rnn": (lambda: nn.RNN(4, 3, nonlinearity="relu"), call),
    "lstm cell": (lambda: nn.LSTMCell(4, 3), lambda m, x: m(x[1], m(x[0]))),
    "gru cell": (lambda: nn.GRUCell(4, 3), lambda m, x: m(x[1], m(x[0]))),
    "tanh cell": (lambda: nn.RNNCell(4, 3), lambda m, x: m(x[1], m(x[0]))),
    "relu cell": (lambda: nn.RNNCell(4, 3, False, "relu"), lambda m, x: m(x[1], m(x[0]))),
    "prelu": (lambda: nn.PReLU(3), call),
    "scalar prelu": (nn.PReLU, lambda m, x: (m(x.sum()), m(x[0, 0]))),
    "bilinear": (lambda: nn.Bilinear(4, 2, 3), lambda m, x: m(x, x[..., 2:].flip(0))),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)), call),
    "attention": (nn.Identity, lambda _, x: F.scaled_dot_product_attention(*[x[None]] * 3)),
    "multi-head": (
        lambda: nn.MultiheadAttention(4, 2, batch_first=True),
        lambda m, x: m(x, x, x, need_weights=False)[0],
    ),
    "encoder": (encoder, call),
    "padded encoder": (encoder, lambda m, x: m(x, src_key_padding_mask=PADDING)),
    "transformer": (
        lambda: nn.Transformer(4, 2, 1, 1, 6, batch_first=True),
        lambda m, x: m(x, x.flip(1), tgt_mask=m.generate_square_subsequent_mask(3, dtype=x.dtype)),
    ),
}


def vector(tree):
    return torch.cat([leaf.flatten() for leaf in flatten(tree).leaves])


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", LAYERS)
def test_stock_layers_work_under_vmap_and_jvp(name, dtype):
    build, use = LAYERS[name]
    layer = build().to(dtype).eval()

    def f(x):
        return vector(use(layer, x))

    xs, tangents = torch.randn(2, 5, 2, 3, 4, dtype=dtype)
    wanted = loop(f, (0,))(xs)
    jacobians = torch.stack([torch.autograd.functional.jacobian(f, x) for x in xs])
    pushed = (jacobians * tangents[:, None]).flatten(2).sum(-1)
    layer.requires_grad_(False)  # which is when the fused Transformer kernels are picked
    assert_close(vmap(transformable(f))(xs), wanted)
    assert_close(jvp(transformable(vmap(f)), (xs,), (tangents,)), (wanted, pushed))
    assert_close(vmap(torch.func.jacrev(transformable(f)))(xs), jacobians)


def test_padding_mask_may_be_batched():
    layer = encoder().eval()
    xs, masks = torch.randn(2, 1, 3, 4), PADDING[:, None]

    def f(x, mask):
        return layer(x, src_key_padding_mask=mask)

    assert_close(vmap(transformable(f))(xs, masks), loop(f, (0, 0))(xs, masks))


def test_a_padding_mask_compiles():
    layer, x = nn.MultiheadAttention(4, 2, batch_first=True), torch.randn(2, 3, 4)

    def f(x):
        return layer(x, x, x, key_padding_mask=PADDING)[0].sin().sum()

    torch.compiler.reset()
    got = torch.compile(torch.func.grad(transformable(f)), backend="eager", fullgraph=True)(x)
    assert_close(got, torch.autograd.grad(f(x.requires_grad_()), x)[0])
    with pytest.raises(AssertionError, match="key_padding_mask"):
        vmap(transformable(f))(x[None, :, :2])


@pytest.mark.parametrize("cast", [torch.Tensor.double, torch.Tensor.contiguous, torch.clone])
def test_channels_may_go_last(cast):
    def f(x):
        y = cast(x, memory_format=torch.channels_last)
        assert y.stride(1) == 1
        return y.sin()

    x = torch.randn(2, 1, 3, 2, 2)
    assert_close(vmap(transformable(f), 0)(x), loop(f, (0,))(x))
    wanted = torch.autograd.functional.jacobian(f, x[0])
    assert_close(torch.func.jacfwd(transformable(f))(x[0]), wanted, check_dtype=False)


def test_recurrent_dropout_is_applied_in_training():
    layer, x = nn.GRU(4, 3, 2, dropout=0.5), torch.randn(6, 2, 4)
    torch.manual_seed(1)
    wanted = layer(x)
    torch.manual_seed(1)
    assert_close(transformable(layer)(x), wanted)


def test_sparse_embedding_gets_a_dense_gradient():
    f = transformable(lambda w, ids: F.embedding(ids, w, sparse=True).sum())
    got = vmap(torch.func.grad(f), (None, 0))(torch.ones(3, 1), torch.tensor([[0, 0], [1, 2]]))
    assert got.squeeze(-1).tolist() == [[2, 0, 0], [0, 1, 1]]


def test_is_lawful():
    def fused(x, w_ih, w_hh):
        h = torch.gru_cell(x, x.flip(0), w_ih, w_hh)[None, None]
        return F.scaled_dot_product_attention(h, h, h)

    def spelled_out(x, w_ih, w_hh):
        old = x.flip(0)
        i, h = (x @ w_ih.T).chunk(3, 1), (old @ w_hh.T).chunk(3, 1)
        keep = (i[1] + h[1]).sigmoid()
        h = keep * old + (1 - keep) * (i[2] + (i[0] + h[0]).sigmoid() * h[2]).tanh()
        return ((h @ h.T / 2**0.5).softmax(-1) @ h)[None, None]

    x, (w_ih, w_hh) = torch.randn(3, 2).double(), torch.randn(2, 6, 2).double()
    assert_lawful(transformable(fused), spelled_out, x, w_ih, w_hh, fullgraph=True)


@pytest.mark.parametrize("name", ["lstm", "encoder"])
def test_stock_layers_compile(name):
    layer = LAYERS[name][0]().double().eval()
    f = transformable(lambda x: vector(layer(x)))
    assert_compiles(f, f, torch.randn(2, 3, 4).double(), fullgraph=name == "encoder")


def test_leaves_nothing_behind_after_errors_and_threads():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    with pytest.raises(RuntimeError):
        transformable(attend)(torch.ones(2))
    x = torch.ones(1, 1, 64, 8)
    threads = [
        threading.Thread(target=lambda: [transformable(attend)(x) for _ in range(50)])
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.backends.cuda.flash_sdp_enabled()
    assert_no_mode_is_left()


def test_keeps_name_and_refuses_bad_input():
    assert transformable(packed).__name__ == "packed"
    with pytest.raises(TypeError, match="transformable takes a function"):
        transformable(torch.ones(2))
    with pytest.raises(ValueError, match=r"hidden state must have shape \(2, 3\)"):
        transformable(nn.GRUCell(4, 3))(torch.ones(2, 4), torch.ones(1, 3))
