"""Masked Jacobians against `jacrev` and `jacfwd` of the indexed function."""

import torch
from torch.func import jacfwd, jacrev

from functx import masked_jacfwd, masked_jacrev
from tests import nesting


def small(x, w):
    return (w @ x.sin()).tanh().cumsum(0)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def test_rev():
    nesting.assert_lawful(
        lambda x, w, m: masked_jacrev(small, m)(x, w),
        lambda x, w, m: jacrev(lambda x: small(x, w)[..., m])(x),
        randn(3),
        randn(5, 3),
        torch.tensor([4, -2]),
        fullgraph=True,
    )


def test_head():
    def f(x, w):
        return (w @ x.sin()).tanh()

    nesting.assert_lawful(
        lambda x, w, m: masked_jacrev(f, m)(x, w),
        lambda x, w, m: jacrev(lambda x: f(x, w)[..., m])(x),
        randn(3),
        randn(64, 3),
        torch.tensor([4, -2]),
        fullgraph=True,
    )


def test_bool():
    nesting.assert_compiles(
        lambda x, w, m: masked_jacrev(small, m)(x, w),
        lambda x, w, m: jacrev(lambda x: small(x, w)[..., m])(x),
        randn(3),
        randn(5, 3),
        torch.tensor([True, False, True, False, False]),
    )


def test_fwd():
    a = (
        lambda x, w, m: masked_jacfwd(small, m, input_mask=[2, 0])(x, w),
        lambda x, w, m: jacfwd(lambda x: small(x, w)[..., m])(x)[..., [2, 0]],
        randn(3),
        randn(5, 3),
        torch.tensor([4, -2]),
    )
    nesting.assert_nests(*a, depth=2)
    nesting.assert_compiles(*a, fullgraph=True)
