"""Stack per-sample gradients into a matrix, and get the dict back."""

import torch
from torch import nn
from torch.func import functional_call, jacrev, vmap

from functx import params_of, ravel_pytree

torch.manual_seed(0)
hidden = [layer for width in (4, 32, 32) for layer in (nn.Linear(width, 32), nn.Tanh())]
net = nn.Sequential(*hidden, nn.Linear(32, 1))
params, samples = params_of(net), torch.randn(100, 4)

gradients = vmap(jacrev(lambda p, x: functional_call(net, p, x)[0]), (None, 0))(params, samples)
matrix, restore = ravel_pytree(gradients, like=params)
print("matrix:", tuple(matrix.shape))
print(restore)

plain = torch.cat([g.reshape(100, -1) for g in gradients.values()], 1)
assert matrix.shape == (100, 2305) and torch.equal(matrix, plain)
torch.testing.assert_close(restore(matrix), gradients, rtol=0, atol=0)
