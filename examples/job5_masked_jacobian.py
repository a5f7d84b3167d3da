"""170 of the 3,004 rows of a decoder's Jacobian, for each of 1,110 samples."""

import torch
from torch import nn
from torch.func import functional_call, jacrev, vmap

from functx import masked_jacrev, params_of

torch.manual_seed(0)
decoder = nn.Sequential(
    nn.Linear(200, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 3004)
)
z = torch.randn(1110, 200)
mask = torch.randperm(3004) < 170

J = vmap(masked_jacrev(decoder, mask))(z)
print(f"Jacobian rows: {tuple(J.shape)}, {J.nbytes / 1e6:.0f} MB")


# The same rows from a list of indices, with the parameters as an argument.
def f(params, z):
    return functional_call(decoder, params, z)


rows = mask.nonzero()[:, 0].tolist()
same = vmap(masked_jacrev(f, rows, argnums=1), (None, 0))(params_of(decoder), z)
torch.testing.assert_close(same, J)

# The plain spelling needs about 5 GB for the whole batch, so it takes ten samples at a time.
plain = vmap(jacrev(lambda z: decoder(z)[..., mask]))
with torch.no_grad():
    for ours, samples in zip(J.split(10), z.split(10), strict=True):
        torch.testing.assert_close(ours, plain(samples))
print("They equal vmap(jacrev(lambda z: decoder(z)[..., mask])) for every sample.")
