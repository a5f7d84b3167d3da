"""What true derivatives cost where torch's were right already."""

import torch
from torch import nn
from torch.func import functional_call, grad
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import Work, case
from functx import transformable

MATH = "torch's LayerNorm and math attention"


def block_gradient(width: int, sequences: int, tokens: int) -> Work:
    block = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    params = {name: p.detach() for name, p in block.named_parameters()}
    x, target = torch.randn(2, sequences, tokens, width)

    def loss(params):
        return (functional_call(block, params, x) - target).square().mean()

    def with_math_attention():
        with sdpa_kernel(SDPBackend.MATH):
            return grad(loss)(params)

    return Work(lambda: grad(transformable(loss))(params), {MATH: with_math_attention})


@case("`grad` of a Transformer block of width 256, on 8×128 tokens", target=1 / 1.1, scales=(1,))
def transformable_block(scale: int) -> Work:
    return block_gradient(256, 8 * scale, 128)


@case("The same of width 32, on 4×16 tokens", scales=(1,))
def transformable_small_block(scale: int) -> Work:
    return block_gradient(32, 4 * scale, 16)


def masked_logarithm(size: int, zeros: bool) -> Work:
    p = torch.rand(size) + 0.01
    p[::7] *= not zeros

    def entropy(p):
        return -torch.where(p > 0, p * p.log(), 0).sum()

    def with_two_wheres(p):
        return -torch.where(p > 0, p * torch.where(p > 0, p, 1).log(), 0).sum()

    return Work(
        lambda: grad(transformable(entropy))(p),
        {"a second `where`": lambda: grad(with_two_wheres)(p)},
    )


@case("`grad` of an entropy of a million probabilities, with zeros", scales=(1,))
def transformable_zeros(scale: int) -> Work:
    return masked_logarithm(1_000_000 * scale, zeros=True)


@case("The same with no zero", scales=(1,))
def transformable_no_zeros(scale: int) -> Work:
    return masked_logarithm(1_000_000 * scale, zeros=False)
