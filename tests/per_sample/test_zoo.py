import pytest
import torch
from torch.testing import assert_close

from functx import ntk, per_sample_jacrev, per_sample_norms, ravel_pytree
from functx._core import pytree
from functx._per_sample import contraction, panels
from functx._per_sample.blocks import Factors
from functx._per_sample.inputs import as_batch, as_params
from functx._per_sample.job import Job
from functx._per_sample.passes import Passes
from functx._per_sample.squares import with_cancellation_marked
from tests.per_sample.zoo import ZOO, gram, looped_jacobian, traced_gram


def same(got, wanted):
    assert_close(got, wanted, rtol=1e-10, atol=1e-10)


@pytest.fixture(params=ZOO)
def animal(request):
    return ZOO[request.param]()


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_matches_a_loop(animal, chunk_size):
    f, params, batch, _ = animal
    J = looped_jacobian(f, params, batch)
    options = {"chunk_size": chunk_size}
    same(per_sample_jacrev(f, flat=True, **options)(params, *batch), J)
    same(ravel_pytree(per_sample_jacrev(f, **options)(params, *batch), like=params)[0], J)
    same(per_sample_norms(f, **options)(params, *batch), J.norm(dim=-1))
    same(ntk(f, **options)(params, *batch), gram(J, J))
    against = pytree.tree_map(lambda x: x[1:4], batch)
    same(ntk(f, trace=True, **options)(params, *batch, against=against), traced_gram(J, J[1:4]))


@pytest.mark.parametrize("by_factors", [True, False])
def test_either_route_to_the_kernel_in_the_smallest_tiles(animal, by_factors, monkeypatch):
    monkeypatch.setattr(contraction, "_factors_are_cheaper", lambda *_: by_factors)
    monkeypatch.setattr(contraction, "_PANEL", 200)
    monkeypatch.setattr(contraction, "_STRIP_ROWS", 1)
    monkeypatch.setattr(contraction, "CACHED", 1)
    monkeypatch.setattr(panels, "_PANEL_BYTES", 0)
    f, params, batch, _ = animal
    J = looped_jacobian(f, params, batch)
    same(ntk(f, chunk_size=3)(params, *batch), gram(J, J))
    same(ntk(f, trace=True)(params, *batch), traced_gram(J, J))


def test_layers_are_factored(animal):
    f, params, batch, wanted = animal
    tree = as_params(params, f)
    blocks = Passes(Job("ntk", f, None, None), tree, as_batch(batch))(slice(None)).blocks
    blocks = with_cancellation_marked(blocks)
    names = map(pytree.dotted, pytree.paths(tree.skeleton))
    factored = {
        name
        for name, block in zip(names, blocks, strict=True)
        if isinstance(block, Factors) and not block.cancels
    }
    assert factored >= set(wanted)


def test_derivatives_match_those_of_the_dense_jacobian(animal, monkeypatch):
    f, params, batch, _ = animal
    params = pytree.tree_map(lambda p: p.requires_grad_(), params)
    leaves = pytree.flatten(params).leaves

    def gradients():
        J = per_sample_jacrev(f, flat=True)(params, *batch)
        results = J, per_sample_norms(f)(params, *batch), ntk(f)(params, *batch)
        losses = [(x + 0.5).real.sin().sum() + 0 * leaves[0].sum() for x in results]
        return [torch.autograd.grad(loss, leaves, materialize_grads=True) for loss in losses]

    got = gradients()
    monkeypatch.setattr("functx._per_sample.backward.uses_of", lambda *_: None)
    assert_close(got, gradients(), rtol=1e-8, atol=1e-8)
