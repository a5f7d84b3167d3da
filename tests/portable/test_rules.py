"""Each rule against finite differences, and against the values of torch's own operator."""

import warnings

import pytest
import torch
from torch.testing import assert_close

from functx import transformable
from functx._core.pytree import tree_map
from functx._portable.rules import RULES
from tests.portable.cases import CASES
from tests.portable.stacks import STACKS, Curve, faults, rule_names, rules_met, true_derivatives

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore:(torch.|at..)(cholesky|lu_solve|triangular_solve|frobenius_norm) is deprecated"
    ),
    pytest.mark.filterwarnings("ignore:index_reduce.. is in beta"),
    pytest.mark.filterwarnings("ignore:There is a performance drop"),
]

# These need float32, another device, a module or a layout to show their faults, in other tests.
TESTED_ELSEWHERE = {"as_strided", "as_strided_scatter", "cell", "data_ptr", "is_left_aligned"}
TESTED_ELSEWHERE |= {"hypot", "pow", "sinc"}
TESTED_ELSEWHERE |= {"network", "pack", "pad"}
TESTED_ELSEWHERE |= {"i0", "i0e", "i1", "i1e", "spherical_j0", "with_slope"}
TESTED_ELSEWHERE |= {"bernoulli", "clamp", "complex_silu", "corrcoef", "cov", "draw_like"}
TESTED_ELSEWHERE |= {
    "index_copy",
    "max_pool",
    "refusal",
    "rrelu_in_place",
    "index_put_",
    "lu_solve",
}
TESTED_ELSEWHERE |= {"allclose", "discrete_value", "discrete_values", "equal", "getitem", "int"}
TESTED_ELSEWHERE |= {"nonzero", "positions_where", "requires_grad", "setitem", "truth"}
TESTED_ELSEWHERE |= {"tensor_of_scalars", "count", "numpy", "with_long_labels", "index_copy_"}
TESTED_ELSEWHERE |= {"binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy"}
TESTED_ELSEWHERE |= {"ctc_loss", "hinge_embedding_loss", "huber_loss", "mse_loss", "nll_loss"}
TESTED_ELSEWHERE |= {"of_sparse_constants", "number_as_tensor", "sym_float"}
TESTED_ELSEWHERE |= {"index_put", "put", "scatter", "lu", "lu_factor", "svd", "svdvals", "old_svd"}
TESTED_ELSEWHERE |= {"grouped_mm", "histc", "smooth_l1_loss", "entry_of_a_list"}


def curve(name):
    op, *args = CASES[name]
    f = Curve(op, args)
    return f, true_derivatives(f)


@pytest.mark.parametrize("name", CASES)
def test_derivatives_are_true(name):
    f, wanted = curve(name)
    assert set(wanted) == set(STACKS), "finite differences do not settle"
    assert not list(faults(transformable(f), wanted))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", CASES)
def test_values_are_torch_s(name, dtype):
    def cast(x):
        is_double = isinstance(x, torch.Tensor) and x.dtype == torch.float64
        return x.to(dtype) if is_double else x

    op, *args = tree_map(cast, CASES[name])
    with torch.autograd.forward_ad.dual_level():  # under which every rule applies
        got = transformable(op)(*args)
    assert_close(got, op(*args))


def test_reports_the_rules_that_torch_no_longer_needs():
    """Run with `-rs`. A rule can be retired once the oldest supported torch does not need it."""
    tried, needed = set(), set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "There is a performance drop")
        for name in CASES:
            f, wanted = curve(name)
            met = rules_met(f)
            tried |= met
            if met - needed and any(faults(f, wanted)):
                needed |= met
    untried = set().union(*map(rule_names, RULES)) - TESTED_ELSEWHERE - tried
    assert not untried, f"these rules have no case: {' '.join(sorted(untried))}"
    if spare := sorted(tried - needed - TESTED_ELSEWHERE):
        pytest.skip(f"torch {torch.__version__} is right without the rules {', '.join(spare)}")
