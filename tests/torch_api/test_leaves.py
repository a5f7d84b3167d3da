import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

from functx._torch.leaves import (
    at_own_level,
    is_reading_a_list,
    may_require_grad,
    require_grad,
    with_no_key_shut_out,
)
from functx._torch.running import transform_count
from functx._torch.trees import for_each_leaf, torch_pytree
from functx._torch.wrappers import history_since, storage_id


def test_autograd_sees_one_sample_at_a_level_of_its_own():
    def slopes(inputs):
        x, w = inputs
        assert (x.requires_grad, w.requires_grad, transform_count()) == (False, True, 2)
        assert not may_require_grad()
        with pytest.raises(RuntimeError, match="requires_grad_"):
            x.requires_grad_()
        return torch.autograd.grad((require_grad(x) * w).sin().sum(), inputs, create_graph=True)

    x, w = torch.randn(4, 3), torch.randn(3, requires_grad=True)
    got = vmap(lambda x: at_own_level(slopes, [x, w]))(x)
    assert_close(got, [(x * w).cos() * w, (x * w).cos() * x])
    assert got[0].requires_grad


def test_a_list_is_read_with_keys_shut_out():
    class Entry:
        def __float__(self):
            with with_no_key_shut_out():
                assert not is_reading_a_list()
            return float(is_reading_a_list())

    assert torch.Tensor([[Entry()]]) == 1
    assert float(Entry()) == 0


def test_a_graph_tells_when_it_was_made():
    x = torch.ones(3, requires_grad=True)
    early, late = x * 2, x * 3
    assert history_since(x) is history_since(x[1:]) is None
    assert history_since(early[1:]) == history_since(early) < history_since(late)


def test_a_storage_is_known_under_wrappers():
    x = torch.ones(2, 3)
    own = []
    vmap(grad(lambda y: own.append(storage_id(y[1:])) or y.sum()))(x)
    assert own == [storage_id(x)] != [storage_id(x.clone())]
    assert storage_id(x.to_sparse()) is None


def test_dims_spread_over_leaves():
    structure = torch_pytree.tree_structure((0, {"a": [0, 0], "b": 0}))
    assert for_each_leaf((None, {"a": 1, "b": 2}), structure) == [None, 1, 1, 2]
    assert for_each_leaf((0, 0, 0), structure) is None
