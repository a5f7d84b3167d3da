"""What each of two processes checks. `test_distributed.py` starts them."""

import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

from functx import ntk
from functx._core.pytree import tree_map
from tests.per_sample.zoo import ZOO, gram, looped_jacobian, traced_gram


def check_values(group, rank):
    for name in ("mlp", "cnn", "tied_transformer", "complex_output", "nested_trees"):
        f, params, batch, _ = ZOO[name]()
        J = looped_jacobian(f, params, batch)
        for cut, chunk_size in [(2, None), (4, 3), (0, None), (5, 2)]:
            rows = slice(cut, None) if rank else slice(cut)
            own = tree_map(lambda x, rows=rows: x[rows], batch)
            kernel = ntk(f, group=group, chunk_size=chunk_size)
            assert_close(kernel(params, *own), gram(J[rows], J))
            traced = ntk(f, group=group, trace=True)(params, *batch, against=own)
            assert_close(traced, traced_gram(J, J))


def check_transforms(group, rank):
    f, params, (x,), _ = ZOO["mlp"]()
    rows = slice(2, None) if rank else slice(2)
    stacked = tree_map(lambda p: torch.stack([p, p / 2]), params)
    for transform in (
        lambda g: grad(lambda p: g(p).sin().sum())(params),
        lambda g: jvp(g, (params,), (params,)),
        lambda g: vmap(g)(stacked),
    ):
        shared = transform(lambda p: ntk(f, group=group)(p, x[rows] * 1))
        assert_close(shared, transform(lambda p: ntk(f)(p, x)[rows]))


def check_errors(group, rank):
    f, params, (x,), _ = ZOO["mlp"]()
    moved = {**params, "0.bias": params["0.bias"] + 1e-12}
    for error, message, options, args in [
        (ValueError, "chunk_size must be at least 1", {"chunk_size": 0}, (params, x)),
        (ValueError, "holds 4 samples", {}, (params, x, x[:4])),
        (ValueError, "the module lacks", {}, ({"w": x}, x)),
        (IndexError, "index 7", {"mask": [7]}, (params, x)),
        (RuntimeError, "Expected size|cannot be multiplied", {}, (params, x[:, :5])),
        (ValueError, "differ in params", {}, (moved, x)),
        (ValueError, "differ in trace", {"trace": True}, (params, x)),
        (ValueError, "different Jacobians", {"mask": [2, 1, 0]}, (params, x)),
        (ValueError, "different Jacobians", {"mask": [0]}, (params, x)),
        (ValueError, "detach them", {}, (params, x.clone().requires_grad_())),
    ]:
        with pytest.raises(error, match=message):
            ntk(f, group=group, **(options if rank else {}))(*(args if rank else (params, x)))
    with pytest.raises(ValueError, match="different Jacobians"):  # for the last sample only
        ntk(lambda w, y: (w * y).sin() * (1 + rank * (y > 4)), group=group)(x[0], torch.arange(6.0))
    with pytest.raises(ValueError, match="no derivative or vmap can follow"):
        vmap(ntk(f, group=group), (None, 0))(params, x[None])


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    torch.manual_seed(0)
    warnings.filterwarnings("error", "There is a performance drop")
    for check in (check_errors, check_values, check_transforms):
        check(dist.group.WORLD, dist.get_rank())
    print(f"rank {dist.get_rank()} passed", flush=True)
    dist.destroy_process_group()
