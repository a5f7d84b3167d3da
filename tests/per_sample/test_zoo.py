import pytest
import torch
from torch.testing import assert_close

from functx import ntk, per_sample_jacrev, per_sample_linearize, per_sample_norms, ravel_pytree
from functx._core import pytree
from functx._per_sample.jacobian import gram as contraction
from functx._per_sample.ntk import kernel
from tests.per_sample.zoo import (
    ZOO,
    assert_clips,
    assert_stands_for,
    factored_in,
    gram,
    looped_jacobian,
    traced_gram,
    without_vmap,
)

pytestmark = pytest.mark.filterwarnings("ignore:no output of f depends on params")
# A custom backward pass and `padding_idx` do not give the derivatives of the values.
NOT_OF_THE_VALUES = "custom_backward", "lookups", "transposed_lookup", "tied_transformer"


def same(got, wanted):
    assert_close(got, wanted, rtol=1e-10, atol=1e-10)


@pytest.fixture(params=ZOO)
def animal(request):
    return ZOO[request.param]()


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_matches_a_loop(animal, chunk_size, request):
    if chunk_size:
        request.getfixturevalue("as_if_large")
    f, params, batch, _ = animal
    J = looped_jacobian(f, params, batch)
    options = {"chunk_size": chunk_size}
    same(per_sample_jacrev(f, flat=True, **options)(params, *batch), J)
    same(ravel_pytree(per_sample_jacrev(f, **options)(params, *batch), like=params)[0], J)
    same(per_sample_norms(f, **options)(params, *batch), J.norm(dim=-1))
    same(ntk(f, **options)(params, *batch), gram(J, J))
    against = pytree.tree_map(lambda x: x[1:4], batch)
    same(ntk(f, trace=True, **options)(params, *batch, against=against), traced_gram(J, J[1:4]))
    assert_stands_for(per_sample_linearize(f, **options)(params, *batch)[1], J, params)
    assert_clips(f, params, batch, **options)


@pytest.mark.filterwarnings("ignore:.* ran the samples one at a time")
def test_one_at_a_time(animal, as_if_large):
    f, params, batch, _ = animal
    J = looped_jacobian(f, params, batch)
    assert_stands_for(per_sample_linearize(without_vmap(f))(params, *batch)[1], J, params)
    same(per_sample_jacrev(without_vmap(f), flat=True)(params, *batch), J)
    assert_clips(without_vmap(f), params, batch)


@pytest.mark.parametrize("by_factors", [True, False])
def test_either_way_to_the_kernel_in_the_smallest_tiles(
    animal, by_factors, as_if_large, monkeypatch
):
    monkeypatch.setattr(contraction, "_factors_are_cheaper", lambda *_: by_factors)
    monkeypatch.setattr(contraction, "_STRIP_ROWS", 1)
    monkeypatch.setattr(contraction, "tile_size", lambda _: 25)
    monkeypatch.setattr(kernel, "_PANEL_BYTES", 0)
    f, params, batch, _ = animal
    J = looped_jacobian(f, params, batch)
    same(ntk(f, chunk_size=3)(params, *batch), gram(J, J))
    same(ntk(f, trace=True)(params, *batch), traced_gram(J, J))


def test_layers_are_factored(animal):
    f, params, batch, wanted = animal
    assert factored_in(per_sample_linearize(f)(params, *batch)[1]) >= set(wanted)


def test_derivatives_match_finite_differences_of_a_loop(animal, as_if_large, request):
    f, params, batch, _ = animal
    flat, restore = ravel_pytree(params)
    direction, t = torch.randn_like(flat), torch.zeros((), dtype=flat.dtype, requires_grad=True)

    def summaries(*results):
        return torch.stack([(x + 0.5).real.sin().sum() + 0 * t for x in results])

    def plain(t, **options):
        J = looped_jacobian(f, restore(flat + t * direction), batch, **options)
        return summaries(J, J.norm(dim=-1), gram(J, J))

    def derivatives(y):
        return torch.stack([torch.autograd.grad(x, t, retain_graph=True)[0] for x in y])

    transforms = per_sample_jacrev(f, flat=True), per_sample_norms(f), ntk(f)
    got = derivatives(summaries(*[g(restore(flat + t * direction), *batch) for g in transforms]))
    if request.node.callspec.id in NOT_OF_THE_VALUES:
        same(got, derivatives(plain(t, create_graph=True)))
    else:
        assert_close(got, (plain(1e-7) - plain(-1e-7)) / 2e-7, rtol=1e-5, atol=1e-5)
