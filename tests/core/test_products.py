"""The loop of products."""

import pytest
import torch
from torch.testing import assert_close

from functx._core.products import Chunking, stacked_products, unit_vectors

A = torch.arange(20.0).view(4, 5)


def product(seed):
    return [A @ torch.cat([part.flatten() for part in seed])]


@pytest.mark.parametrize("vectorize", [True, False])
@pytest.mark.parametrize("size", [None, 1, 2, 9])
@pytest.mark.parametrize(("chosen", "columns"), [(None, range(5)), ([3, 0], [0, 4, 1]), ([], [0])])
def test_products_with_unit_vectors_are_columns(chosen, columns, size, vectorize):
    positions = [None, None if chosen is None else torch.tensor(chosen, dtype=torch.int64)]
    seeds, count = unit_vectors([torch.ones(()), torch.ones(2, 2)], positions, shared=True)
    (got,) = stacked_products(product, seeds, count, Chunking(size), vectorize=vectorize)
    assert_close(got, A.T[list(columns)])


def test_no_seeds_give_an_empty_result_of_the_right_shape():
    seeds, count = unit_vectors([torch.ones(5)], [torch.zeros(0, dtype=torch.int64)], shared=True)
    assert stacked_products(product, seeds, count, Chunking())[0].shape == (0, 4)


@pytest.mark.parametrize("size", [None, 2])
def test_only_what_is_kept_is_stored(size):
    def first_two(_, piece):
        return [piece[0][:, :2].flatten()]

    seeds, count = unit_vectors([torch.ones(5)], [None], shared=False)
    (got,) = stacked_products(product, seeds, count, Chunking(size), keep=first_two, length=10)
    assert_close(got, A.T[:, :2].flatten())
