"""A patch loss that treats all pixels alike, however many patches each one is in."""

import torch
from torch.func import grad, vmap

from functx import normalized_unfold

x = torch.ones(10)
uneven = grad(lambda x: x.unfold(0, 3, 2).square().sum())(x)
even = grad(lambda x: normalized_unfold(x, 0, 3, 2).square().sum())(x)
assert even.tolist() == [2, 2, 2, 2, 2, 2, 2, 2, 2, 0]
print("gradient with Tensor.unfold:    ", uneven.int().tolist())
print("gradient with normalized_unfold:", even.int().tolist())


def loss(image):
    return normalized_unfold(image, (-2, -1), 5, 2).square().sum()


images = torch.randn(4, 3, 65, 65, requires_grad=True)
gradients = vmap(grad(loss))(images)

patches = images.unfold(2, 5, 2).unfold(3, 5, 2)
(counts,) = torch.autograd.grad(patches.sum(), images, retain_graph=True)
(summed,) = torch.autograd.grad(patches.square().sum(), images)
torch.testing.assert_close(gradients, summed / counts)
torch.testing.assert_close(gradients, 2 * images)
print(f"images: a pixel is in 1 to {counts.max():.0f} patches, and its gradient is always 2x")
