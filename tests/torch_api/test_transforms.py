"""Each use of torch's private API, pinned so that a change in torch shows up here."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functionalize, grad, jacfwd, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from functx._torch.modules import before_each_module, mixes_the_batch
from functx._torch.running import (
    forward_grad_enabled,
    in_forward_ad,
    in_transform,
    is_exporting,
    is_traced,
    outside_transforms,
    running_transforms,
)
from functx._torch.trees import torch_pytree
from functx._torch.wrappers import derivatives_of, is_batched, layers, whole_batch

X = torch.arange(24.0).view(2, 3, 4)


def observe(transform, look, *args):
    """What `look` returns when it is called under `transform`."""
    seen = []
    transform(lambda *a: seen.append(look(*a)) or sum(x.sum() for x in a))(*args)
    return seen[0]


def test_registry_is_the_one_torch_func_uses():
    class Box:
        def __init__(self, x):
            self.x = x

    torch_pytree.register_pytree_node(Box, lambda b: ([b.x], None), lambda x, _: Box(*x))
    assert torch_pytree.SUPPORTED_NODES[Box].flatten_fn(Box(1)) == ([1], None)
    assert torch.equal(vmap(lambda box: box.x)(Box(X)), X)


def test_running_transforms():
    assert not in_transform() and running_transforms() == []
    assert observe(vmap, lambda _: in_transform(), X)
    stack = observe(lambda f: jacfwd(grad(functionalize(f))), lambda _: running_transforms(), X)
    assert stack == [("Vmap", 1), ("Jvp", 2), ("Grad", 3), ("Functionalize", 4)]


def test_layers_and_is_batched():
    def look(x, y):
        return [t.kind for t, _ in layers(x)], is_batched(x), is_batched(y)

    assert observe(lambda f: vmap(grad(f), (0, None)), look, X, X) == (
        ["Grad", "Vmap"],
        True,
        False,
    )


def test_whole_batch_puts_the_outermost_vmap_first():
    got = observe(lambda f: vmap(vmap(grad(f), 1), 1), whole_batch, X)
    assert got.tolist() == X.permute(1, 2, 0).tolist()


def test_whole_batch_sees_pending_writes():
    def look(x):
        y = x.clone()
        y[0].zero_()
        return whole_batch(y)

    assert observe(functionalize, look, X)[0].count_nonzero() == 0


def test_outside_transforms():
    def look(_):
        with outside_transforms():
            outside = X + 1
        return len(list(layers(outside))), len(list(layers(X + 1)))

    assert observe(grad, look, X) == (0, 1)


def test_derivatives_of():
    def look(x, y):
        return derivatives_of(x * 1), derivatives_of(y * 1)

    x = torch.ones(2)
    assert observe(lambda f: jacfwd(grad(f, 0), 1), look, x, x + 1) == ((False, {3}), (False, {2}))
    assert observe(vmap, look, nn.Parameter(x), x) == ((True, set()), (False, set()))
    with forward_ad.dual_level():
        assert in_forward_ad()
        assert observe(vmap, look, forward_ad.make_dual(x, x), x + 1) == (
            (False, {0}),
            (False, set()),
        )
    assert not in_forward_ad()


def test_forward_grad_enabled_makes_a_rule_differentiable():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda *_: None)

        @staticmethod
        def jvp(ctx, tangent):
            with forward_grad_enabled():
                return 2 * tangent

    one = torch.tensor(1.0)
    assert (
        jvp(lambda x: jvp(lambda x: Double.apply(x**3), (x,), (one,))[1], (one,), (one,))[1] == 12
    )


def test_is_exporting():
    class Probe(nn.Module):
        def forward(self, x):
            return x * is_exporting()

    assert not torch.compile(Probe(), fullgraph=True, backend="eager")(X).any()
    for strict in (False, True):
        assert torch.export.export(Probe(), (X,), strict=strict).module()(X).any()


def test_is_traced():
    assert not is_traced()
    assert observe(make_fx, lambda _: is_traced(), X)
    assert torch.compile(lambda x: x * is_traced(), fullgraph=True, backend="eager")(X).any()


@pytest.mark.parametrize(
    ("module", "mixes"),
    [
        (nn.BatchNorm2d(1), True),
        (nn.SyncBatchNorm(1), True),
        (nn.BatchNorm1d(1).eval(), False),
        (nn.BatchNorm1d(1, track_running_stats=False).eval(), True),
        (nn.InstanceNorm1d(1), False),
        (nn.InstanceNorm1d(1, track_running_stats=True), True),
        (nn.LayerNorm(1), False),
    ],
)
def test_mixes_the_batch(module, mixes):
    assert mixes_the_batch(module) is mixes


def test_before_each_module():
    seen, net = [], nn.Sequential(nn.Tanh())
    with pytest.raises(KeyError), before_each_module(seen.append):
        with before_each_module(lambda _: None):
            pass
        net(X)
        raise KeyError
    net(X)
    assert seen == [net, net[0]]
