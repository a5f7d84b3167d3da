"""Python state that `f` changes and reads: the loop's result, or an error."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from functx import ntk, params_of, per_sample_jacrev, vmap
from functx._torch.bytecode import names_read
from tests.paths import only_fast_paths

X = torch.tensor([[1.0, 2], [-3, 5], [7, -11], [13, 17], [-1, 0.5]])
WEIGHTS = [2.0, 3, 5, 7, 11]
STEP = 0


def position():
    i = -1

    def f(x):
        nonlocal i
        i += 1
        return x * WEIGHTS[i]

    return f


def late_effect():
    state = SimpleNamespace(step=0)

    def f(x):
        state.step += 1
        return x if state.step < 4 else -x

    return f


def global_step():
    def f(x):
        global STEP
        STEP += 1
        return x * STEP

    globals()["STEP"] = 0
    return f


def class_attribute():
    class Scaler:
        count = 0

        def __call__(self, x):
            Scaler.count += 1
            return x * Scaler.count

    return Scaler()


def queue():
    left = list(WEIGHTS)
    return lambda x: x * left.pop()


def history():
    seen = []
    return lambda x: seen.append(x) or sum(seen) / len(seen)


def previous():
    last = {"x": torch.zeros(2)}

    def f(x):
        change, last["x"] = x - last["x"], x
        return change

    return f


def array():
    total = np.zeros(1)

    def f(x):
        total[:] += 1
        return x * float(total[0])

    return f


def before_a_branch():
    count = position()
    return lambda x: y.exp().clamp(max=9) if (y := count(x))[0] > 0 else y


CARRYING = [position, late_effect, global_step, class_attribute, queue, history, previous, array]


@pytest.mark.parametrize("make", [*CARRYING, before_a_branch])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_equals_the_loop(make, chunk_size):
    f = make()
    wanted = torch.stack([f(x) for x in X])
    with pytest.warns(UserWarning, match="from each sample to the next"):
        assert_close(vmap(make(), chunk_size=chunk_size)(X), wanted)


@pytest.mark.parametrize("make", CARRYING)
def test_per_sample_transforms_equal_the_loop(make):
    def loss(g):
        return lambda w, x: w @ g(x)

    f = make()
    wanted = torch.stack([f(x) for x in X])
    with pytest.warns(UserWarning, match="from each sample to the next"):
        assert_close(per_sample_jacrev(loss(make()))(torch.ones(2), X), wanted)
    with pytest.raises(ValueError, match="no fixed Jacobians"):
        ntk(loss(make()))(torch.ones(2), X)


def test_a_false_start_leaves_no_trace():
    count = position()
    with pytest.warns(UserWarning, match="one at a time"):
        got = vmap(lambda x: count(x) + x[0].item())(X)
    assert_close(got, X * torch.tensor(WEIGHTS)[:, None] + X[:, :1])


def test_a_shared_argument_carries_too():
    with pytest.warns(UserWarning, match="carries an argument"):
        got = vmap(lambda x, left: x * left.pop(0))(X, left=list(WEIGHTS))
    assert_close(got, X * torch.tensor(WEIGHTS)[:, None])


@pytest.mark.parametrize(
    "make",
    [lambda: iter(WEIGHTS), itertools.count, lambda: (2.0 * w for w in WEIGHTS)],
)
def test_an_iterator_cannot_be_put_back(make):
    values = make()
    with pytest.raises(ValueError, match="changes and reads an iterator"):
        vmap(lambda x: x * next(values))(X)


def test_state_that_only_a_later_branch_changes_is_refused():
    count = position()
    with pytest.raises(ValueError, match="changes and reads i"):
        vmap(lambda x: count(x) if x[0] < 0 else x)(X)


def test_what_carries_nothing_stays_together():
    layer, features, cache, sizes = nn.Linear(2, 3), {}, {}, []
    layer.register_forward_hook(lambda _, __, y: features.update(y=y))

    def f(x):
        sizes.append(1)
        if "scale" not in cache:
            cache["scale"] = torch.arange(3.0)
        layer(x)
        return features["y"] * cache["scale"]

    with only_fast_paths():
        for _ in range(3):
            sizes.clear()
            assert_close(vmap(f)(X), layer(X) * torch.arange(3.0))
    assert len(sizes) == 1


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_number_on_a_module_advances_once(chunk_size):
    class Warming(nn.Linear):
        step = 0

        def forward(self, x):
            self.step += 1
            return super().forward(x) * self.step

    model = Warming(2, 1, bias=False)
    for step in (1, 2):
        got = per_sample_jacrev(model, chunk_size=chunk_size, flat=True)(params_of(model), X)
        assert_close(got[:, 0], X * step)
        assert model.step == step


def test_an_update_is_no_read():
    n = m = 0
    log, table, counts, own = [], {}, [0], SimpleNamespace()

    def f(x):
        nonlocal n, m
        n += 1
        log.append(x)
        table["x"] = x
        counts[0] += 1
        own.calls += 1
        return (m := m + 1)

    assert names_read(f.__code__) == {"own", "m", "append"}
