"""The transforms on seeded random programs, against a loop of `.backward()`.

`FUNCTX_SEEDS=1000` runs the first 1000 programs, and `FUNCTX_SEEDS=417:418` that of seed 417.
A failure shows the source of its program.
"""

import os
import random
from functools import cache, partial

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap

import functx as fx
from tests.paths import only_fast_paths, slow_paths
from tests.programs.generator import random_program

SEEDS = range(*map(int, os.environ.get("FUNCTX_SEEDS", "32").split(":")))
PADDING = ", padding_idx=1"  # In torch, only reverse mode holds that row of an embedding fixed.


@pytest.fixture(params=SEEDS, scope="module")
def seed(request):
    return request.param


@pytest.fixture
def program(seed):
    return _program(seed)


@pytest.fixture
def choose(seed):
    return random.Random(seed)


@pytest.fixture
def same(program):
    def compare(got, wanted):
        torch.testing.assert_close(
            got, wanted, rtol=1e-8, atol=1e-9, msg=lambda text: f"{text}\n\n{program.source}"
        )

    return compare


_program = cache(random_program)


def by_backward(f, params, x):
    """`f(params, x)`, and its Jacobians `[*out, P]` and `[*out, x.numel()]`, a row at a time."""
    leaves = [w.clone().requires_grad_() for w in (*params.values(), x)]
    y, rows = f(dict(zip(params, leaves, strict=False)), leaves[-1]), []
    for entry in y.flatten():
        for leaf in leaves:
            leaf.grad = torch.zeros_like(leaf)
        if entry.requires_grad:
            entry.backward(retain_graph=True)
        rows.append(flat([leaf.grad for leaf in leaves]))
    jacobian = torch.stack(rows).view(*y.shape, -1)
    return y.detach(), jacobian[..., : -x.numel()], jacobian[..., -x.numel() :]


def hessian_by_backward(loss, params, x):
    """`[P + x.numel()]` squared."""

    def gradient(params, x):
        leaves, y = [*params.values(), x], loss(params, x) + 0 * x.sum()
        return flat(torch.autograd.grad(y, leaves, create_graph=True, materialize_grads=True))

    return torch.cat(by_backward(gradient, params, x)[1:], 1)


def flat(leaves, lead=0):
    leaves = leaves.values() if isinstance(leaves, dict) else leaves
    return torch.cat([x.reshape(*x.shape[:lead], -1) for x in leaves], -1)


def jacobians(program):
    """The outputs and both Jacobians of each sample, stacked."""
    samples = [
        by_backward(partial(program.plain, ids=ids), program.params, x)
        for x, ids in zip(program.x, program.ids, strict=True)
    ]
    return [torch.stack(parts) for parts in zip(*samples, strict=True)]


def some_of(count, choose):
    """Indices, one of them negative, since a list of only 0 and 1 could be taken for flags."""
    return [*choose.choices(range(count), k=choose.randint(0, 2)), -choose.randint(1, count)]


def loss_of(y):
    return (y.flatten() * torch.arange(1, y.numel() + 1).cos()).sin().sum()


@pytest.mark.filterwarnings("ignore:.*functional_call")  # Some outputs depend on no weight.
def test_per_sample(program, choose, same):
    y, J, _ = jacobians(program)
    f, args = program.f, (program.params, program.x, program.ids)
    mask = choose.choice([None, some_of(y.shape[-1], choose)])
    options = {"chunk_size": choose.choice([None, None, 1, 2])}
    rows = J if mask is None else J[..., mask, :]
    kernel = torch.tensordot(rows, rows, ([-1], [-1]))

    same(fx.per_sample_jacrev(f, mask, flat=True, **options)(*args), rows)
    same(fx.per_sample_norms(f, mask, **options)(*args), rows.norm(dim=-1))
    same(fx.ntk(f, mask, **options)(*args), kernel)

    _, linear = fx.per_sample_linearize(f, mask, **options)(*args)
    v, w = torch.randn_like(rows[0].flatten(0, -2)[0]), torch.randn_like(rows[..., 0])
    same(linear.jvp(v), rows @ v)
    same(flat(linear.vjp(w)), torch.tensordot(w, rows, w.ndim))
    same(flat(linear.square_sum(w)), torch.tensordot(w, rows**2, w.ndim))

    grads = (vmap(grad(loss_of))(y)[..., None] * J).flatten(1, -2).sum(1)
    limit = float(grads.norm(dim=1).mean()) + 1e-3
    clipped = fx.clipped_grad(lambda *a: loss_of(f(*a)), limit, **options)(*args)
    same(
        flat(clipped.grads), (grads * (limit / grads.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)
    )


@pytest.mark.parametrize("transform", [fx.masked_jacrev, fx.masked_jacfwd])
def test_masked(transform, program, choose, same):
    program = program.without(PADDING) if transform is fx.masked_jacfwd else program
    y, in_params, in_x = jacobians(program)
    f, args = program.f, (program.params, program.x, program.ids)
    mask, chunk_size = some_of(y.shape[-1], choose), choose.choice([None, None, 5])
    both = transform(f, mask, argnums=(0, 1), chunk_size=chunk_size)
    got = vmap(both, (None, 0, 0))(*args)
    same(flat(got[0], y.ndim), in_params[..., mask, :])
    same(flat([got[1]], y.ndim), in_x[..., mask, :])

    columns = some_of(program.x.shape[-1], choose)
    got = transform(f, mask, argnums=1, input_mask=columns)(args[0], args[1][1], args[2][1])
    same(got, in_x[1][..., mask, :].unflatten(-1, program.x.shape[1:])[..., columns])


def test_dedup_of_rows(program, same):
    y, J, _ = jacobians(program)
    model = fx.dedup(vmap(program.f, (None, 0, 0)), (1, 2), dim=0)
    with slow_paths() as reasons:
        got = by_backward(lambda p, _: model(p, program.x, program.ids), program.params, y)
    same(got[:2], (y, J))
    assert not [reason for reason in reasons if " rows: " in reason]
    same(flat(jacrev(model)(program.params, program.x, program.ids), y.ndim), J)


def test_dedup_of_values(program, choose, same):
    """The program as a function of a number that scales its sample, and of the weights."""
    program = program.without(PADDING)
    x, ids = program.x[0], program.ids[0]
    scales = torch.tensor([0.8, -1.3, 0.8], dtype=x.dtype)

    def deduplicated(p, scales):
        return fx.dedup(vmap(lambda s: program.plain(p, s * x, ids)))(scales)

    def plain(p, scales):
        return torch.stack([program.plain(p, s * x, ids) for s in scales])

    def gradient(p, scales):
        in_params, in_scales = grad(lambda *a: loss_of(deduplicated(*a)), (0, 1))(p, scales)
        return flat([*in_params.values(), in_scales])

    with only_fast_paths():
        got = by_backward(deduplicated, program.params, scales)
        second = choose.choice([jacrev, jacfwd])(gradient, (0, 1))(program.params, scales)
    same(got, by_backward(plain, program.params, scales))
    wanted = hessian_by_backward(lambda *a: loss_of(plain(*a)), program.params, scales)
    same(flat([*second[0].values(), second[1]], 1), wanted)


def test_sparse_jacobian(program, choose, same):
    """A pattern from one point, some of whose weights are zero, must hold at another."""
    program = program.without(PADDING)
    f, plain = (partial(g, ids=program.ids[0]) for g in (program.f, program.plain))
    pattern = fx.jacobian_sparsity(f, (0, 1))(program.params, program.x[0])
    point = (
        {name: w + 0.3 * torch.randn_like(w) for name, w in program.params.items()},
        program.x[1],
    )
    options = {"check": choose.random() < 0.5, "chunk_size": choose.choice([None, 2])}
    got = fx.sparse_jacobian(f, pattern, (0, 1), **options)(*point)
    same(got.to_dense(), torch.cat(by_backward(plain, *point)[1:], -1).flatten(0, -2))


def test_sparse_hessian(program, choose, same):
    program = program.without(PADDING, ".detach()")  # With those a Hessian is not symmetric.

    def loss(g):
        return lambda p, x: loss_of(g(p, x, program.ids[0]))

    pattern = fx.hessian_sparsity(loss(program.f), (0, 1))(program.params, program.x[0])
    point = (
        {name: w + 0.3 * torch.randn_like(w) for name, w in program.params.items()},
        program.x[1],
    )
    got = fx.sparse_hessian(loss(program.f), pattern, (0, 1), check=choose.random() < 0.5)(*point)
    same(got.to_dense(), hessian_by_backward(loss(program.plain), *point))


class TestPython:
    """Programs that branch, loop and index by their sample's values."""

    @pytest.fixture
    def program(self, seed):
        return _program(seed, python=True).without(PADDING)

    def test_vmap_with_derivatives_outside(self, program, choose, same):
        y, in_params, in_x = jacobians(program)
        mapped = fx.vmap(program.f, (None, 0, 0), chunk_size=choose.choice([None, None, 4]))
        f = lambda p, x: mapped(p, x, program.ids)  # noqa: E731
        own = torch.eye(len(y)).view(len(y), *[1] * (y.ndim - 1), -1, 1)
        wanted = in_params, (in_x[..., None, :] * own).flatten(-2)
        same(by_backward(f, program.params, program.x), (y, *wanted))
        got = choose.choice([jacrev, jacfwd])(f, (0, 1))(program.params, program.x)
        same((flat(got[0], y.ndim), flat([got[1]], y.ndim)), wanted)

    def test_vmap_with_derivatives_inside(self, program, choose, same):
        y, in_params, in_x = jacobians(program)
        jacobian = choose.choice([jacrev, jacfwd])(program.f, (0, 1))
        got = fx.vmap(jacobian, (None, 0, 0))(program.params, program.x, program.ids)
        same((flat(got[0], y.ndim), flat([got[1]], y.ndim)), (in_params, in_x))

    def test_vmap_between_two_derivatives(self, program, same):
        program = program.without(".detach()")
        slopes = fx.vmap(grad(lambda *a: loss_of(program.f(*a)), 1), (None, 0, 0))
        got = grad(lambda p: slopes(p, program.x, program.ids).sum())(program.params)
        hessians = [
            hessian_by_backward(lambda *a, i=ids: loss_of(program.plain(*a, i)), program.params, x)
            for x, ids in zip(program.x[:3], program.ids, strict=False)
        ]
        size = program.x[0].numel()  # The first sample comes three times, and the others twice.
        same(flat(got), (3 * hessians[0] + 2 * sum(hessians[1:]))[-size:, :-size].sum(0))

    @pytest.mark.filterwarnings("ignore:.*functional_call")
    def test_per_sample(self, program, same):
        args = program.params, program.x, program.ids
        same(fx.per_sample_jacrev(program.f, flat=True)(*args), jacobians(program)[1])

    def test_they_are_varied(self):
        text = "".join(_program(seed, python=True).source for seed in range(32))
        for part in (" if ", "shrunk(", "range(", "[ids[0]", "filled(", "tensor(", "vmap("):
            assert text.count(part) >= 2


def test_the_programs_are_varied():
    programs = [_program(seed) for seed in range(32)]
    text = "".join(program.source for program in programs)
    assert len({program.source for program in programs}) == 32
    for part in (
        "_(",
        "'].T",
        "'].view",
        ".mT",
        "F.conv1d",
        "F.embedding",
        "dedup(",
        "checkpoint(",
    ):
        assert part in text
    assert sum(program.source.count("p['w0']") > 1 for program in programs) >= 8
    assert sum(bool(jacobians(program)[1].any()) for program in programs) >= 28
