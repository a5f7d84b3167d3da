"""Models of every kind, in float64, and the loop of `torch.autograd.grad` that they must match."""

import math
from contextlib import contextmanager
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacfwd, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from functx import clipped_grad, params_of, ravel_pytree, unravel
from functx._core.pytree import dotted, flatten, paths, tree_map
from functx._per_sample.jacobian.squares import guarded
from functx._torch.intercepting import intercepting
from functx._torch.wrappers import storage_id

B = 5
ZOO = {}


class Animal(NamedTuple):
    f: Any
    params: Any
    batch: tuple
    factored: tuple = ()  # the parameters whose Jacobians must be kept as factors


def animal(build):
    ZOO[build.__name__] = build
    return build


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def weights(**shapes):
    return {name: randn(*shape) / 3 for name, shape in shapes.items()}


def of_module(module, *batch, factored=()):
    module = module.double().eval()
    return Animal(module, params_of(module), batch, factored)


@sdpa_kernel(SDPBackend.MATH)  # The fused kernel has no second derivative.
def looped_jacobian(f, params, batch, pick=lambda y, *sample: y, create_graph=False):
    """`[B, *out, P]`, with one call of `torch.autograd.grad` for each sample and output."""
    if not create_graph:
        params = tree_map(lambda p: p.detach().requires_grad_(), params)
    leaves = flatten(params).leaves

    def gradient(y):
        if not y.requires_grad:
            return torch.cat([torch.zeros_like(leaf).flatten() for leaf in leaves])
        options = {"retain_graph": True, "create_graph": create_graph, "materialize_grads": True}
        return torch.cat([part.flatten() for part in torch.autograd.grad(y, leaves, **options)])

    rows = []
    for i in range(len(flatten(batch).leaves[0])):
        sample = tree_map(lambda x, i=i: x[i].clone(), batch)
        if isinstance(f, nn.Module):
            y = pick(functional_call(f, params, tree_map(lambda x: x[None], sample)), *sample)[0]
        else:
            y = pick(f(params, *sample), *sample)
        own = [
            gradient(v.real) + 1j * gradient(v.imag) if v.is_complex() else gradient(v)
            for v in y.flatten()
        ]
        rows.append(torch.stack(own).view(*y.shape, -1))
    return torch.stack(rows)


def gram(a, b):
    return torch.tensordot(a, b.conj(), ([-1], [-1]))


def traced_gram(a, b):
    return a.flatten(1) @ b.flatten(1).mH


def assert_stands_for(jacobian, J, params, tolerance=1e-10):
    """Every member of a `SampleJacobian`, against its plain spelling."""
    v, w = (
        torch.randn(J.shape[-1], dtype=J.real.dtype),
        torch.randn(J.shape[:-1], dtype=J.real.dtype),
    )
    leaves = unravel(J, params)
    pairs = [
        (jacobian.to_dense(), J),
        (jacobian.jvp(v), J @ v.to(J.dtype)),
        (jacobian.jvp(unravel(v, params)), J @ v.to(J.dtype)),
        (jacobian.vjp(w), unravel(torch.tensordot(w.to(J.dtype), J, w.ndim), params)),
        (jacobian.norms(), J.norm(dim=-1)),
        (
            jacobian.norms(per_leaf=True),
            tree_map(
                lambda x: x.reshape(*w.shape, math.prod(x.shape[w.ndim :])).norm(dim=-1), leaves
            ),
        ),
        (jacobian.gram(), gram(J, J)),
        (jacobian.gram(trace=True), traced_gram(J, J)),
        (jacobian.square_sum(w), unravel(torch.tensordot(w, J.abs() ** 2, w.ndim), params)),
        (jacobian.square_sum(), unravel((J.abs() ** 2).flatten(0, -2).sum(0), params)),
    ]
    assert jacobian.shape == J.shape
    for got, wanted in pairs:
        assert_close(got, wanted, rtol=tolerance, atol=tolerance)


def call(f, params, *sample):
    """`f` of one sample, where `f` may be a module."""
    if not isinstance(f, nn.Module):
        return f(params, *sample)
    return functional_call(f, params, tree_map(lambda x: x[None], sample))[0]


def assert_clips(f, params, batch, **options):
    """`clipped_grad` of a loss made of `f`, at a norm that about half of the samples exceed."""

    def loss(params, *sample):
        return (call(f, params, *sample) + 0.5).sin().abs().sum()

    J = looped_jacobian(loss, params, batch)
    norms = J.norm(dim=1)
    limit = float(norms.median()) or 1.0
    got = clipped_grad(loss, limit, **options)(params, *batch)
    assert_close(got.norms, norms, rtol=1e-10, atol=1e-10)
    wanted = (limit / norms.clamp(min=limit)) @ J
    assert_close(ravel_pytree(got.grads)[0], wanted, rtol=1e-10, atol=1e-10)


@contextmanager
def allocations():
    """A list of the bytes of each result that an operator allocates in the block."""
    sizes = []

    def handler(op, args, kwargs):
        result = op(*args, **kwargs)
        given = {storage_id(x) for x in flatten((args, kwargs)).leaves if torch.is_tensor(x)}
        for x in flatten(result).leaves:
            if torch.is_tensor(x) and storage_id(x) not in given:
                sizes.append(x.untyped_storage().nbytes())
        return result

    with intercepting(handler):
        yield sizes


def without_vmap(f):
    """`f`, reading a value of its sample, which `vmap` refuses."""

    def reading(params, *sample):
        flatten(sample).leaves[0].sum().item()
        return call(f, params, *sample)

    return reading


def factored_in(jacobian):
    """The names of the parameters whose Jacobians are held as factors that can be used."""
    names = map(dotted, paths(jacobian._layout.skeleton))
    pairs = zip(names, guarded(jacobian._blocks), strict=True)
    return {name for name, block in pairs if isinstance(block, list) and not block[0].cancels}


@animal
def mlp():
    layers = nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 3)
    return of_module(nn.Sequential(*layers), randn(B, 6), factored=("0.weight", "2.weight"))


@animal
def mlp_on_tokens():
    layers = nn.Linear(9, 12), nn.SiLU(inplace=True), nn.LayerNorm(12), nn.Linear(12, 1)
    return of_module(nn.Sequential(*layers), randn(B, 3, 9), factored=("0.weight",))


@animal
def cnn():
    module = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 24, (3, 2), stride=(3, 2), dilation=(1, 2), padding=(1, 0), groups=2),
        nn.LeakyReLU(inplace=True),
        nn.Conv2d(24, 24, 3, padding="same", groups=2, bias=False),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(24, 2),
    )
    module(torch.randn(4, 2, 6, 6))  # to move the running statistics
    return of_module(module, randn(B, 2, 6, 6), factored=("3.weight", "5.weight"))


@animal
def other_convolutions():
    def f(p, x):
        x = F.conv1d(x, p["line"], stride=2, dilation=2, padding=1).tanh()  # [2, 12, 2]
        x = F.conv_transpose1d(x, p["up"], stride=3, padding=1, output_padding=2, groups=2).tanh()
        x = F.conv3d(x.transpose(0, 1)[:, :, :6].reshape(12, 2, 3, 2), p["cube"])
        return x.sin().sum((1, 2, 3))[:3]

    params = weights(line=(12, 4, 3), up=(12, 6, 4), cube=(6, 12, 2, 2, 2))
    return Animal(f, params, (randn(B, 2, 4, 5),), ("line", "up", "cube"))


class TiedTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 16, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
        self.head = nn.Linear(16, 40, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.layer(self.embed(ids)))[:, -1, :3]


@animal
def tied_transformer():
    ids = torch.tensor([[0, 1, 1], [2, 0, 5], [1, 2, 39], [7, 7, 7], [2, 1, 0]])
    factored = "embed.weight", "layer.self_attn.in_proj_weight", "layer.linear1.weight"
    return of_module(TiedTransformer(), ids, factored=factored)


@animal
def encoder_and_decoder():
    module = nn.Transformer(4, 2, 1, 1, 6, batch_first=True)
    return of_module(module, randn(B, 3, 4), randn(B, 2, 4))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(8, 8, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.rnn(x)[0][:, 1, 6:10]


@animal
def lstm():
    factored = "rnn.weight_ih_l0", "rnn.weight_hh_l1_reverse"
    return of_module(Recurrent(nn.LSTM), randn(B, 3, 8), factored=factored)


@animal
def gru():
    return of_module(Recurrent(nn.GRU), randn(B, 3, 8), factored=("rnn.weight_hh_l0",))


@animal
def gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=50, bos_token_id=0, eos_token_id=0, **sizes)
    module = transformers.GPT2LMHeadModel(config).double().eval()

    def f(p, ids):
        return functional_call(module, p, ids[None]).logits[0, -1, :2]

    names = "wte", "wpe", "h.0.attn.c_attn", "h.1.mlp.c_proj"
    factored = tuple(f"transformer.{name}.weight" for name in names)
    return Animal(f, params_of(module), (torch.randint(50, (B, 3)),), factored)


@animal
def padded_bert():
    """It skips the mask where nothing is padded, which is a branch on the sample."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 20}
    config = transformers.BertConfig(
        vocab_size=50, num_hidden_layers=1, max_position_embeddings=8, **sizes
    )
    module = transformers.BertForSequenceClassification(config).double().eval()

    def f(p, ids, visible):
        return functional_call(module, p, (ids[None], visible[None])).logits[0]

    visible = torch.arange(3) < torch.tensor([3, 1, 2, 3, 3])[:, None]
    factored = ("bert.embeddings.word_embeddings.weight", "bert.pooler.dense.weight")
    return Animal(f, params_of(module), (torch.randint(50, (B, 3)), visible.long()), factored)


@animal
def branches():
    def f(p, x, steps):
        x = p["expert"] @ x if steps > 1 else x * p["scale"]
        while steps > 0:
            x, steps = (p["repeated"] @ x).tanh(), steps - 1
        return (p["shared"] @ x)[:2]

    params = weights(expert=(12, 12), scale=(), repeated=(12, 12), shared=(12, 12))
    return Animal(f, params, (randn(B, 12), torch.tensor([0, 2, 1, 3, 1])), ("expert", "shared"))


@animal
def layers_with_fused_kernels():
    """As many samples as channels is where torch's own backward of PReLU is silently wrong."""
    conv = nn.utils.parametrizations.weight_norm(nn.Conv2d(2, B, 1))
    return of_module(nn.Sequential(conv, nn.PReLU(B), nn.AvgPool2d(B)), randn(B, 2, B, B))


@animal
def frozen_and_unused():
    module = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8))
    module[0].weight.requires_grad_(False)
    module.spare = nn.Parameter(torch.ones(3, 3))
    return of_module(module, randn(B, 6), factored=("2.weight",))


@animal
def called_twice():
    layer = nn.Linear(8, 8)
    return of_module(nn.Sequential(layer, nn.Tanh(), layer), randn(B, 8), factored=("0.weight",))


@animal
def tied_autoencoder():
    def f(p, x):
        return ((p["w"] @ x).tanh() @ p["w"])[:3]

    return Animal(f, weights(w=(12, 10)), (randn(B, 10),), ("w",))


@animal
def used_outside_its_layer():
    def f(p, x):
        h = F.linear(x, p["decayed"]).tanh() + p["decayed"].square().sum()
        h = F.linear(h, p["sliced"]).tanh() * p["sliced"][0]
        h = F.linear(h, p["reshaped"]).tanh() + h @ p["reshaped"].view(8, 6)
        return torch.addmm(p["added"], h.expand(6, 6), p["added"])[0]

    params = weights(decayed=(8, 8), sliced=(8, 8), reshaped=(6, 8), added=(6, 6))
    return Animal(f, params, (randn(B, 8),))


@animal
def every_product():
    def f(p, x):
        x = torch.addmm(x, x, p["addmm"], beta=0.5, alpha=-2).tanh()
        x = torch.einsum("ti,oi->to", x, p["einsum"]).tanh()
        x = (p["left"].transpose(-1, -2) @ x.T).T.tanh()
        x = (x[:, None] @ p["permuted"][None].permute(0, -1, 1))[:, 0].tanh()
        x = vmap(lambda row: p["mapped"] @ row)(x).tanh()
        y = torch.addmv(x[0], p["addmv"].mT.contiguous(), x[1], alpha=3)
        return (p["squared"] @ p["squared"] @ y)[:2]

    names = "addmm", "einsum", "left", "permuted", "mapped", "addmv", "squared"
    params = weights(**dict.fromkeys(names, (9, 9)))
    return Animal(f, params, (randn(B, 2, 9),), ("addmm", "einsum", "left", "mapped", "addmv"))


@animal
def lookups():
    def f(p, ids):
        rows = p["indexed"][ids - 3] + p["indexed"][ids[0, None]] + p["columns"][:, ids].T
        rows = rows + p["selected"].index_select(-2, ids) + F.embedding(ids.int(), p["embedded"])
        rows = rows + F.embedding(ids, p["padded"], padding_idx=-7)
        return (rows + F.embedding(ids, p["flipped"].T)).tanh().prod(0)

    params = weights(**dict.fromkeys(["indexed", "selected", "embedded", "padded"], (9, 2)))
    params |= weights(columns=(2, 9), flipped=(2, 9))
    factored = "indexed", "selected", "embedded", "padded"
    return Animal(f, params, (torch.randint(4, (B, 3)),), factored)


@animal
def transposed_lookup():
    def f(p, ids):
        return F.embedding(ids, p["w"].T, padding_idx=1).tanh().prod(0)[:2]

    return Animal(f, weights(w=(9, 12)), (torch.randint(3, (B, 2)),))


@animal
def in_place_on_its_input():
    return of_module(nn.Sequential(nn.ELU(inplace=True), nn.Linear(4, 2)), randn(B, 4))


@animal
def in_place_on_a_view():
    def f(p, x):
        return (p["w"] @ x).view(2, 4).relu_().sum(0)[:3]

    return Animal(f, weights(w=(8, 8)), (randn(B, 8),))


@animal
def physics_informed():
    def u(p, x):
        return (p["out"] @ F.linear(F.linear(x, p["w1"]).tanh(), p["w2"]).tanh()).sum()

    def f(p, x):
        return jacfwd(grad(u, 1), 1)(p, x).trace() + grad(u, 1)(p, x)[0] * u(p, x)

    params = weights(w1=(40, 2), w2=(40, 40), out=(2, 40))
    return Animal(f, params, (randn(B, 2),), ("w2",))


@animal
def gradient_penalty():
    def f(p, x):
        h = F.linear(x, p["w1"])
        y = F.linear(h.tanh(), p["w2"]).square().sum()
        slope, of_weight = torch.autograd.grad(y, [h, p["w1"]], create_graph=True)
        return y + slope.square().sum() + of_weight.sin().sum()

    return Animal(f, weights(w1=(9, 9), w2=(9, 9)), (randn(B, 9),), ("w1", "w2"))


@animal
def hooked():
    def f(p, x):
        h = F.linear(F.linear(x, p["w1"]).tanh(), p["w2"])
        h.register_hook(lambda g: -3 * g)
        return h.sin()

    return Animal(f, weights(w1=(8, 8), w2=(8, 8)), (randn(B, 1, 8),))


@animal
def hooked_on_a_node():
    def f(p, x):
        h = x @ p["w"]
        h.grad_fn.register_hook(lambda g, _: (g[0], None if g[1] is None else 2 * g[1]))
        return h.sin()

    return Animal(f, weights(w=(8, 8)), (randn(B, 1, 8),))


class Blocked(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, y):
        return x * y

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * cotangent, None


@animal
def custom_backward():
    def f(p, x):
        h = Blocked.apply(p["both"] @ x, p["both"] @ x.cos() + p["cut"] @ x + p["bias"])
        return Blocked.apply(p["direct"], p["direct"]) @ h + p["both"].detach() @ x

    params = weights(both=(8, 8), cut=(8, 8), direct=(8, 8), bias=(8,))
    return Animal(f, params, (randn(B, 8),), ("both",))


@animal
def complex_output():
    def f(p, x):
        h = F.linear(x, p["w1"], p["b"]).tanh()
        z = torch.complex(F.linear(h, p["w2"]), h @ p["w2"])
        return (z @ p["w3"].to(z.dtype)).cosh().log().sum(0)

    params = weights(w1=(12, 8), b=(12,), w2=(12, 12), w3=(12, 2))
    return Animal(f, params, (randn(B, 2, 8),), ("w1", "w2"))


@animal
def returns_its_weight():
    return Animal(lambda p, x: p["w"].T, weights(w=(2, 3)), (randn(B, 1),))


@animal
def constant():
    return Animal(lambda p, x: x.sin(), weights(w=(2, 3)), (randn(B, 2),))


@animal
def nested_trees():
    def f(p, sample, scale):
        return (p[0]["w"] @ sample["x"] + p[1][0]).tanh() * scale * p[1][1]

    params = [weights(w=(8, 8)), (randn(8), randn())]
    return Animal(f, params, ({"x": randn(B, 8), "none": None}, randn(B)), ("0.w",))
