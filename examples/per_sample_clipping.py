"""Clip each sample's gradient to a largest norm and average them, without building any."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap

from functx import params_of, per_sample_norms, ravel_pytree

LIMIT = 2.5

torch.manual_seed(0)
net = nn.Sequential(
    nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 128), nn.ReLU(), nn.Linear(128, 10)
)
params = params_of(net)
images = torch.randn(64, 1, 8, 8) * torch.rand(64, 1, 1, 1)
labels = torch.randint(10, (64,))


def losses(params, images, labels):
    return F.cross_entropy(functional_call(net, params, images), labels, reduction="none")


def loss(params, image, label):
    return losses(params, image[None], label[None])[0]


# A sum of clipped gradients is the gradient of a sum of losses with constant weights.
norms = per_sample_norms(loss)(params, images, labels)
weights = LIMIT / norms.clamp(min=LIMIT)
clipped = grad(lambda p: (weights * losses(p, images, labels)).mean())(params)
print(f"norms from {norms.min():.2f} to {norms.max():.2f}; {(norms > LIMIT).sum()} clipped")
print(f"the mean of the clipped gradients has norm {ravel_pytree(clipped)[0].norm():.4f}")

J, _ = ravel_pytree(vmap(grad(loss), (None, 0, 0))(params, images, labels), like=params)
plain = J.renorm(2, 0, LIMIT).mean(0)
torch.testing.assert_close(ravel_pytree(clipped)[0], plain, rtol=1e-4, atol=1e-7)
