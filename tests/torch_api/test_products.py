"""What the masked Jacobians assume of torch's private API."""

import torch
from torch.func import grad, vmap
from torch.testing import assert_close

from functx._torch.products import jvp_of_first
from functx._torch.recording import record_all
from functx._torch.wrappers import is_recorded, version_of


def test_the_version_counts_writes_to_views_under_transforms():
    def f(x):
        y = x.clone()
        versions = [version_of(y)]
        for alias in (y, y[:1], y.detach()):
            alias.add_(1)
            versions.append(version_of(y))
        assert versions == sorted(set(versions))
        return y.sum()

    vmap(grad(f))(torch.ones(2, 3))
    with torch.inference_mode():
        assert version_of(torch.ones(1)) == 0


def test_is_recorded_looks_under_wrappers():
    seen = []
    note = vmap(lambda x: seen.append(is_recorded(x)) or x)
    note(torch.ones(2))
    note(torch.ones(2, requires_grad=True))
    grad(lambda x: note(x).sum())(torch.ones(2))
    assert seen == [False, True, True]


def test_products_for_the_first_argument_let_f_write_to_the_others():
    def f(leaves, count, power):
        count += 1
        return [leaves[0] ** power], [count]

    x, count = torch.tensor(3.0), torch.tensor(0)
    one, six = [torch.tensor(1.0)], [torch.tensor(6.0)]
    call = record_all(f, [x], count, 2)
    assert_close((list(torch.autograd.grad(call.ends, call.starts)), call.aux), (six, [count]))
    assert_close(jvp_of_first(f, ([x], count, 2), one)[1], six)
    assert count == 2
