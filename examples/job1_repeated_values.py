"""Run an expensive function once per distinct value, and keep each occurrence's gradient."""

import torch

from functx import Dedup, dedup

torch.manual_seed(0)
x = torch.rand(100).round(decimals=2).requires_grad_()


def expensive(values):
    print(f"exp runs on {len(values)} of {len(x)} values")
    return values.exp()


y = dedup(expensive)(x)  # A first run, on a few values, shows that it treats each alone.
(of_first,) = torch.autograd.grad(y[0], x, retain_graph=True)
(of_mean,) = torch.autograd.grad(y.mean(), x)
print(f"gradient of y[0]: {of_first[0]:.4f} at x[0], and {of_first[1:].abs().max()} elsewhere")
print("gradient of the mean:", of_mean[:4], "...")

torch.testing.assert_close(of_first, torch.autograd.grad(x.exp()[0], x)[0])
torch.testing.assert_close(of_mean, torch.autograd.grad(x.exp().mean(), x)[0])
torch.testing.assert_close(Dedup(torch.exp)(x), x.exp())  # the same, as an nn.Module
