"""A detected pattern holds at every point, or says where it had to give up."""

import re
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacfwd, jacrev, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from functx import hessian_sparsity, jacobian_sparsity, sparse_jacobian
from functx._sparse import setting
from functx._sparse.detection.step import RULES, rule
from functx._torch.running import is_traced
from tests.default_device import assert_no_mode_is_left, here
from tests.sparse.oracles import dense_jacobian, ever_nonzero, point

EYE = torch.eye(4, dtype=torch.bool)
ZEROS = torch.zeros(4, dtype=torch.float64)


def pattern_of(f, *args):
    return here(jacobian_sparsity(f)(*(args or [ZEROS])).to_dense())


def test_zeros_of_the_point_hide_nothing():
    assert jacobian_sparsity(lambda x: x[:-1] * x[1:])(torch.tensor([0.0, 2, 3, 4])).nnz == 6
    assert jacobian_sparsity(lambda u: u * u.roll(1))(torch.zeros(1024)).nnz == 2048


@pytest.mark.parametrize("value", [0.0, -1.0, torch.inf, torch.nan])
def test_the_point_does_not_matter(value):
    def f(x):
        return x.relu().sqrt() * x.roll(1).log() + (ZEROS * x.flip(0)).nan_to_num(1) * x

    assert pattern_of(f, ZEROS + value)[EYE | EYE.roll(-1, 1)].all()


def test_other_arguments_are_fixed():
    index, scale = torch.tensor([3, 3, 0]), torch.tensor([1.0, 0, 2])
    found = pattern_of(lambda x, index, scale: x[index] * scale, ZEROS, index, scale)
    assert found.nonzero().tolist() == [[0, 3], [2, 0]]


torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has dropped it")


@pytest.mark.parametrize("scripted", [False, pytest.param(True, marks=torchscript)])
def test_weights_in_training_are_not_fixed(scripted):
    layer = nn.Linear(4, 4).double()
    layer = torch.jit.script(layer) if scripted else layer
    nn.init.zeros_(layer.weight)
    assert pattern_of(layer).all()
    with torch.no_grad():
        assert pattern_of(layer).all()
    layer.weight.requires_grad_(False)
    assert not pattern_of(layer).any()


@pytest.mark.parametrize("outer", [jacrev, jacfwd])
def test_a_derivative_with_respect_to_a_zero_is_kept(outer):
    def entries(p):
        return sparse_jacobian(lambda x: p * x * x.roll(1))(ZEROS + 2).to_dense()

    assert_close(
        outer(entries)(ZEROS),
        outer(lambda p: jacrev(lambda x: p * x * x.roll(1))(ZEROS + 2))(ZEROS),
    )


@torchscript
@pytest.mark.parametrize("outer", [jacrev, jacfwd])
def test_a_derivative_with_respect_to_a_zero_is_kept_in_torchscript(outer):
    def product(p, x):
        return p * x

    scripted = torch.jit.script(product)
    got = outer(lambda p: sparse_jacobian(lambda x: scripted(p, x))(ZEROS).values)(ZEROS)
    assert_close(got, EYE.double())


@pytest.mark.parametrize("outer", [jacrev, jacfwd])
def test_an_outer_derivative_leaves_other_zeros_fixed(outer):
    def values(x):
        band = torch.eye(4, dtype=x.dtype)
        return sparse_jacobian(lambda x: band @ x.sin())(x).values

    assert outer(values)(ZEROS).shape == (4, 4)


def test_examples_of_a_batch_share_the_union():
    index = torch.tensor([[0, 1], [0, 3]])
    x = point(2, 4)
    matrix = vmap(sparse_jacobian(lambda x, index: x[index] ** 2))(x, index)
    assert matrix.pattern.to_dense().nonzero().tolist() == [[0, 0], [1, 1], [1, 3]]
    assert_close(matrix.to_dense(), vmap(jacrev(lambda x, index: x[index] ** 2))(x, index))


def test_random_masks_are_not_fixed():
    assert_close(pattern_of(lambda x: F.dropout(F.dropout(x, 0.9)) * torch.rand(4).round()), EYE)


@pytest.mark.parametrize("draw", ["exponential_", "uniform_", "normal_", "cauchy_"])
def test_draws_from_a_generator_are_not_fixed(draw):
    def f(x):
        return x * getattr(torch.empty_like(x), draw)(generator=torch.Generator()).floor()

    assert_close(pattern_of(f), EYE)


def test_transforms_inside_f():
    def f(x):
        return vmap(grad(lambda row: row.prod()))(x.view(2, 2)).flatten() + jacfwd(torch.sin)(x)[0]

    found = pattern_of(f)
    assert_close(found, ever_nonzero(dense_jacobian, f, (4,), found))


def test_detection_inside_detection():
    def f(x):
        return sparse_jacobian(lambda x: x**2 * x.roll(1))(x) @ x

    assert_close(pattern_of(f), EYE | EYE.roll(-1, 1))


def test_a_compiled_f_is_watched_as_written():
    f = torch.compile(lambda x: x * x.roll(1), backend="aot_eager")
    f(ZEROS)
    assert_close(pattern_of(f), EYE | EYE.roll(-1, 1))


def test_checkpointing_and_hooks():
    def f(x):
        y = checkpoint(lambda x: x * x.roll(1), x, use_reentrant=False)
        y.register_hook(lambda grad: grad.flip(0))
        return y

    assert_close(pattern_of(f), (EYE | EYE.roll(-1, 1)).flip(0))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_fixed_sparse_matrices(layout):
    dense = point(3, 4).tril()
    matrix = dense.to_sparse(layout=layout)
    for f in (lambda x: matrix @ x.sin(), lambda x: torch.sparse.mm(matrix, x.sin()[:, None])):
        assert_close(pattern_of(f), dense != 0)


@pytest.mark.filterwarnings("ignore:.*counts as dense", "ignore:Sparse invariant checks")
def test_a_sparse_matrix_of_the_inputs_is_covered():
    def f(x):
        matrix = torch.sparse_coo_tensor([[0, 1, 3], [1, 2, 0]], x[:3], (4, 4))
        return x.outer(x).add_(matrix.t()).sum(1)

    assert pattern_of(f)[dense_jacobian(f, point(4)) != 0].all()


def test_parameters_of_a_network():
    model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.Tanh(), nn.Conv1d(2, 2, 2, groups=2)).double()
    x = point(1, 1, 4)

    def f(params):
        return functional_call(model, params, x)

    params = dict(model.named_parameters())
    dense = torch.cat([part.reshape(4, -1) for part in jacrev(f)(params).values()], 1)
    assert_close(pattern_of(f, params), dense != 0)


def test_statistics_are_updated_once():
    norm, twin = (nn.BatchNorm1d(2).double() for _ in range(2))
    x = point(3, 2)
    pattern_of(norm, x)
    twin(x)
    assert_close(norm.state_dict(), twin.state_dict())


def test_a_product_that_only_cancels_is_a_superset():
    found = pattern_of(lambda x: x.view(2, 2).cumprod(1))
    assert found[torch.block_diag(*[torch.ones(2, 2).tril()] * 2).bool()].all()
    assert not found[:2, 2:].any()


def test_torch_s_reentrant_checkpoint_is_refused():
    with pytest.raises(RuntimeError, match="use_reentrant=True"):
        pattern_of(lambda x: checkpoint(torch.sin, x, use_reentrant=True))


def test_an_operator_with_no_rule_is_dense_and_named_until_one_is_added(request):
    library = torch.library.Library("functx_test", "FRAGMENT")
    library.define("reverse(Tensor x) -> Tensor")
    library.impl("reverse", lambda x: x.flip(0), "CompositeExplicitAutograd")
    reverse = torch.ops.functx_test.reverse.default
    torch.library.register_autograd(reverse, lambda _, grad: reverse(grad), lib=library)
    with pytest.warns(UserWarning, match="functx_test::reverse .* no sparsity rule") as caught:
        found = pattern_of(lambda x: torch.cat([reverse(x[:3]), x[3:]]))
    assert_close(found, torch.block_diag(torch.ones(3, 3), torch.ones(1)).bool())
    assert caught[0].filename == __file__
    request.addfinalizer(lambda: RULES.pop("functx_test::reverse"))
    rule("functx_test::reverse")(lambda step, x: step.labels(x).flip(0))
    assert_close(pattern_of(reverse), EYE.flip(0))


def written_where_positive(x):
    y = x.clone()
    y[x > 0] = x.flip(0)[x > 0]
    return y


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda x: x[x > 0].square().sum(), "aten::index "),
        (written_where_positive, "aten::index "),
        (lambda x: x.masked_select(x > 0).sum(), "selects by the input's values"),
        (lambda x: x[(x > 0).nonzero()].sum(), "aten::nonzero"),
        (lambda x: x[x.argmax()], "aten::argmax"),
        (lambda x: x[x.argmax(0, keepdim=True)], "aten::argmax"),
        (lambda x: x.gather(0, x.argmin(0, keepdim=True)), "aten::argmin"),
        (lambda x: x.index_select(0, x.argmax()), "aten::argmax"),
        (lambda x: x.take(x.argmax()), "aten::argmax"),
        (lambda x: x[x.argsort()], "aten::sort"),
        (lambda x: x[x.argsort().tolist()], "aten::sort"),
        (lambda x: x[np.argsort(x.numpy(force=True))], "indexes by the input's values"),
        (lambda x: ZEROS.index_add(0, (x.abs() % 4).long(), x), "indexes by the input's values"),
        (lambda x: ZEROS.masked_scatter(x > 0, x), "aten::gt"),
    ],
)
def test_indexing_by_values_is_dense_and_named(f, name):
    with pytest.warns(UserWarning, match=re.escape(name)):
        assert pattern_of(f).all()


def test_indexing_by_values_spares_the_rest():
    def f(x):
        return torch.cat([x[:2][x[:2].argmax(0, keepdim=True)], x[2:]])

    with pytest.warns(UserWarning, match="argmax"):
        assert pattern_of(f).int().tolist() == [[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]


def test_a_python_branch_is_followed():
    def f(x):
        return x if x.sum() > 0 else x.flip(0)

    assert_close(pattern_of(f, ZEROS + 1), EYE)
    assert_close(pattern_of(f, ZEROS - 1), EYE.flip(0))


def test_cond_is_a_python_branch():
    def f(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y * x.flip(0), (x,))

    torch.compiler.reset()
    assert_close(pattern_of(f, ZEROS + 1), EYE)
    assert_close(pattern_of(f, ZEROS - 1), EYE | EYE.flip(0))


def test_only_torch_s_own_writes_are_run_in_their_pure_form():
    library = torch.library.Library("functx_test", "FRAGMENT")
    library.define("halve(Tensor x) -> Tensor")
    library.define("halve_(Tensor(a!) x) -> Tensor(a!)")
    library.impl("halve", lambda x: 1 / 0, "CompositeExplicitAutograd")
    library.impl("halve_", lambda x: x.mul_(0.5), "CompositeExplicitAutograd")
    assert_close(pattern_of(lambda x: x * torch.ops.functx_test.halve_(x.detach().clone())), EYE)
    with pytest.raises(RuntimeError, match="must match the size"):
        pattern_of(lambda x: x.clone().add_(x[:3]))


def written_by_numpy(x):
    scale = torch.zeros(4, dtype=x.dtype)
    scale.numpy()[:] = x.detach().numpy()
    return x * scale


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * round(x.sum().item()),
        lambda x: x * torch.full((4,), x.sum().item()),
        lambda x: x * torch.tensor(x.tolist()),
        lambda x: x * x.new_tensor(np.sin(x.numpy(force=True))),
        lambda x: x * torch.as_tensor(np.asarray(x.detach().cpu()) * 2),
        lambda x: torch.where(x.sum().item() > ZEROS, x, 0),
        lambda x: x * torch.tensor(list(x.detach())),
        lambda x: x * x.new_tensor(list(x.detach())),
        written_by_numpy,
    ],
)
def test_values_that_left_torch_are_not_fixed(f):
    assert_close(pattern_of(f), EYE)


def function_with(backward):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Square.apply


@pytest.mark.parametrize(
    "backward",
    [
        lambda grad, x: x.new_tensor(2 * grad.numpy(force=True) * x.numpy(force=True)),
        lambda grad, x: grad * x + torch.tensor(grad.tolist()) * x,
        lambda grad, x: torch.stack([2 * g.item() * v for g, v in zip(grad, x, strict=True)]),
        lambda grad, x: torch.ones_like(x),  # as a compiled extension looks from outside
    ],
)
def test_a_backward_that_leaves_torch_is_dense_and_named(backward):
    square = function_with(backward)
    with pytest.warns(UserWarning, match="SquareBackward leaves torch"):
        found = pattern_of(lambda x: torch.cat([square(x[:2]), x[2:]]))
    assert_close(found, torch.block_diag(torch.ones(2, 2), torch.eye(2)).bool())


def test_a_hook_that_leaves_torch_is_dense():
    def f(x):
        y = x * x
        y.register_hook(lambda grad: grad.new_tensor(grad.numpy(force=True)[::-1].copy()))
        return y

    with pytest.warns(UserWarning, match="hook .* leaves torch"):
        assert pattern_of(f).all()


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * x.sum(),
        lambda x: x.softmax(0),
        lambda x: x.sum().expand(len(x)),
        lambda x: x.sort().values,
    ],
)
def test_a_dense_pattern_is_refused_before_it_is_built(f):
    with pytest.raises(ValueError, match=r"too dense .* 90,000,000,000 .* limit is 50,000,000"):
        jacobian_sparsity(f)(torch.zeros(300_000))


def test_a_refusal_says_what_was_taken_as_dense():
    with pytest.raises(ValueError, match=r"too dense.*argmax"):
        jacobian_sparsity(lambda x: x * x[x.argmax()])(torch.zeros(100_000))


def test_unions_near_the_limit_are_taken_in_pieces(monkeypatch):
    def f(x):
        return F.avg_pool1d(F.avg_pool1d(x[None], 20, 1), 20, 1)

    wanted = pattern_of(f, point(100))
    monkeypatch.setattr(setting, "MAX_ENTRIES", 4000)
    assert_close(pattern_of(f, point(100)), wanted)
    monkeypatch.setattr(setting, "MAX_ENTRIES", int(wanted.sum()) - 1)
    with pytest.raises(ValueError, match="too dense"):
        pattern_of(f, point(100))


def test_the_dense_matrix_is_never_built():
    size = 300_000  # whose square does not fit in memory
    found = jacobian_sparsity(lambda x: torch.cat([x.sin(), x.square().sum()[None]]))(point(size))
    assert (found.nnz, found.num_colors) == (2 * size, 2)


def test_linear_and_constant_functions():
    assert hessian_sparsity(lambda x: (3 * x).sum() + x.abs().sum())(ZEROS).nnz == 0
    assert hessian_sparsity(lambda x: torch.ones(()))(ZEROS).nnz == 0
    assert pattern_of(lambda x: torch.ones(3)).shape == (3, 4)


def test_nothing_is_left_behind():
    square = function_with(lambda grad, x: x.new_tensor(grad.numpy(force=True)))
    outer = square(point(4).requires_grad_())
    state = torch.get_rng_state()
    pattern_of(lambda x: x * outer)
    with pytest.raises(ZeroDivisionError):
        pattern_of(lambda x: x * (1 / 0))
    assert not is_traced()
    assert_no_mode_is_left()
    assert_close(torch.get_rng_state(), state)
    with warnings.catch_warnings(action="error"):
        outer.sum().backward()  # Its graph was not freed.


def test_meta_tensors_are_refused():
    with pytest.raises(ValueError, match="meta device; pass one as pattern"):
        pattern_of(torch.sin, ZEROS.to("meta"))


@pytest.mark.parametrize(
    "factor",
    [
        lambda x: torch.linspace(x[0], x[1], 4),
        lambda x: torch.linspace(0, x[1], 4) + torch.logspace(x[0], x[1], 4) - 1,
        lambda x: float(x[0] > 0),
        lambda x: int(x[0] > 0),
        lambda x: (x[0] > 0).item(),
    ],
)
def test_a_factor_that_is_zero_only_at_this_point_hides_nothing(factor):
    assert pattern_of(lambda x: x * factor(x.detach())).equal(EYE)
