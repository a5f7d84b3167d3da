"""What the tests of `checkpoint` run."""

import torch
from torch import nn


def double(*shape):
    return torch.randn(shape, dtype=torch.float64)


class Stack(nn.Module):
    """Runs `wrap(block)` for each block in turn."""

    def __init__(self, wrap, *blocks):
        super().__init__()
        self.wrap, self.blocks = wrap, nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = self.wrap(block)(x)
        return x


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent

    @staticmethod
    def jvp(ctx, tangent):
        return 3 * ctx.saved_tensors[0] ** 2 * tangent
