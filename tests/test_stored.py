"""What a released functx stored still opens. The files were made by commit c6d5db7, format 1."""

import pickle
from pathlib import Path

import torch
from torch import nn
from torch.testing import assert_close

from functx import Dedup, SparseMatrix

STORED = Path(__file__).parent / "stored"
X = torch.tensor([[1.0, 2.0], [0.0, 1.0], [1.0, 2.0]])
Y = X @ torch.arange(6.0).view(3, 2).T + torch.tensor([1.0, -1.0, 0.5])


def load(name):
    return pickle.loads((STORED / name).read_bytes())


def test_pickled_dedup_keeps_its_module_and_options():
    module, rows = load("dedup_1.pickle"), []
    assert type(module) is Dedup
    assert (module.dim, module.allow_random, module.check) == (0, False, True)
    module.f.register_forward_hook(lambda _, args, y: rows.append(len(y)))
    assert_close(module(X), Y)
    assert 2 in rows


def test_dedup_state_dict_loads():
    module = Dedup(nn.Linear(2, 3), dim=0)
    module.load_state_dict(torch.load(STORED / "dedup_state_1.pt"))
    assert_close(module(X), Y)


def test_pickled_sparse_matrix_keeps_its_values_and_pattern():
    matrix = load("sparse_matrix_1.pickle")
    dense = torch.tensor([[2.0, 1, 0, 0], [0, 3, 2, 0], [0, 0, 4, 3]])
    assert type(matrix) is SparseMatrix
    assert matrix.pattern.nnz == 6
    assert_close(matrix.to_dense(), dense)
    assert_close(matrix @ torch.ones(4), dense.sum(1))
