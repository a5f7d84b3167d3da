"""`scan` against the loop."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.func import grad
from torch.testing import assert_close

from benchmarks.harness import peak_bytes
from functx import scan
from tests.control import plain
from tests.control.plain import backward, either_vmap, randn, total

State = namedtuple("State", "mean count")


def step(state, x):
    mean = (state.mean * x["weight"] + x["rows"][0]).sin()
    return State(mean, state.count + 1), {"mean": mean, "rest": (None, state.mean.sum())}


@pytest.mark.parametrize("derivative", [lambda f: f, backward, lambda f: grad(total(f), (0, 1))])
@pytest.mark.parametrize("checkpoint_every", [None, 1, 2, np.int64(9)])
@pytest.mark.parametrize("reverse", [False, True])
def test_trees(reverse, checkpoint_every, derivative):
    def run(scan):
        def f(mean, rows):
            xs = {"weight": rows[:, 0], "rows": [rows, None]}
            options = {"reverse": reverse, "checkpoint_every": checkpoint_every}
            last, ys = scan(step, State(mean, 0), xs, **options)
            assert last.count == 5
            return last.mean, ys

        return derivative(f)(mean, rows)

    mean, rows = randn(3), randn(5, 3)
    assert_close(run(scan), run(plain.scan))


@pytest.mark.parametrize("checkpoint_every", [None, 2])
def test_a_length_in_place_of_xs(checkpoint_every):
    def double(carry, x):
        assert x is None
        return 2 * carry, carry

    last, ys = scan(double, 1, length=3, checkpoint_every=checkpoint_every)
    assert (last, ys.tolist()) == (8, [1, 2, 4])
    assert scan(lambda c, _: (c + 1, None), 0, length=3) == (3, None)


@pytest.mark.parametrize("xs", [[1, 2, 3], range(1, 4), np.array([3, 2, 1])[::-1]])
def test_xs_as_people_pass_them(xs):
    last, ys = scan(lambda c, x: (c + x, c + x), torch.tensor(0), xs, length=3)
    assert (last, ys.tolist()) == (6, [1, 3, 6])


@pytest.mark.parametrize("checkpoint_every", [None, 2])
def test_no_steps(checkpoint_every):
    init = torch.ones(3)

    def f(carry, x):
        return carry.add_(1), {"outer": carry[:, None] * x, "at": x.argmax()}

    last, ys = scan(f, init, torch.ones(0, 2), checkpoint_every=checkpoint_every)
    assert last is init and init.tolist() == [1, 1, 1]
    assert_close(ys, {"outer": torch.ones(0, 3, 2), "at": torch.ones(0).long()})


@either_vmap
def test_no_steps_under_vmap(vmap):
    _, ys = vmap(lambda h: scan(lambda h, _: (h, h), h, length=0))(randn(4, 3))
    assert ys.shape == (4, 0, 3)


def test_draws_are_repeated_for_the_backward_pass():
    def run(**options):
        torch.manual_seed(0)
        noisy = lambda h, _: ((h * torch.rand_like(h)).sin(), h)  # noqa: E731
        return backward(lambda h: scan(noisy, h, length=5, **options))(torch.ones(3))

    assert_close(run(checkpoint_every=2), run())


def test_checkpoints_keep_a_fraction_of_the_memory():
    def peak(**options):
        f = lambda h, _: (h.sin().cos().tanh(), None)  # noqa: E731
        last = backward(lambda h: scan(f, h, length=64, **options)[0])
        return peak_bytes(lambda: last(torch.ones(2**16)))

    assert peak(checkpoint_every=8) < peak() / 4
