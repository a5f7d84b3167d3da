import math
import sys

import numpy as np
import pytest
import torch
from matplotlib import pyplot

from functx import jacobian_sparsity, patch_counts, plot, ravel_pytree, sparse_jacobian

PARAMS = {"w": torch.ones(2, 3), "b": torch.ones(2)}


def cells(ax):
    ax.figure.canvas.draw()
    return ax.images[0].get_array()


def chain(x):
    return x[1:] * x[:-1]


@pytest.mark.parametrize(
    "convert",
    [
        lambda J: J.requires_grad_(),
        lambda J: J.bfloat16(),
        lambda J: J.long().view(1, 2, 8),
        lambda J: J.numpy(),
        lambda J: J.tolist(),
        lambda J: {"b": J[:, 6:], "w": J[:, :6].view(2, 2, 3)},
    ],
)
def test_jacobian_is_centred_and_named(convert):
    J, given = torch.arange(16.0).view(2, 8) - 3, pyplot.subplots()[1]
    ax = plot.jacobian(convert(J.clone()), ravel_pytree(PARAMS)[1], ax=given)
    assert ax is given
    assert cells(ax).tolist() == J.tolist()
    assert ax.images[0].get_clim() == (-12, 12)
    assert [(t.get_text(), t.get_position()[0]) for t in ax.get_xticklabels()] == [
        ("w", 2.5),
        ("b", 6.5),
    ]


def test_lone_entries_of_a_large_jacobian_stay_visible():
    J = torch.zeros(1001, 5003)
    J[1000, 5002], J[1, 1], J[500, 77] = -3, 2, math.nan
    drawn = cells(plot.jacobian(J))
    assert drawn.size < 10**5
    assert (drawn[-1, -1], drawn[0, 0], drawn.mask.sum()) == (-3, 2, 1)


def test_complex_and_sparse_jacobians():
    assert cells(plot.jacobian(torch.tensor([3 + 4j, 0]))).tolist() == [[5, 0]]
    J = sparse_jacobian(chain)(torch.tensor([1.0, -2.0, 3.0]))
    assert cells(plot.jacobian(J)).tolist() == J.to_dense().tolist()


def test_many_names_do_not_overlap():
    params = {f"layer{i}": torch.ones(1 + i % 7) for i in range(300)}
    ax = plot.jacobian(ravel_pytree(params)[0], params)
    ax.figure.canvas.draw()
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert len(boxes) > 5
    assert not any(box.overlaps(boxes[at + 1]) for at, box in enumerate(boxes[:-1]))


def test_sparsity_shows_each_entry_in_a_valid_colour():
    pattern = jacobian_sparsity(chain)(torch.ones(9))
    drawn = cells(plot.sparsity(pattern))
    assert np.array_equal(~drawn.mask, pattern.to_dense())
    assert set(drawn.compressed()) == {0, 1}
    assert any(all(len(set(x.compressed())) == x.count() for x in m) for m in (drawn, drawn.T))


def test_huge_pattern_is_never_made_dense():
    J = sparse_jacobian(chain)(torch.ones(100_001))
    for ax in (plot.sparsity(J), plot.jacobian(J)):
        drawn = cells(ax).filled(0)
        assert drawn.size < 10**5
        assert drawn.any(1).all()
        assert ax.get_xlim() == (-0.5, 100_000.5)


def test_coverage():
    assert cells(plot.coverage(patch_counts((10,), 0, 3, 2))).tolist() == [
        [1, 1, 2, 1, 2, 1, 2, 1, 1, 0]
    ]
    drawn = cells(plot.coverage(patch_counts((2, 3, 2000, 2000), (2, 3), 3, 2)))
    assert (drawn[0, 0], drawn[-1, 0]) == (1, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: plot.jacobian(torch.ones(2, 7), PARAMS), ValueError, "7 columns and like has 8"),
        (lambda: plot.jacobian(torch.ones(0, 7)), ValueError, "nothing to draw"),
        (lambda: plot.jacobian(PARAMS), TypeError, "J must be a tensor"),
        (lambda: plot.jacobian(torch.ones(2), ax=[]), TypeError, "one matplotlib Axes"),
        (lambda: plot.coverage(torch.ones(2, 2, 2)), ValueError, "pick a plane"),
        (lambda: plot.sparsity(torch.ones(0, 2).bool()), ValueError, "nothing to draw"),
    ],
)
def test_bad_input_leaves_no_figure(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not pyplot.get_fignums()


def test_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        plot.coverage([1, 2])
