"""`Sparsity`: what it accepts, what it tells, and how it is stored."""

import copy
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

from functx import SparseMatrix, Sparsity, hessian_sparsity, sparse_hessian, sparse_jacobian
from functx._sparse import coloring

MASK = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 1, 0]]).bool()
STORED = Path(__file__).parents[1] / "stored" / "sparsity_1.pickle"


def arrowhead(x):
    return (x[0] * x**2).sum()


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
@pytest.mark.parametrize(
    "convert",
    [
        torch.clone,
        torch.Tensor.numpy,
        torch.Tensor.tolist,
        torch.Tensor.to_sparse,
        Sparsity,
        lambda mask: mask.T.contiguous().T,
        lambda mask: mask.float().to_sparse_csr(),
        lambda mask: mask.float().to_sparse_csc(),
        lambda mask: scipy.sparse.csc_matrix(mask.numpy()),
        lambda mask: scipy.sparse.lil_array(mask.numpy()),
        lambda mask: Sparsity(mask).to_scipy(),
    ],
)
def test_forms_of_a_pattern(convert):
    pattern = Sparsity(convert(MASK))
    assert (pattern.shape, pattern.nnz, pattern.num_colors) == ((3, 4), 4, 2)
    assert_close(pattern.to_dense(), MASK)


def test_stored_zeros_count_and_repeats_merge():
    values, rows, columns = [0.0, 1, -1], [0, 1, 1], [1, 0, 0]
    unsorted = scipy.sparse.csr_array((values, [1, 0, 0], [0, 1, 3]), (2, 2))
    for pattern in (
        unsorted,
        scipy.sparse.coo_array((values, (rows, columns))),
        torch.sparse_coo_tensor([rows, columns], values, check_invariants=True),
    ):
        assert Sparsity(pattern).to_dense().tolist() == [[False, True], [True, False]]
    assert unsorted.nnz == 3


def test_every_stored_entry_of_a_diagonal_counts():
    matrix = scipy.sparse.dia_array(([[1.0, 0, 2, 0], [9, 0, 3, 4]], [0, 1]), (4, 4))
    assert_close(Sparsity(matrix).to_dense(), torch.ones(4, 4).triu().tril(1).bool())
    assert matrix.count_nonzero() == 4


def test_bad_patterns():
    with pytest.raises(TypeError, match=r"pattern must be .*float32.*pattern != 0"):
        Sparsity(MASK.float())
    with pytest.raises(TypeError, match="pattern must be a tensor"):
        Sparsity("diagonal")
    with pytest.raises(ValueError, match=r"pattern must be 2-D.*\(1, 3, 4\)"):
        Sparsity(MASK[None])
    with pytest.raises(ValueError, match="sparse in both dims"):
        Sparsity(MASK.to_sparse(1))
    with pytest.raises(ValueError, match=r"too dense.*limit is 50,000,000"):
        Sparsity(torch.tensor(True).expand(8000, 8000))


def test_a_dense_copy_too_large_for_memory_is_refused():
    pattern = Sparsity(scipy.sparse.eye_array(3_000_000))
    with pytest.raises(ValueError, match=r"would take 8,381\.9 GiB.*keep it sparse"):
        pattern.to_dense()


def test_entries_come_with_their_colours():
    rows, columns, colors = Sparsity(MASK)._entries()
    assert_close(torch.stack([rows, columns], 1), MASK.nonzero())
    assert_close(colors, torch.tensor([0, 0, 1, 1]))
    rows, columns, colors = hessian_sparsity(arrowhead)(torch.zeros(5))._entries()
    assert_close(colors, ((rows != 0) & (columns != 0)).long())


def test_equality_is_by_entries():
    assert len({Sparsity(MASK), Sparsity(MASK.numpy()), Sparsity(MASK.flip(1))}) == 2


def test_a_pattern_outlives_the_transform_or_mode_that_made_it():
    made = []
    vmap(grad(lambda x, mask: made.append(Sparsity(mask)) or x.sum()))(
        torch.ones(2), torch.stack([MASK, MASK.flip(0)])
    )
    with torch.inference_mode():
        made.append(Sparsity(MASK | MASK.flip(0)))
    for pattern in made:
        assert_close(pickle.loads(pickle.dumps(pattern)).to_dense(), MASK | MASK.flip(0))
        x = torch.ones(4, requires_grad=True)
        sparse_jacobian(lambda x: MASK.float() @ x**2, pattern)(x).values.sum().backward()
        assert_close(x.grad, 2.0 * MASK.sum(0))


@pytest.mark.parametrize("mask", [MASK, MASK.T, MASK[:0], MASK[:, :0], MASK & False])
def test_pickling_keeps_the_colouring(mask, monkeypatch):
    pattern = Sparsity(mask)
    stored = pickle.dumps(pattern)
    monkeypatch.delattr(coloring, "color")
    for twin in (pickle.loads(stored), copy.deepcopy(pattern)):
        assert (twin, twin.num_colors) == (pattern, pattern.num_colors)
        assert_close(twin._entries(), pattern._entries())


def test_a_pattern_is_coloured_only_when_that_is_needed(monkeypatch):
    monkeypatch.delattr(coloring, "color")
    matrix = SparseMatrix(torch.ones(4), Sparsity(MASK))
    assert (matrix @ matrix.T).add_diagonal(1.0).solve(torch.ones(3)).shape == (3,)


def test_colouring_breaks_no_graph():
    def both(x, pattern):
        gradient = sparse_jacobian(lambda x: 3 * x**2, pattern, check=False)(x)
        return gradient.values, sparse_hessian(lambda x: (x**3).sum(), pattern, check=False)(
            x
        ).values

    torch.compiler.reset()
    graphs, x = [], torch.arange(1.0, 4)
    compiled = torch.compile(both, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for shift in (1, 2):
        mask = (torch.eye(3) + torch.eye(3).roll(shift, 0)).bool()
        assert_close(compiled(x, Sparsity(mask)), [(6 * x).diag()[mask]] * 2)
    assert len(graphs) == 1


def test_a_pickle_names_no_class_but_its_own():
    stored = pickle.dumps(Sparsity(MASK), protocol=3)
    names = [name for op, name, _ in pickletools.genops(stored) if op.name == "GLOBAL"]
    assert names == ["functx._sparse.pattern Sparsity"]


def test_format_1_still_opens():
    """The file is never rewritten: a new format gets a new file beside it."""
    columns, star = pickle.loads(STORED.read_bytes())
    x = torch.arange(1.0, 6)
    assert (columns.num_colors, star.num_colors) == (2, 2)
    assert_close(sparse_hessian(arrowhead, star)(x).to_dense(), torch.func.hessian(arrowhead)(x))
    matrix = sparse_jacobian(lambda x: x[0] * x[1:], columns)(x)
    assert matrix.values.tolist() == [2, 1, 3, 1, 4, 1, 5, 1]


def test_a_newer_format_is_refused():
    state = Sparsity(MASK).__getstate__() | {"format": 2}
    with pytest.raises(ValueError, match=r"format 2.*upgrade functx"):
        Sparsity.__new__(Sparsity).__setstate__(state)


@pytest.mark.parametrize("package", ["numpy", "scipy.sparse", "rustworkx"])
def test_a_missing_package_is_named(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"need {package[:5]}.*`sparse` extra"):
        sparse_jacobian(torch.sin)(torch.ones(2))


def test_the_extra_is_needed_only_to_find_and_colour():
    script = f"""
import pickle, sys
sys.modules.update(numpy=None, scipy=None, rustworkx=None)
import torch
from functx import sparse_jacobian
pattern, _ = pickle.loads({STORED.read_bytes()!r})
print(sparse_jacobian(lambda x: x[0] * x[1:], pattern)(torch.ones(5)).values.sum().item())
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=root)
    assert done.stdout == "8.0\n", done.stderr


def test_the_argument_is_copied():
    mask, matrix = MASK.clone(), scipy.sparse.csr_array(MASK.numpy().astype(np.int64))
    patterns = Sparsity(mask), Sparsity(matrix)
    mask[:], matrix.indices[:] = False, 0
    assert patterns == (Sparsity(MASK),) * 2
