"""What the three refuse, and that they leave the user's tensors as they were."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import functx
from functx import cond, scan, while_loop
from tests.control.plain import double, either_vmap

XS = double([-1, 2], [3, 4])


@pytest.mark.parametrize(
    "pred", [True, 2, np.True_, np.ones(1), torch.ones(1, 1), torch.tensor(-3)]
)
def test_any_one_element_is_a_predicate(pred):
    assert cond(pred, lambda a, b: a + b, lambda a, b: 1 / 0, ["a", "b"]) == "ab"


@pytest.mark.parametrize("around", [lambda f: f, torch.vmap, functx.vmap])
def test_a_predicate_of_several_elements(around):
    with pytest.raises(ValueError, match=r"pred must have one element, got shape \(2,.*\.any\(\)"):
        around(lambda x: cond(x > 0, torch.sin, torch.cos, (x,)))(XS)
    with pytest.raises(ValueError, match="the result of cond_fn must have one element"):
        around(lambda x: while_loop(lambda x: x > 0, lambda x: (x - 1,), (x,)))(XS)


def pair(carry, x):
    return carry, x


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: cond(None, int, int), TypeError, "pred must be a boolean"),
        (lambda: cond(torch.sin, int, int), TypeError, "pred must be a boolean"),
        (lambda: cond(True, int, XS), TypeError, "false_fn must be a function"),
        (lambda: cond(True, int, int, XS), TypeError, r"operands must be a tuple.*\(x,\)"),
        (lambda: while_loop(bool, int, XS), TypeError, "carry must be a tuple"),
        (lambda: while_loop(torch.any, torch.sin, (XS,)), TypeError, r"body_fn .*return \(x,\)"),
        (lambda: scan(XS, 0, XS), TypeError, "f must be a function"),
        (lambda: scan(torch.add, 0, XS), TypeError, r"return \(carry, None\)"),
        (lambda: scan(pair, 0), ValueError, "pass the number of steps"),
        (lambda: scan(pair, 0, length=-1), ValueError, "length must be at least 0"),
        (lambda: scan(pair, 0, XS, length=3), ValueError, "xs has length 2, but length is 3"),
        (lambda: scan(pair, 0, {"a": XS, "b": XS[:1]}), ValueError, "'b' .* 1, but leaf 'a' .* 2"),
        (lambda: scan(pair, 0, (XS, 0.5)), ValueError, "leaf '1' of xs has no dim"),
        (lambda: scan(pair, 0, XS, checkpoint_every=0), ValueError, "at least 1"),
        (lambda: scan(lambda n, x: (n + 1, {"y": x[:n]}), 0, XS), ValueError, "'y' of ys .*shapes"),
        (lambda: scan(lambda n, x: (n + 1, [x] * n), 1, XS), ValueError, "differ in structure"),
        (lambda: scan(lambda n, x: (n + 1, [x, (x,)][n]), 0, XS), ValueError, "ys"),
    ],
)
def test_bad_arguments(call, error, match):
    with pytest.raises(error, match=match):
        call()


CHANGES = [
    (lambda x: {"y": x[:1]}, r"leaf '(\d\.)?y' of .* shape \(2,\), but .* shape \(1,\)"),
    (lambda x: {"y": x.float()}, r"leaf '(\d\.)?y' of .*float64.*, but .*float32"),
    (lambda x: {"y": x, "z": x}, r"differ in structure at leaf '(\d\.)?z'"),
]


@pytest.mark.parametrize(("change", "match"), CHANGES)
@pytest.mark.parametrize(
    "f",
    [
        lambda change, x: cond(x[0] > 0, lambda x: {"y": x}, change, (x,))["y"],
        lambda change, x: while_loop(
            lambda own, n: n > 0, lambda own, n: (change(own["y"]), n - 9), ({"y": x}, x[0])
        )[0]["y"],
        lambda change, x: scan(lambda own, _: (change(own["y"]), None), {"y": x}, length=1)[0]["y"],
    ],
    ids=["cond", "while_loop", "scan"],
)
def test_a_form_that_changes_under_vmap(f, change, match):
    with pytest.raises(ValueError, match=match):
        torch.vmap(lambda x: f(change, x))(XS)
    with pytest.warns(UserWarning, match=f"one at a time.*{match}"):
        got = functx.vmap(lambda x: f(change, x).sum().double())(XS)
    assert_close(got, torch.stack([f(change, x).sum().double() for x in XS]))


@pytest.mark.parametrize("other", [0.5, "text", torch.ones(2).long()])
def test_a_leaf_that_no_tensor_can_hold(other):
    with pytest.raises(ValueError, match=r"the result of true_fn is .* but in the result of false"):
        torch.vmap(lambda x: cond(x[0] > 0, lambda: other, x[0].long))(XS)


class Doubling(torch.autograd.Function):
    """It writes where no mode sees it."""

    forward = staticmethod(lambda x: x.mul_(2).sum())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    generate_vmap_rule = True


@pytest.mark.parametrize(
    "write",
    [
        lambda shared, x: shared.add_(1),
        lambda shared, x: shared[:1].zero_(),
        lambda shared, x: shared.__setitem__(0, 5),
        lambda shared, x: torch.ones(2, out=shared),
        lambda shared, x: x.mul_(2),
        lambda shared, x: x.view(1, 2)[0].detach().mul_(2),
        lambda shared, x: nn.functional.relu(x, inplace=True),
        lambda shared, x: nn.functional.batch_norm(XS, shared, shared, training=True),
        lambda shared, x: torch.vmap(torch.Tensor.zero_)(x),
        lambda shared, x: Doubling.apply(x),
    ],
)
def test_a_write_to_an_outside_tensor(write):
    shared, xs = double(1, 1), XS.clone()

    def writing(x):
        write(shared, x)
        return (x - 9,)

    with pytest.raises(ValueError, match=r"writes to a tensor that it did not make.*clone"):
        torch.vmap(lambda x: cond(x[0] > 0, writing, lambda x: (x,), (x,)))(xs)
    with pytest.raises(ValueError, match="writes to a tensor that it did not make"):
        torch.vmap(lambda x: while_loop(lambda x: x[0] > 0, writing, (x,)))(xs)
    assert shared.tolist() == [1, 1] and torch.equal(xs, XS)


def test_a_branch_may_write_to_what_a_transform_in_it_has_made():
    def slopes(x):
        return torch.func.grad(torch.prod)(x).mul_(2) + torch.vmap(torch.neg)(x).add_(1)

    got = torch.vmap(lambda x: cond(x[0] > 0, slopes, torch.clone, (x,)))(XS)
    assert got.tolist() == [[-1, 2], [6, 3]]


@either_vmap
def test_an_error_of_a_branch_arrives_as_it_is_and_leaves_no_mode(vmap):
    with pytest.raises(ZeroDivisionError):
        vmap(lambda x: cond(x[0] > 0, lambda: 1 / 0, lambda: x))(XS)
    assert not torch.overrides.has_torch_function((XS,))


def test_outside_vmap_a_carry_may_grow():
    grown = while_loop(lambda x: len(x) < 5, lambda x: [torch.cat([x, x])], [XS])
    assert type(grown) is tuple and grown[0].shape == (8, 2)
