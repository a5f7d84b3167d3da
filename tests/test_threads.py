"""Two calls that overlap, the first to start being the first to end, leave every setting alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from torch.testing import assert_close

import functx as fx
from tests.nesting import process_settings

X = torch.tensor([1.0, 2.0, 2.0, 3.0])


def per_sample(transform, *options):
    return lambda f: transform(lambda p, x: f(p * x).sum(), *options)(X, X)


CALLS = {
    "checkpoint": lambda f: torch.func.grad(lambda x: fx.checkpoint(f)(x).sum())(X),
    "dedup": lambda f: torch.func.grad(lambda x: fx.dedup(f)(x).sum())(X),
    "hessian_sparsity": lambda f: fx.hessian_sparsity(lambda x: f(x).sum())(X).to_dense(),
    "jacobian_sparsity": lambda f: fx.jacobian_sparsity(f)(X).to_dense(),
    "masked_jacrev": lambda f: fx.masked_jacrev(f, [2], progress=True)(X),
    "ntk": per_sample(fx.ntk),
    "patchwise": lambda f: fx.patchwise(f, 0, 2, 2)(X),
    "per_sample_jacrev": per_sample(fx.per_sample_jacrev),
    "per_sample_norms": per_sample(fx.per_sample_norms),
    "sparse_hessian": lambda f: fx.sparse_hessian(lambda x: f(x).sum())(X).to_dense(),
    "transformable": lambda f: fx.transformable(f)(X),
}


def work(x):
    alone = x[..., None, None]  # Attention over one token gives that token.
    return F.scaled_dot_product_attention(alone, alone, alone)[..., 0, 0] ** 2


@pytest.mark.parametrize("name", CALLS)
def test_overlapping_calls(name):
    call = CALLS[name]
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def first(x):
        first_in.set()
        assert second_in.wait(60), "the second call was locked out"
        return work(x)

    def second(x):
        second_in.set()
        assert first_out.wait(60)
        return work(x)

    def later():
        assert first_in.wait(60)
        return call(second)

    wanted, before = call(work), process_settings()
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(later)
        try:
            got = call(first)
        finally:
            first_out.set()
        assert_close([got, pending.result()], [wanted, wanted])
    assert process_settings() == before
