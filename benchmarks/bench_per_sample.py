"""Per-sample Jacobians, norms and kernels. A scale multiplies the number of parameters."""

import torch
from torch import nn
from torch.func import functional_call, jacrev, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import Work, case
from functx import ntk, params_of, per_sample_jacrev, per_sample_norms

MLP = "MLP 64-256-256-256-1, 256 samples"
CNN = "CNN of four 3×3 layers on 16×16 images, 128 samples"
TRANSFORMER = "Transformer of 2 layers, width 64, 16 tokens, 128 samples"


def mlp(scale: int) -> tuple[nn.Module, torch.Tensor]:
    width = 256 if scale == 1 else round(266 * scale**0.5)  # The first layer grows more slowly.
    layers = [nn.Linear(64, width), nn.Tanh()]
    layers += [nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, 1)), torch.randn(256, 64)


def cnn(scale: int) -> tuple[nn.Module, torch.Tensor]:
    width = round(16 * scale**0.5)
    layers: list[nn.Module] = [nn.Conv2d(3, width, 3, padding=1), nn.ReLU()]
    for a, b in [(1, 2), (2, 4), (4, 4)]:
        layers += [nn.Conv2d(a * width, b * width, 3, stride=2, padding=1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * width, 1))
    return model, torch.randn(128, 3, 16, 16)


def transformer(scale: int) -> tuple[nn.Module, torch.Tensor]:
    width, words = 4 * round(16 * scale**0.5), round(1000 * scale**0.5)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2)
    model = nn.Sequential(
        nn.Embedding(words, width), encoder, nn.Flatten(), nn.Linear(16 * width, 1)
    )
    return model, torch.randint(words, (128, 16))


def by_hand(model: nn.Module, params: dict, x: torch.Tensor) -> torch.Tensor:
    """`J` as `[B, 1, P]`."""

    def f(params, sample):
        return functional_call(model, params, sample[None])[0]

    with sdpa_kernel(SDPBackend.MATH):  # The fused kernel would take vmap's slow fallback.
        tree = vmap(jacrev(f), (None, 0))(params, x)
    return torch.cat([leaf.flatten(2) for leaf in tree.values()], -1)


def work(model, x, transform, label, finish) -> Work:
    params = params_of(model)
    count = sum(p.numel() for p in params.values())
    return Work(
        lambda: transform(params, x),
        {label: lambda: finish(by_hand(model, params, x))},
        note=f"{count:,} parameters, `J` is {4e-6 * count * len(x):,.0f} MB",
    )


def kernel_work(model: nn.Module, x: torch.Tensor) -> Work:
    def gram(J):
        return (J[:, 0] @ J[:, 0].T)[:, None, :, None]

    return work(model, x, ntk(model), "that `J`, then `J @ J.T`", gram)


def norms_work(model: nn.Module, x: torch.Tensor) -> Work:
    return work(model, x, per_sample_norms(model), "the norm of that `J`", lambda J: J.norm(dim=-1))


@case(f"`per_sample_jacrev(flat=True)`: {MLP}", target=1.5)
def per_sample_flat(scale: int) -> Work:
    model, x = mlp(scale)
    flat = per_sample_jacrev(model, flat=True)
    return work(model, x, flat, "`vmap(jacrev)` then `cat`", lambda J: J)


@case(f"`ntk`: {MLP}", target=30)
def per_sample_ntk_mlp(scale: int) -> Work:
    return kernel_work(*mlp(scale))


@case(f"`per_sample_norms`: {MLP}", target=10)
def per_sample_norms_mlp(scale: int) -> Work:
    return norms_work(*mlp(scale))


@case(f"`ntk`: {CNN}", target=1)
def per_sample_ntk_cnn(scale: int) -> Work:
    return kernel_work(*cnn(scale))


@case(f"`per_sample_norms`: {CNN}", target=1)
def per_sample_norms_cnn(scale: int) -> Work:
    return norms_work(*cnn(scale))


@case(f"`ntk`: {TRANSFORMER}", target=1)
def per_sample_ntk_transformer(scale: int) -> Work:
    return kernel_work(*transformer(scale))


@case(f"`per_sample_norms`: {TRANSFORMER}", target=1)
def per_sample_norms_transformer(scale: int) -> Work:
    return norms_work(*transformer(scale))
