"""Gradients through checkpointed blocks."""

import torch
import torch.utils.checkpoint
from torch import nn
from torch.func import functional_call, grad

from benchmarks.harness import Work, case
from functx import checkpoint


@case(
    "`grad` of ten checkpointed blocks of twenty elementwise operations, on 250,000 values",
    memory_target=1 / 5,
    scales=(1,),
)
def checkpoint_chain(scale: int) -> Work:
    x = torch.randn(250_000 * scale)

    def block(x):
        for _ in range(10):
            x = x.sin() * 1.1
        return x

    def gradient(block):
        def loss(x):
            for _ in range(10):
                x = block(x)
            return x.sum()

        return grad(loss)(x)

    return Work(lambda: gradient(checkpoint(block)), {"`grad` without it": lambda: gradient(block)})


class Encoder(nn.Module):
    """Twelve layers, each called through `run`."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                128, 4, 512, dropout=0.0, activation="gelu", batch_first=True
            )
            for _ in range(12)
        )

    def forward(self, x, run):
        for layer in self.layers:
            x = run(layer, x)
        return x.sin().mean()


@case(
    "`grad` of a 12-layer Transformer, each layer checkpointed: 8×128 tokens, width 128",
    target=1 / 1.25,
    memory_target=1.5,
    scales=(1,),
)
def checkpoint_transformer(scale: int) -> Work:
    model, x = Encoder(), torch.randn(8 * scale, 128, 128)
    params = {name: p.detach() for name, p in model.named_parameters()}

    def loss(params):
        return functional_call(model, params, (x, lambda layer, x: checkpoint(layer)(x)))

    def by_torch(layer, x):
        return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)

    def backward():
        model(x, by_torch).backward()
        grads = {name: p.grad for name, p in model.named_parameters()}
        model.zero_grad()
        return grads

    return Work(lambda: grad(loss)(params), {"`.backward()` with torch's checkpoint": backward})
