"""`checkpoint` inside functx's other transforms, and those inside it."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, hessian, jacrev
from torch.testing import assert_close

import functx
from functx import checkpoint
from tests.checkpoint.models import Stack, double
from tests.checkpoint.test_checkpoint import backward, total


def network(wrap):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh()]
    return Stack(wrap, nn.Sequential(*layers), nn.Linear(4, 40)).double()


def chain(wrap):
    weights = torch.arange(1.0, 4).double()
    return lambda x: wrap(lambda x: (x[1:] * x[:-1] * weights).sin())(x.flatten()[:4]) ** 2


def per_sample(transform, **options):
    def job(wrap, x):
        model = network(wrap)
        params = {name: 2 * p.detach() for name, p in model.named_parameters()}

        def loss(params, x):
            return functional_call(model, params, (x,)).sin().sum()

        return transform(loss, **options)(params, x)

    return job


def cube_root(wrap):
    def f(a):
        residual = wrap(lambda x: x**3 - a.exp())
        return functx.custom_root(residual, lambda _: (a.detach() / 3).exp())(torch.ones_like(a))

    return f


def repeated(x):
    return torch.cat([x, x, x[:1]])


AROUND = {
    "masked_jacrev": lambda wrap, x: functx.masked_jacrev(network(wrap), [3, 7])(x[0]),
    "masked_jacfwd": lambda wrap, x: functx.masked_jacfwd(network(wrap), [3, 7])(x[0]),
    "masked twice": lambda wrap, x: jacrev(functx.masked_jacrev(network(wrap), [3]))(x[0]),
    "sparse_jacobian": lambda wrap, x: functx.sparse_jacobian(chain(wrap))(x).to_dense(),
    "sparse_hessian": lambda wrap, x: functx.sparse_hessian(total(chain(wrap)))(x).to_dense(),
    "sparsity": lambda wrap, x: functx.jacobian_sparsity(chain(wrap))(x).nnz,
    "dedup": lambda wrap, x: hessian(total(functx.dedup(wrap(torch.sin))))(repeated(x)),
    "dedup of rows": lambda wrap, x: backward(total(functx.dedup(network(wrap), dim=0)))(
        repeated(x)
    ),
    "dedup of rows, grad": lambda wrap, x: grad(total(functx.dedup(network(wrap), dim=0)))(
        repeated(x)
    ),
    "patchwise": lambda wrap, x: grad(total(functx.patchwise(wrap(torch.sin), 1, 2)))(x),
    "per_sample_jacrev": per_sample(functx.per_sample_jacrev),
    "per_sample_norms": per_sample(functx.per_sample_norms, chunk_size=2),
    "ntk": per_sample(functx.ntk),
    "clipped_grad": per_sample(functx.clipped_grad, max_norm=0.5),
    "custom_root": lambda wrap, x: hessian(total(cube_root(wrap)))(x[0]),
}


@pytest.mark.parametrize("job", AROUND.values(), ids=AROUND)
def test_inside_a_transform(job):
    x = double(3, 4)
    assert_close(job(checkpoint, x), job(lambda f: f, x))


JACOBIANS = {
    "masked": lambda f: functx.masked_jacrev(f, [0, 2]),
    "masked, in chunks": lambda f: functx.masked_jacrev(f, [0, 2], chunk_size=1),
    "sparse": lambda f: lambda x: functx.sparse_jacobian(f)(x).values,
}


@pytest.mark.parametrize("jacobian", JACOBIANS.values(), ids=JACOBIANS)
def test_inside_a_transform_inside_grad(jacobian):
    x = double(4)
    assert_close(*[grad(total(jacobian(chain(wrap))))(x) for wrap in (checkpoint, lambda f: f)])


def sparse_solve(x):
    matrix = functx.sparse_jacobian(torch.exp, functx.Sparsity(torch.eye(4).bool()))(x[0])
    return matrix.solve(x[1])


MODEL = network(lambda f: f)
INSIDE = {
    "masked_jacrev": lambda x: functx.masked_jacrev(MODEL, [3, 7])(x[0]),
    "masked_jacfwd": lambda x: functx.masked_jacfwd(MODEL, [3, 7])(x[0]),
    "detection": lambda x: AROUND["sparse_hessian"](lambda f: f, x),
    "sparse solve": sparse_solve,
    "dedup": lambda x: functx.dedup(MODEL, dim=0)(repeated(x)),
    "patchwise": functx.patchwise(torch.sin, 1, 2),
}


@pytest.mark.parametrize("gradient", [backward, grad, jacrev])
@pytest.mark.parametrize("f", INSIDE.values(), ids=INSIDE)
def test_around_a_transform(gradient, f):
    x = double(3, 4)
    assert_close(gradient(total(checkpoint(f)))(x), gradient(total(f))(x))


@pytest.mark.parametrize("gradient", [backward, grad])
def test_around_a_pattern_s_first_and_second_use(gradient):
    jacobian = functx.sparse_jacobian(torch.exp, functx.Sparsity(torch.eye(4).bool()))
    x = double(4)
    for _ in range(2):
        got = gradient(total(checkpoint(lambda x: jacobian(x).values)))(x)
        assert_close(got, 2 * (2 * x).exp())


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_per_sample_with_dropout_and_branches(randomness):
    def job(wrap):
        def block(w, x):
            y = nn.functional.dropout(w * x).sin()
            return y if randomness == "same" or x.sum() > 0 else y * y

        def loss(w, x):
            return wrap(block)(w, x).exp().sum()

        torch.manual_seed(0)
        return functx.per_sample_jacrev(loss, randomness=randomness)(double(9), double(6, 9))

    assert_close(job(checkpoint), job(lambda f: f))


@pytest.mark.filterwarnings("ignore:.*one at a time")
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_per_sample_with_state(in_a_loop):
    def job(wrap):
        torch.manual_seed(0)
        block = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        model = Stack(wrap, block, block).double()
        params = {name: p.detach().exp() for name, p in model.named_parameters()}

        def loss(params, x):
            scale = x[0].item() if in_a_loop else x[0]
            return scale * functional_call(model, params, (x,)).sin().sum()

        jacobian = functx.per_sample_jacrev(loss, chunk_size=2)(params, double(3, 4))
        return jacobian, dict(model.named_buffers())

    assert_close(job(checkpoint), job(lambda f: f))


@pytest.mark.filterwarnings("ignore:.*one at a time")
@pytest.mark.parametrize("inside", [lambda f: f, functx.transformable])
def test_per_sample_in_a_loop_through_a_mended_operator(inside):
    def job(wrap):
        model = network(lambda f: wrap(inside(f)))

        def loss(params, x):
            return x[0].item() * functional_call(model, params, (x,)).sin().sum()

        return functx.per_sample_norms(loss)(functx.params_of(model), double(3, 4))

    assert_close(job(checkpoint), job(lambda f: f))


@pytest.mark.parametrize("name", ["masked_jacrev", "sparse_jacobian", "sparse_hessian"])
def test_torch_s_checkpoint_is_answered_with_this_one(name):
    def wrap(f):
        return lambda x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=False)

    with pytest.raises(RuntimeError, match=r"functx\.checkpoint"):
        AROUND[name](wrap, double(3, 4))
