import pytest
import torch
from torch import nn
from torch.func import vmap
from torch.testing import assert_close

from functx import masked_jacrev, sparse_jacobian, transformable


@pytest.mark.parametrize("slopes", [1, 4])
@pytest.mark.parametrize("shape", [(4, 1, 5), (4, 4, 5), (3, 4, 5)])
def test_jacobians_through_prelu_under_vmap(shape, slopes):
    net = nn.Sequential(nn.Linear(5, 4), nn.PReLU(slopes), nn.Linear(4, 4)).double()
    nn.init.normal_(net[1].weight)
    x = torch.randn(shape).double()
    wanted = torch.stack([torch.autograd.functional.jacobian(net, sample) for sample in x])
    assert_close(vmap(masked_jacrev(net))(x), wanted)
    assert_close(vmap(sparse_jacobian(net))(x).to_dense(), wanted.flatten(3).flatten(1, 2))


def test_prelu_follows_autocast():
    layer, x = nn.PReLU(), torch.randn(2, 3)
    with torch.autocast("cpu"):
        assert_close(transformable(layer)(x), layer(x))
