import torch

from functx import ravel_pytree, unravel
from tests.nesting import assert_lawful


def test_ravel_nests():
    a, b = torch.randn(2, 3).double(), torch.randn(2).double()
    assert_lawful(
        lambda a, b: ravel_pytree({"z": a, "a": [b, None]})[0],
        lambda a, b: torch.cat([a.flatten(), b]),
        a,
        b,
        fullgraph=True,
    )


def test_unravel_nests():
    like = ravel_pytree({"z": torch.ones(2, 2), "a": [torch.ones(())]}, dtype=torch.complex64)[1]
    assert_lawful(
        lambda x: unravel(x, like),
        lambda x: {"z": x[:, :4].reshape(2, 2, 2), "a": [x[:, 4]]},
        torch.randn(2, 5).double(),
        fullgraph=True,
    )


def test_guard():
    assert_lawful(
        lambda a, b: ravel_pytree({"z": a, "a": b}, like={"a": torch.ones(2), "z": torch.ones(())})[
            0
        ],
        lambda a, b: torch.cat([b.to(a.dtype), a[:, None]], -1),
        torch.randn(2).double(),
        torch.arange(4).view(2, 2),
        fullgraph=True,
    )
