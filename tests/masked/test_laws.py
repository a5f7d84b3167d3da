"""Masked Jacobians under the shared harness, and under the compiler."""

import pytest
import torch
from torch.func import jacfwd, jacrev, vmap
from torch.testing import assert_close

from functx import masked_jacfwd, masked_jacrev
from tests import nesting

both = pytest.mark.parametrize("masked", [masked_jacrev, masked_jacfwd])
ROWS, COLUMNS = torch.tensor([4, -2]), torch.tensor([2, 0])
FLAGS = torch.tensor([True, False, True, False, False])


def mixing(x, w):
    return (w @ x.sin()).tanh().cumsum(0)


def wide_head(x, w):
    return (w @ x.sin()).tanh()


def spellings(masked, f, **options):
    """functx's and the plain one, as functions of `x`, `w`, the rows and the columns."""

    def ours(x, w, rows, columns):
        return masked(f, rows, input_mask=columns, **options)(x, w)

    def plain(x, w, rows, columns):
        return jacrev(lambda x: f(x, w)[..., rows])(x)[..., columns]

    return ours, plain


def arguments(width=5):
    return torch.randn(3, dtype=torch.float64), torch.randn(width, 3, dtype=torch.float64) / 2


@pytest.mark.parametrize(("f", "width"), [(mixing, 5), (wide_head, 64)])
def test_reverse_mode(f, width):
    sides = spellings(masked_jacrev, f)
    nesting.assert_lawful(*sides, *arguments(width), ROWS, COLUMNS, fullgraph=True)


def test_forward_mode():
    # All but dual tensors, around which torch refuses any `jvp`.
    ours, plain = spellings(masked_jacfwd, mixing)
    args = *arguments(), ROWS, COLUMNS
    nesting.assert_nests(ours, plain, *args)
    nesting.assert_each_argument(ours, plain, *args)
    nesting.assert_dtypes(ours, plain, *args)
    nesting.assert_compiles(ours, plain, *args, fullgraph=True)
    nesting.assert_stays_on_meta(ours, *args)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            got = ours(*args)
        assert_close(got, plain(*args))
    tracked = [x.requires_grad_() for x in args[:2]]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x, w: ours(x, w, ROWS, COLUMNS), tracked)


@both
def test_chunks_and_booleans(masked):
    sides, args = spellings(masked, mixing, chunk_size=1), (*arguments(), FLAGS, FLAGS[:3])
    nesting.assert_nests(*sides, *args, depth=2)
    nesting.assert_each_argument(*sides, *args)
    nesting.assert_compiles(*sides, *args)
    if masked is masked_jacrev:
        nesting.assert_autograd(*sides, *args)


def test_nested_in_each_other():
    x, w = arguments()
    wanted = jacfwd(jacrev(lambda x: mixing(x, w)[..., ROWS]))(x)[:, [1]][..., COLUMNS]
    for inner in (masked_jacrev, masked_jacfwd):
        for outer in (masked_jacrev, masked_jacfwd):
            assert_close(outer(inner(mixing, ROWS), [1], input_mask=COLUMNS)(x, w), wanted)


def test_generates_code():
    sides = spellings(masked_jacrev, mixing)
    nesting.assert_generates_code(*sides, *arguments(), ROWS, COLUMNS, fullgraph=True)


def compiled(f, **options):
    torch.compiler.reset()
    return torch.compile(f, backend="aot_eager", **options)


@both
@pytest.mark.parametrize(
    "mask", [FLAGS.tolist(), ROWS.numpy(force=True), slice(1, 4), range(2), (1,)]
)
def test_masks_of_a_static_size_compile_whole(masked, mask):
    def f(p):
        return {"y": mixing(p["x"], p["w"]), "z": p["x"]}, p["x"].sum()

    x, w = arguments()
    jacobian = masked(f, {"y": mask}, input_mask={"x": [2]}, has_aux=True, chunk_size=2)
    assert_close(compiled(jacobian, fullgraph=True)({"x": x, "w": w}), jacobian({"x": x, "w": w}))


@both
def test_compiled_with_a_bar_or_a_bad_index(masked, capsys):
    x, w = arguments()
    got = compiled(masked(mixing, ROWS, progress=True))(x, w)
    assert_close(got, jacrev(mixing)(x, w)[ROWS])
    assert "1/1" in capsys.readouterr().err
    jacobian = compiled(lambda rows: masked(mixing, rows)(x, w), fullgraph=True)
    with pytest.raises(IndexError, match="index 5"):
        jacobian(ROWS + 1)


@both
def test_a_write_through_a_view(masked):
    """Its backward step cannot take one cotangent for a whole batch."""

    def f(x):
        y = x.sin()
        y[:2].mul_(x[2:4].detach())
        return y

    xs = torch.randn(3, 5, dtype=torch.float64)
    wanted = vmap(jacrev(f))(xs)[:, [1, 3]]
    assert_close(vmap(masked(f, [1, 3]))(xs), wanted)
    if masked is masked_jacrev:  # torch cannot compile `jacfwd` of it.
        assert_close(compiled(vmap(masked(f, [1, 3])), fullgraph=True)(xs), wanted)


def test_compiles_with_symbolic_sizes_and_indices():
    def rows(x, at):
        return torch.cat([masked_jacrev(torch.square, mask)(x) for mask in ([at], range(1, 3))])

    torch.compiler.reset()
    compiled = torch.compile(rows, backend="aot_eager", fullgraph=True, dynamic=True)
    for x, at in [(torch.randn(4), 2), (torch.randn(5), 3)]:
        assert_close(compiled(x, at), (2 * x).diag()[[at, 1, 2]])
