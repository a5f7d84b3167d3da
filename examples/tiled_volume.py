"""A convolutional network run over a volume four tiles at a time, with the seams blended away."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from functx import patchwise

SIZE, STEP = 16, 8
torch.manual_seed(0)
network = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 2, 3, padding=1))
network.requires_grad_(False)  # With no graph to keep, memory follows the chunk.
volume = torch.randn(1, 38, 40, 45)
whole = network(volume)

for step, window in [(SIZE, None), (STEP, None), (STEP, "hann")]:
    tiled = patchwise(network, (1, 2, 3), SIZE, step, window=window, chunk_size=4)(volume)
    error = (tiled - whole).norm() / whole.norm()
    print(f"step {step:2}, window {window!s:4}: {error:.1%} from the network on the whole volume")

padded = F.pad(volume, (0, 3, 0, 0, 0, 2))
hann = torch.hann_window(2 * SIZE, dtype=torch.float64)[1::2].float()
weight = hann[:, None, None] * hann[:, None] * hann
sums, weights = torch.zeros(2, 40, 40, 48), torch.zeros(40, 40, 48)
for corner in itertools.product(*(range(0, n - SIZE + 1, STEP) for n in weights.shape)):
    tile = (..., *(slice(at, at + SIZE) for at in corner))
    sums[tile] += network(padded[tile]) * weight
    weights[tile] += weight
torch.testing.assert_close(tiled, (sums / weights)[:, :38, :, :45])
print("the blended result, of shape", tuple(tiled.shape), "equals a loop over the tiles")
