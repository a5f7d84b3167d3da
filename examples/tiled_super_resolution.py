"""A super-resolution network run over a large image a few tiles at a time, with no seams."""

import torch
from torch import nn

from functx import patchwise

torch.manual_seed(0)
network = nn.Sequential(  # ESPCN: it reaches 2 + 1 + 1 pixels, and enlarges four times
    nn.Conv2d(3, 16, 5, padding=2),
    nn.Tanh(),
    nn.Conv2d(16, 8, 3, padding=1),
    nn.Tanh(),
    nn.Conv2d(8, 3 * 4**2, 3, padding=1),
    nn.PixelShuffle(4),
)
network.requires_grad_(False)  # With no graph to keep, memory follows the chunk.
image = torch.rand(3, 375, 500)
whole = network(image)

for label, options in {
    "tiles side by side": {"step": 64},
    "overlapping by 8, Hann window": {"step": 56, "window": "hann"},
    "with a halo of 4": {"step": 64, "halo": 4},
}.items():
    tiled = patchwise(network, (1, 2), 64, scale=4, chunk_size=4, **options)(image)
    error = (tiled - whole).abs().max() / whole.abs().max()
    print(f"{label:30} largest error {error:6.1%}")

torch.testing.assert_close(tiled, whole)
print(f"{tuple(image.shape)} -> {tuple(tiled.shape)}, equal to the network on the whole image")
