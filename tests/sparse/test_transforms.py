"""`sparse_jacobian` and `sparse_hessian`: arguments, products, and the check."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.autograd.function import once_differentiable
from torch.func import functionalize, grad, hessian, jacrev, linearize, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from functx import (
    hessian_sparsity,
    jacobian_sparsity,
    ravel_pytree,
    sparse_hessian,
    sparse_jacobian,
    transformable,
)
from functx._torch.wrappers import is_batched, whole_batch
from tests.default_device import here
from tests.paths import slow_paths
from tests.sparse.oracles import dense_hessian, dense_jacobian, point

EYE = torch.eye(6, dtype=torch.bool)
TRANSFORMS = [jacobian_sparsity, hessian_sparsity, sparse_jacobian, sparse_hessian]


def chain(x):
    """A banded Jacobian."""
    return x.sin() * x.roll(1)


def fit(x):
    return x.sin() * x[0]


def arrowhead(x):
    return fit(x).sum()


KINDS = [
    (chain, sparse_jacobian, jacrev),
    (fit, sparse_jacobian, jacrev),
    (arrowhead, sparse_hessian, hessian),
]


def counting(f):
    """`f`, and a list that gains the number of products in each batch that passes through it."""
    sizes = []

    class Counted(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda ctx, inputs, output: None)

        @staticmethod
        def backward(ctx, cotangent):
            if is_batched(cotangent):
                sizes.append(len(whole_batch(cotangent)))
                return cotangent
            return Counted.apply(cotangent) if f is fit else cotangent

    return lambda x: f(Counted.apply(x)), sizes


@pytest.mark.parametrize(("f", "sparse", "dense"), KINDS)
@pytest.mark.parametrize(
    ("options", "wanted"),
    [({}, [3]), ({"check": False}, [2]), ({"chunk_size": 2}, [2, 1]), ({"chunk_size": 1}, [1] * 3)],
)
def test_one_product_per_colour(f, sparse, dense, options, wanted):
    x, (counted, batches) = point(20), counting(f)
    assert_close(sparse(counted, **options)(x).to_dense(), dense(f)(x))
    assert batches == wanted


def test_many_colours_are_chunked_unasked():
    """A dense block of 40 rows among a million takes 40 products of that length."""
    x = point(2**20)
    counted, batches = counting(lambda x: x[:40].softmax(0))
    block = torch.ones(40, 40).to_sparse().indices()
    pattern = torch.sparse_coo_tensor(block, block[0], (40, 2**20), check_invariants=True)
    got = sparse_jacobian(counted, pattern, check=False)(x).values.view(40, 40)
    assert_close(got, jacrev(lambda x: x.softmax(0))(x[:40]))
    assert batches == [16, 16, 8]


@pytest.mark.parametrize(("f", "sparse", "dense"), KINDS)
def test_aux_may_hold_anything(f, sparse, dense):
    x = point(6)
    _, aux = sparse(lambda x: (f(x), {"n": 3, "name": "a", "x": x + 1}), has_aux=True)(x)
    assert (aux["n"], aux["name"]) == (3, "a")
    assert_close(aux["x"], x + 1)


@pytest.mark.parametrize(("f", "sparse", "dense"), KINDS)
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_an_error_in_the_backward_pass_is_not_retried(f, sparse, dense, error):
    calls = []

    def fail(_):
        calls.append(1)
        raise error("no room")

    x = point(6)
    with pytest.raises(error, match="no room"):
        sparse(lambda x: x.register_hook(fail) and f(x), dense(f)(x) != 0)(x)
    assert calls == [1]


def test_the_check_does_not_advise_skipping_it():
    with pytest.raises(ValueError, match=r"detect it again for these arguments$"):
        sparse_hessian(lambda x: x.sum() ** 2, EYE)(point(6))


def test_trees_in_and_out():
    def f(tree, label, z, *, power):
        return {"z": (z * tree["b"], None), "a": tree["a"][0] ** power}, {"mean": z.mean()}

    tree, z = {"b": point(3), "a": [point(2, 2), point()]}, point(3)
    matrix, aux = sparse_jacobian(f, argnums=(-1, 0), has_aux=True)(tree, "text", z, power=3)
    x, restore = ravel_pytree((z, tree))

    def flat(x):
        z, tree = restore(x)
        return ravel_pytree(f(tree, "text", z, power=3)[0])[0]

    assert_close(matrix.to_dense(), jacrev(flat)(x))
    assert_close(aux, {"mean": z.mean()})
    assert matrix.pattern.nnz == 10


def test_hessian_of_a_tree_with_aux():
    def f(scale, tree):
        return (scale * tree["b"] * tree["a"] ** 2).sum(), tree["a"] + 1

    tree = {"b": point(3), "a": point(3)}
    matrix, aux = sparse_hessian(f, argnums=1, has_aux=True)(2.0, tree)
    x, restore = ravel_pytree(tree)
    assert_close(matrix.to_dense(), hessian(lambda x: f(2.0, restore(x))[0])(x))
    assert_close(aux, tree["a"] + 1)


@pytest.mark.parametrize(("f", "sparse", "dense"), KINDS)
def test_arrays_and_mixed_types(f, sparse, dense):
    x = point(6)
    assert_close(sparse(f)(x.numpy(force=True)).to_dense(), dense(f)(x))
    narrow = sparse(lambda x: f(x.double()))(x.float())
    assert_close(narrow.to_dense(), dense(f)(x).float())
    mixed = sparse(lambda a, b: f(torch.cat([a, b])), argnums=(0, 1))(x[:2].float(), x[2:])
    assert_close(mixed.to_dense(), dense(f)(x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("f", "size", "shape"),
    [
        (torch.sin, 0, (0, 0)),
        (torch.sum, 0, (1, 0)),
        (lambda x: x[:0], 3, (0, 3)),
        (torch.sign, 3, (3, 3)),
    ],
)
def test_empty_matrices(f, size, shape):
    matrix = sparse_jacobian(f)(point(size))
    assert (matrix.pattern.nnz, matrix.pattern.num_colors) == (0, 0)
    assert_close(matrix.to_dense(), torch.zeros(shape).double())


def test_any_superset_will_do():
    x = point(6)
    wanted = hessian(arrowhead)(x)
    lopsided = (wanted != 0) | EYE.roll(1, 0)
    for pattern in (lopsided, EYE | True, jacobian_sparsity(grad(arrowhead))(x)):
        assert_close(sparse_hessian(arrowhead, pattern)(x).to_dense(), wanted)


def test_a_star_colouring_is_not_used_for_a_jacobian():
    x = point(6)
    pattern = hessian_sparsity(arrowhead)(x)

    def f(x):
        return (here(pattern.to_dense()) * torch.arange(36.0).view(6, 6)).double() @ x

    assert_close(sparse_jacobian(f, pattern)(x).to_dense(), jacrev(f)(x))


@pytest.mark.parametrize("decorate", [once_differentiable, torch.no_grad()])
def test_columns_give_way_where_backward_is_not_differentiable(decorate):
    class Double(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(decorate(lambda ctx, grad: 2 * grad))

    x = point(6)
    for check in (False, True):
        matrix = sparse_jacobian(lambda x: fit(Double.apply(x)) + x, check=check)(x)
        assert_close(matrix.to_dense(), jacrev(lambda x: fit(2 * x) + x)(x))


def test_columns_give_way_where_there_is_no_second_derivative():
    class Slope(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    class Double(Slope):
        backward = staticmethod(lambda ctx, grad: Slope.apply(grad))

    def f(x):
        return Double.apply(fit(x))

    x = point(6)
    with slow_paths() as messages:
        assert_close(sparse_jacobian(f, EYE | EYE[0])(x).to_dense(), dense_jacobian(f, x))
    assert "takes rows" in messages[-1]


def test_columns_respect_no_grad_as_jacrev_does():
    def f(x):
        with torch.no_grad():
            scale = x.sum()
        return fit(x) * scale

    x = point(6)
    assert_close(sparse_jacobian(f)(x).to_dense(), jacrev(f)(x))


@pytest.mark.parametrize(("f", "sparse", "dense"), KINDS)
def test_functionalize_and_linearize(f, sparse, dense):
    x, v = point(6), point(6)
    for pattern in (dense(f)(x) != 0, None):

        def g(x, pattern=pattern):
            return sparse(f, pattern)(x).to_dense()

        assert_close(functionalize(g)(x), dense(f)(x))
        with pytest.warns(UserWarning, match="get_attr Node"):  # from linearize itself
            assert_close(linearize(g, x)[1](v), jacrev(dense(f))(x) @ v)


@pytest.mark.parametrize(("f", "sparse", "dense"), KINDS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_each_missing_entry_is_caught(f, sparse, dense, dtype):
    x = torch.linspace(0.3, 1.2, 6, dtype=dtype)
    full = dense(f)(x) != 0
    for row, column in full.nonzero():
        pattern = full.clone()
        pattern[row, column] = False
        if sparse is sparse_hessian:
            pattern[column, row] = False
        with pytest.raises(ValueError, match=f"misses an entry in (row|column) ({row}|{column});"):
            sparse(f, pattern)(x)
        assert sparse(f, pattern, check=False)(x).values.shape == (pattern.sum(),)


def test_a_missing_entry_is_caught_under_transforms():
    checked = sparse_jacobian(lambda x: x * x.roll(1).relu(), EYE)
    batch = torch.stack([-torch.ones(6), torch.ones(6)])
    assert checked(batch[0]).values.shape == (6,)
    compiled = torch.compile(lambda x: checked(x[1]).values, backend="aot_eager", fullgraph=True)
    for run in (vmap(checked), vmap(grad(lambda x: checked(x).values.sum())), compiled):
        with pytest.raises(ValueError, match="pattern misses an entry in column"):
            run(batch)


@pytest.mark.parametrize("pattern", [EYE & False, EYE.flip(0), EYE & (torch.arange(6) > 0)])
def test_missing_lines_are_caught(pattern):
    with pytest.raises(ValueError, match="misses an entry"):
        sparse_jacobian(torch.exp, pattern)(point(6))


def test_a_huge_or_infinite_entry_hides_no_missing_one():
    for first in (1e9, torch.inf):
        scale = torch.tensor([first, 1, 1, 1, 1, 1])
        with pytest.raises(ValueError, match="misses an entry in column 4"):
            sparse_jacobian(lambda x, s: s * x + EYE[3] * x[4], EYE)(torch.ones(6), scale)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: (chain(x) * 1e4 + x.roll(2)) - chain(x) * 1e4,
        lambda x: chain(x.bfloat16()).to(x.dtype),
        lambda x: x.view(-1, 4).softmax(1).sum(1),
        lambda x: (x * x.roll(1)).sqrt() / x.relu(),
        lambda x: fit(x) * 1e-7,
    ],
)
def test_a_right_pattern_is_never_refused(f, dtype):
    x = point(40).to(dtype)
    assert sparse_jacobian(f)(x).values.dtype == dtype
    assert sparse_hessian(lambda x: (f(x) * f(x).roll(1)).sum())(x).values.dtype == dtype


def test_rounding_outside_the_pattern_passes():
    def shifted(x):
        return torch.fft.ifft(torch.fft.fft(x) * torch.fft.fft(torch.eye(64)[1])).real[::2]

    pattern = torch.eye(64).roll(-1, 1)[::2]
    assert_close(sparse_jacobian(shifted, pattern.bool())(torch.randn(64)).to_dense(), pattern)


def test_infinite_entries():
    values = sparse_jacobian(torch.sqrt)(torch.tensor([0.0, 4, -1])).values
    assert_close(values, torch.tensor([torch.inf, 0.25, torch.nan]), equal_nan=True)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_bad_arguments(transform):
    x = point(6)
    with pytest.raises(TypeError, match=f"{transform.__name__} takes a function"):
        transform(x)
    with pytest.raises(IndexError, match="argnums holds 1, which is out of range"):
        transform(arrowhead, argnums=1)(x)
    with pytest.raises(ValueError, match="names argument 0 twice"):
        transform(arrowhead, argnums=(0, -1))(x)
    with pytest.raises(ValueError, match="argnums is empty"):
        transform(arrowhead, argnums=())
    with pytest.raises(TypeError, match="leaf 'n' of argument 0 must be real floating point"):
        transform(arrowhead)({"x": x, "n": np.arange(2)})
    with pytest.raises(TypeError, match=r"the output of f must be real.*view_as_real"):
        transform(lambda x: x.sum() * 1j)(x)
    with pytest.raises(ValueError, match="the output of f must hold at least one tensor"):
        transform(lambda x: None)(x)


@pytest.mark.parametrize(("f", "sparse", "dense"), KINDS)
def test_bad_options(f, sparse, dense):
    with pytest.raises(ValueError, match=r"pattern has shape \(6, 6\), but .* \(5, 5\)"):
        vmap(sparse(f, EYE))(point(2, 5))
    with pytest.raises(TypeError, match="write argnums=1"):
        sparse(f, 1)
    with pytest.raises(ValueError, match="chunk_size must be at least 1"):
        sparse(f, chunk_size=0)
    with pytest.raises(TypeError, match=r"must return a pair \(output, aux\)"):
        sparse(f, has_aux=True)(point(2))


@pytest.mark.parametrize("transform", [jacobian_sparsity, sparse_jacobian])
def test_positions_in_the_memory_of_a_slice_are_refused(transform):
    x = point(20)[5:15]
    with pytest.raises(ValueError, match="as_strided on an argument that is a slice"):
        transform(lambda x: x.as_strided((2, 2), (1, 2), 6))(x)
    with pytest.raises(ValueError, match="as_strided on an argument that is a slice"):
        transform(lambda x: x.as_strided((2,), (2,)))(x[::2])
    for f in (
        lambda x: x[1:].as_strided((2, 2), (1, 2)),
        lambda x: x.as_strided((2, 2), (1, 2), x.storage_offset() + 1),
        lambda x: x.sin().as_strided((2, 2), (1, 2), 1),
    ):
        assert transform(f)(x).to_dense().nonzero()[:, 1].tolist() == [1, 3, 2, 4]


def test_operators_that_torch_gets_wrong_are_mended():
    x, centres = point(4, 2), point(5, 2)

    def f(x):
        return torch.cdist(x, centres)

    assert_close(sparse_jacobian(f)(x).to_dense(), dense_jacobian(f, x))


def test_f_is_made_transformable():
    """torch's fused attention has no second derivative."""

    def f(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x).sin().sum()

    x = point(2, 1, 2, 2)
    matrix = sparse_hessian(f)(x)
    assert matrix.pattern.nnz == 32
    assert_close(matrix.to_dense(), dense_hessian(transformable(f), x))


@pytest.mark.parametrize("sparse", [sparse_jacobian, sparse_hessian])
def test_torch_s_checkpoint_is_named(sparse):
    def f(x):
        return checkpoint(torch.sin, x, use_reentrant=False).sum()

    with pytest.raises(RuntimeError, match=r"functx\.checkpoint"):
        sparse(f)(point(3))


def test_a_chunk_that_cannot_fit_is_refused():
    size = 2**19
    row = torch.stack([torch.zeros(size).long(), torch.arange(size)])
    arrow = torch.cat([row, row.flip(0)], 1)
    pattern = torch.sparse_coo_tensor(arrow, arrow[0], check_invariants=True)
    with pytest.raises(ValueError, match=r"products of one chunk would take .* smaller chunk_size"):
        sparse_jacobian(lambda x: x.cumprod(0), pattern, chunk_size=10**12)(torch.ones(size))


def test_the_first_detection_may_run_inside_a_transform():
    program = """
import torch, functx
values = torch.func.functionalize(lambda x: functx.sparse_jacobian(torch.exp)(x).values)
assert values(torch.zeros(2)).tolist() == [1, 1]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_hessian_needs_one_number():
    with pytest.raises(ValueError, match="one number to have a Hessian, got 6"):
        sparse_hessian(chain)(point(6))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_f_keeps_its_name_and_its_input(transform):
    assert (transform(chain).__name__, transform(chain).__doc__) == ("chain", chain.__doc__)
    x = torch.ones(3)
    transform(lambda x: x.mul_(2).square().sum())(x)
    assert_close(x, torch.ones(3))
    assert not x.requires_grad


def test_a_backward_pass_that_masks_a_nan_gives_the_values_of_jacrev():
    def f(x):
        return torch.cat([x.view(3, 2).std(1), x * x[0]])

    x = torch.tensor([1.0, 0, 0, 0, 2, 3])
    assert jacobian_sparsity(f)(x)._plan_for("jacobian").kind == "columns"
    assert_close(sparse_jacobian(f)(x).to_dense(), jacrev(f)(x))
