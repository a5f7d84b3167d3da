"""Compiled calls keep their factors, and take what an eager call takes once the graph breaks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close

from functx import clipped_grad, ntk, params_of, per_sample_jacrev, per_sample_norms
from tests.per_sample.test_routes import STATEFUL
from tests.per_sample.zoo import ZOO, call, gram, looped_jacobian, randn, without_vmap


def compiled(f, fullgraph=True, sizes=None):
    """`f` compiled. `sizes` gains the number of entries of each tensor in its graph."""

    def record(graph, _):
        values = [node.meta.get("val") for node in graph.graph.nodes]
        if sizes is not None:
            sizes.extend(x.numel() for x in values if torch.is_tensor(x))
        return lambda *args: graph(*args)

    torch.compiler.reset()
    return torch.compile(f, backend=aot_autograd(fw_compiler=record), fullgraph=fullgraph)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(300, 200), nn.Linear(200, 200)

    def forward(self, ids):
        return F.linear(self.mix(self.embed(ids)).tanh(), self.embed.weight).sin().mean((1, 2))


@pytest.mark.parametrize("transform", [ntk, per_sample_norms, lambda f: clipped_grad(f, 0.1)])
def test_no_weight_jacobian_is_in_the_graph(transform):
    module, ids, sizes = Tied(), torch.randint(300, (8, 2)), []
    got = compiled(transform(module), sizes=sizes)(params_of(module), ids)
    assert_close(got, transform(module)(params_of(module), ids), rtol=1e-4, atol=1e-6)
    assert 0 < max(sizes) < 8 * 200 * 200


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_factors_that_cancel_or_are_of_extreme_size(dtype, as_if_large):
    def f(p, x):
        cancelling = F.linear(x, p[0]) - F.linear(1.0001 * x, p[0])
        return 1e4 * cancelling.sum() + F.linear(x * 1e-25, p[1]).sum() / 1e-25

    params, x = torch.randn(2, 16, 16, dtype=dtype).unbind(), torch.randn(3, 16, dtype=dtype)
    wanted = looped_jacobian(f, params, (x,)).norm(dim=1)
    assert_close(compiled(per_sample_norms(f))(params, x), wanted, rtol=1e-3, atol=0)


def test_complex_outputs(as_if_large):
    f, params, batch, _ = ZOO["complex_output"]()
    J = looped_jacobian(f, params, batch)
    assert_close(compiled(ntk(f))(params, *batch), gram(J, J))


@pytest.mark.filterwarnings("ignore:.* ran the samples one at a time")
@pytest.mark.parametrize(
    "wrap", [without_vmap, lambda f: lambda w, x: call(f, w, x if x[0] > 0 else -x)]
)
def test_after_a_graph_break_any_function_works(wrap):
    f, w, x = wrap(lambda w, x: (w @ x).sin()), randn(2, 3), randn(6, 3)
    jacobian = per_sample_jacrev(f, flat=True)
    got = compiled(lambda w, x: 2 * jacobian(w, x + 0), fullgraph=False)(w, x)
    assert_close(got, 2 * looped_jacobian(f, w, (x,)))


@pytest.mark.parametrize("name", ["spectral norm", "a new buffer"])
def test_state_is_right_or_refused(name):
    module, x = STATEFUL[name]().double(), randn(4, 3)
    for p in params_of(module).values():  # away from where the power iteration has converged
        p.normal_()
    twin, norms = copy.deepcopy(module), per_sample_norms(module, chunk_size=2)
    with pytest.raises(Exception, match="a compiled call cannot give each sample the same"):
        compiled(norms)(params_of(module), x)
    got = compiled(norms, fullgraph=False)(params_of(module), x)
    assert_close(got, per_sample_norms(twin)(params_of(twin), x))
    assert_close(module.state_dict(), twin.state_dict())
