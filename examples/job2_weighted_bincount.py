"""A weighted bincount with a gradient, which `torch.bincount` does not have."""

import torch

from functx import bincount

ids = torch.tensor([1, 5, 7, 1])
y = torch.tensor([0.1, 1.1, 2.1, 3.1], requires_grad=True)

bins = bincount(ids, y * y, minlength=8)
(gradient,) = torch.autograd.grad(bins.sum(), y, create_graph=True)
(curvature,) = torch.autograd.grad(gradient.sum(), y)

torch.testing.assert_close(bins, torch.stack([(y * y)[ids == i].sum() for i in range(8)]))
torch.testing.assert_close(gradient, 2 * y)
torch.testing.assert_close(curvature, torch.full((4,), 2.0))
print("bins:                 ", [round(value, 2) for value in bins.tolist()])
print("gradient of their sum:", [round(value, 2) for value in gradient.tolist()])
print("second derivative:    ", curvature.tolist())
