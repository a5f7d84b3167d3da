"""Each rule is tight: it finds exactly the entries that are nonzero at some point."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from functx import (
    SparseMatrix,
    Sparsity,
    hessian_sparsity,
    jacobian_sparsity,
    sparse_hessian,
    sparse_jacobian,
)
from functx._sparse.detection import tracer
from functx._sparse.detection.step import RULES
from functx._torch.operators import name_of
from tests.default_device import here
from tests.sparse.oracles import dense_hessian, dense_jacobian, ever_nonzero, point

T = torch.tensor
aten = torch.ops.aten


def weights(*shape, holes=False):
    """Fixed numbers, of which about half are zero if `holes` is set."""
    numbers = (torch.arange(torch.Size(shape).numel()).double() * 2.3 + 1).sin().view(shape)
    return numbers * (numbers.mul(50).sin() > 0) if holes else numbers


MASK = weights(3, 4, holes=True) != 0
INDEX = T([[0, 2, 2, 1], [1, 0, 2, 1]])
CAUSAL = torch.full((4, 4), -torch.inf).triu(1).double()


def through_views(x):
    y = x.clone()
    y[1:].mul_(x[:-1].sin())
    y.T[0] = 0
    y.diagonal().add_(x[0, :3])
    y[2, ::2] += y[0, 1::2]
    return y


def in_a_loop(x):
    y = torch.empty_like(x)
    for i in range(len(x)):
        y[i] = x[i] * x[i - 1]
    return y


def assigned(x):
    y = x * 2
    y[MASK] = x.flip(0)[MASK] ** 2
    y[[0, 2], [1, 1]] = x[1, :2]
    y[y > 1] = 0.5
    return y


def resized_types(x):
    z = torch.view_as_complex(x.view(3, 2, 2))
    return torch.view_as_real(z * z.roll(1, 0))


def sparse_solve(values, b):
    return SparseMatrix(values, Sparsity(torch.ones(2, 2).bool())).solve(b)


class StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad


MATRIX, IMAGE, LINE, VOLUME = (3, 4), (1, 2, 4, 5), (2, 2, 5), (1, 1, 3, 4, 3)
CASES = {
    # Elementwise
    "unary": (MATRIX, lambda x: x.sin().exp().tanh().square()),
    "broadcast": (MATRIX, lambda x: x[:, :1] * x[0] + x[2, 3] / (2 + x[1].cos())),
    "fixed zeros": (MATRIX, lambda x: x * MASK + 0 * x.flip(0) + (MASK.double() / (2 + x.sin()))),
    "linspace": (MATRIX, lambda x: x * torch.linspace(x[0, 0].detach(), x[0, 1].detach(), 4)),
    "activations": (MATRIX, lambda x: (x.relu(), F.gelu(x), F.silu(x), F.elu(x), F.softplus(x))),
    "more activations": (MATRIX, lambda x: (F.leaky_relu(x), F.logsigmoid(x), F.hardtanh(x))),
    "shrinks": (MATRIX, lambda x: (F.softshrink(x), F.hardshrink(x))),
    "glu": (MATRIX, F.glu),
    "clamp": (MATRIX, lambda x: (x.clamp(0, 1), x.abs(), torch.max(x, x.roll(1)))),
    "ternary": (MATRIX, lambda x: (x[0].addcmul(x[1], x[2]), x[0].lerp(x[1], x[2]))),
    "no derivative": (MATRIX, lambda x: x.flip(0).detach() * x + x.roll(1).floor() + x.sign()),
    "custom backward": (MATRIX, lambda x: StraightThrough.apply(x).flip(1)),
    "cast": (MATRIX, lambda x: x.flip(0).to(torch.complex128).real),
    "complex": (MATRIX, resized_types),
    "where fixed": (MATRIX, lambda x: torch.where(MASK, x, x.flip(0))),
    "where varying": (MATRIX, lambda x: torch.where(x.sum() > 0, x, x.flip(0))),
    "where partly fixed": (MATRIX, lambda x: torch.where(MASK & (x > 0), x, 0)),
    "masked_fill": (MATRIX, lambda x: x.masked_fill(MASK, 2).masked_fill(x > 1, x[0, 0])),
    # Views and writes
    "views": (MATRIX, lambda x: x.T[1:, None].expand(3, 2, 3).reshape(9, 2)[::2]),
    "split": (MATRIX, lambda x: x.split([1, 3], 1)[1].unbind()[2] * x.diagonal(1)),
    "as_strided": (MATRIX, lambda x: x.clone().as_strided((3, 3), (2, 1), 1)),
    "unfold": (MATRIX, lambda x: x.unfold(1, 2, 1)),
    "writes through views": (MATRIX, through_views),
    "loop": ((5,), in_a_loop),
    "assignment": (MATRIX, assigned),
    "in place on the input": (MATRIX, lambda x: x.add_(1).tril_()),
    "zero_": (MATRIX, lambda x: (x[0].zero_(), x[1].fill_(x[2, 2]), x)[2]),
    # Moves
    "cat": (MATRIX, lambda x: torch.cat([x[1:], weights(1, 4), x[:1]]) * x[0]),
    "stack": (MATRIX, lambda x: torch.stack([x, x.flip(1)], 1).prod(1)),
    "roll": (MATRIX, lambda x: x.roll((1, -2), (0, 1)) * x.rot90(2)),
    "repeat": (MATRIX, lambda x: (x.repeat(2, 1), x.repeat_interleave(T([1, 0, 2]), 0))),
    "triangles": (MATRIX, lambda x: x.tril() + x.flip(0).triu(1)),
    "diag": ((3,), lambda x: (x.diag() @ x, torch.block_diag(x, x[:2]), x.diag().trace())),
    "scatter views": (MATRIX, lambda x: x.select_scatter(x[0], 0, 1).diagonal_scatter(x[2, :3])),
    "slice_scatter": (MATRIX, lambda x: x.slice_scatter(x[:, :2].sin(), 1, 2)),
    "pad": (MATRIX, lambda x: F.pad(x, (1, -1, 0, 2), value=3) * x[0]),
    "pad with zeros": ((4,), lambda x: F.pad(x, (1, 0)) * F.pad(x, (0, 1))),
    **{
        f"{mode} pad {len(shape) - 2}-d": (
            shape,
            lambda x, mode=mode: F.pad(x, (2, 1) * (x.ndim - 2), mode),
        )
        for mode in ("reflect", "replicate", "circular")
        for shape in (LINE, IMAGE, (1, 1, 3, 3, 3))
    },
    "im2col": (IMAGE, lambda x: F.unfold(x, (2, 3), padding=1, stride=2)),
    "col2im": ((1, 4, 6), lambda x: F.fold(x, (3, 4), 2)),
    "shuffles": (
        (1, 4, 2, 2),
        lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)),
    ),
    # Indexing
    "index": (MATRIX, lambda x: (x[[2, 0, -1]], x[:, INDEX], x[INDEX, INDEX.flip(0)], x[MASK])),
    "index_select": (MATRIX, lambda x: x.index_select(1, T([3, 0, 3]))),
    "gather": (MATRIX, lambda x: (x.gather(0, INDEX), x.gather(-1, INDEX[:, :2]))),
    "take": (MATRIX, lambda x: (x.take(INDEX * 3), x.masked_select(MASK))),
    "embedding": (MATRIX, lambda x: F.embedding(INDEX, x)),
    "scatter": (MATRIX, lambda x: x.scatter(0, INDEX[:1], x[1:2].sin()).scatter(1, T([[3]]), 2.0)),
    "scatter_add": (MATRIX, lambda x: x.scatter_add(0, INDEX, x[:2].flip(1))),
    **{
        f"scatter_reduce {how} {own}": (
            MATRIX,
            lambda x, how=how, own=own: x.scatter_reduce(
                0, INDEX, x[:2].flip(1).sin(), how, include_self=own
            ),
        )
        for how in ("sum", "mean", "amax")
        for own in (False, True)
    },
    "index_add": (MATRIX, lambda x: x.index_add(1, T([3, 3]), x[:, :2])),
    "index_copy": (MATRIX, lambda x: x.index_copy(0, T([2]), x[:1]).index_fill(1, T([1]), x[1, 0])),
    "index_put": (MATRIX, lambda x: x.index_put((T([1, 1]), T([0, 0])), x[0, 2:], accumulate=True)),
    "put": (MATRIX, lambda x: x.put(T([5, 0]), x[2, :2])),
    "masked_scatter": (MATRIX, lambda x: x.masked_scatter(MASK, x.flip(0))),
    "fixed table": (MATRIX, lambda x: weights(2)[(x.flip(0) > 0).long()] * x),
    # Reductions
    "sum": (LINE, lambda x: (x.sum(), x.sum((0, 2)), x.mean(1, keepdim=True), x.nansum(0))),
    "prod": (MATRIX, lambda x: (x.prod(1), x[0].prod())),
    "amax": (MATRIX, lambda x: (x.amax(0), x.amin(1), x[0].max(), x[:, 0].min())),
    "max": (MATRIX, lambda x: (x.max(0).values, x.min(-1, keepdim=True).values)),
    "order": (MATRIX, lambda x: (x.median(1).values, x.kthvalue(2, 0).values)),
    "sort": (MATRIX, lambda x: (x.sort(0).values, x.topk(2).values)),
    "moments": (MATRIX, lambda x: (x.var(0), x.std(1), x.norm(dim=0), x.logsumexp(1))),
    "cumsum": ((2, 7), lambda x: (x.cumsum(1), x.cumsum(0))),
    "logcumsumexp": (MATRIX, lambda x: x.logcumsumexp(0)),
    "cummax": (MATRIX, lambda x: (x.cummax(1).values, x.cummin(0).values)),
    "diff": (MATRIX, lambda x: x.diff(n=2)),
    "softmax": (MATRIX, lambda x: (x.softmax(0), x.log_softmax(1))),
    "masked softmax": ((4, 4), lambda x: (x + CAUSAL).softmax(1)[1:]),
    "layer_norm": (MATRIX, lambda x: F.layer_norm(x, (4,), weights(4), x[0])),
    "group_norm": ((2, 4, 2), lambda x: F.group_norm(x, 2)),
    "batch_norm": (MATRIX, lambda x: F.batch_norm(x, None, None, training=True)),
    "frozen batch_norm": (MATRIX, lambda x: F.batch_norm(x, weights(4), weights(4).exp())),
    "losses": (
        MATRIX,
        lambda x: (F.cross_entropy(x, T([0, 3, 1]), reduction="none"), F.mse_loss(x[0], x[1])),
    ),
    "fft": ((2, 5), lambda x: torch.fft.irfft(torch.fft.rfft(x) * weights(3) * (1 + 2j), 5)),
    "0-d": (
        (),
        lambda x: (x.sum(), x.cumsum(0), x.max(0).values, x.gather(0, T(0)), x.sort().values),
    ),
    # Products
    "mm": (MATRIX, lambda x: x[:, :2] @ x[1:, 2:]),
    "mm fixed": (MATRIX, lambda x: (weights(5, 3) @ x, x @ weights(4, 5, holes=True))),
    "mv": (MATRIX, lambda x: (x[1:] @ x[0], weights(6, 4, holes=True) @ x[0], x[0] @ x[1])),
    "bmm": ((2, 2, 4), lambda x: (x[..., :2] @ x[..., 2:], x @ weights(2, 4, 3, holes=True))),
    "linear": (MATRIX, lambda x: F.linear(x[:1], x[1:], x[0, :2])),
    "added products": (
        (2, 2, 4),
        lambda x: (
            x[..., :2].baddbmm(x[..., 2:], weights(2, 2, 2)),
            x[0, :, :2].addbmm(x[..., 2:], weights(2, 2, 2, holes=True)),
            x[0, 0, :2].addmv(x[1], x[0, 1]),
        ),
    ),
    "einsum": (MATRIX, lambda x: (torch.einsum("ij,kj->ik", x, x), x[0].outer(x[1]))),
    "triangular product": ((3, 3), lambda x: x.tril() @ x.tril()),
    "solve": ((2, 2, 3), lambda x: torch.linalg.solve(x[..., :2], x[..., 2])),
    "triangular solve": (
        (2, 2, 3),
        lambda x: torch.linalg.solve_triangular(weights(2, 2, 2), x, upper=True).sum(1),
    ),
    "sparse solve": (
        (2, 6),
        lambda x: sparse_solve(x[:, :4].sin() + 3 * weights(4), x[:, 4:, None]),
    ),
    "cholesky_solve": (
        (2, 2, 3),
        lambda x: torch.cholesky_solve(x, weights(2, 2, 2).exp()) * x[:, :1, :1],
    ),
    "matrix_exp": ((2, 2, 2), torch.linalg.matrix_exp),
    "old triangular solve": ((2, 2, 3), lambda x: x.triangular_solve(weights(2, 2, 2))[0].sum(1)),
    "conv1d": (LINE, lambda x: F.conv1d(x, weights(4, 1, 2), None, 2, 1, 2, groups=2)),
    "conv2d": (IMAGE, lambda x: F.conv2d(x, weights(2, 2, 3, 2, holes=True), padding=(1, 0))),
    "conv3d": (VOLUME, lambda x: F.conv3d(x, weights(2, 1, 2, 2, 2), stride=(1, 2, 1))),
    "conv kernel": (LINE, lambda x: F.conv1d(x[:1], x[1:, :, :2], x[1, 0, 4:], padding=2)),
    "transposed conv": (
        IMAGE,
        lambda x: F.conv_transpose2d(x, weights(2, 1, 2, 3, holes=True), None, 2, 1, 1, groups=2),
    ),
    "transposed kernel": (LINE, lambda x: F.conv_transpose1d(x[:1], x[1, :, None, :2], stride=3)),
    # Windows
    "avg_pool1d": (LINE, lambda x: F.avg_pool1d(x, 2, ceil_mode=True)),
    "avg_pool2d": (IMAGE, lambda x: F.avg_pool2d(x, (2, 3), 2, 1)),
    "avg_pool3d": (VOLUME, lambda x: F.avg_pool3d(x, 2, 1)),
    "max_pool1d": (LINE, lambda x: F.max_pool1d(x, 2, 1, 1, dilation=2)),
    "max_pool2d": (IMAGE, lambda x: F.max_pool2d(x, 2, ceil_mode=True)),
    "max_pool3d": (VOLUME, lambda x: F.max_pool3d(x, (2, 1, 2))),
    "nearest, doubled": (IMAGE, lambda x: F.interpolate(x, scale_factor=2)),
    "adaptive 2-d": (IMAGE, lambda x: (F.adaptive_avg_pool2d(x, 3), F.adaptive_max_pool2d(x, 4))),
    "adaptive 3-d": (VOLUME, lambda x: (F.adaptive_avg_pool3d(x, 2), F.adaptive_max_pool3d(x, 3))),
    **{
        f"{mode} {len(shape) - 2}-d": (
            shape,
            lambda x, mode=mode: F.interpolate(x, scale_factor=1.4, mode=mode),
        )
        for shape, modes in ((LINE, "linear"), (IMAGE, "bilinear bicubic"), (VOLUME, "trilinear"))
        for mode in f"nearest nearest-exact {modes}".split()
    },
    **{
        f"grid_sample {mode} {len(shape) - 2}-d": (
            shape,
            lambda x, mode=mode: F.grid_sample(
                x, weights(1, *[2] * (x.ndim - 2), x.ndim - 2), mode, align_corners=False
            ),
        )
        for shape, mode in ((IMAGE, "bicubic"), (VOLUME, "bilinear"))
    },
    **{
        f"antialiased {mode}": (
            (1, 1, 2, 9),
            lambda x, mode=mode: F.interpolate(x, (2, 4), mode=mode, antialias=True),
        )
        for mode in ("bilinear", "bicubic")
    },
}

# Their Hessians have entries that vanish only because an output's branches exclude each other.
BRANCHING = {
    *(
        "clamp",
        "where varying",
        "masked_fill",
        "scatter_reduce amax False",
        "scatter_reduce amax True",
    ),
    *("amax", "max", "order", "sort", "cummax", "adaptive 2-d", "adaptive 3-d"),
    *("max_pool1d", "max_pool2d", "max_pool3d"),
}

pytestmark = [
    pytest.mark.filterwarnings("ignore:There is a performance drop"),  # in torch's own ops
    pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated"),
]


def assert_tight(shape, f, at=torch.zeros):
    found = jacobian_sparsity(f)(at(shape, dtype=torch.float64))
    assert_close(
        here(found.to_dense()), ever_nonzero(dense_jacobian, f, shape, here(found.to_dense()))
    )
    x = point(*shape)
    assert_close(sparse_jacobian(f, found)(x).to_dense(), dense_jacobian(f, x))


def assert_hessian_holds(shape, f, tight=False):
    """A loss of all outputs but the first has the right values, and only inputs that share one."""

    def loss(x):
        outputs = f(x)
        y = torch.cat([y.flatten() for y in (outputs if isinstance(outputs, tuple) else [outputs])])
        return (y + weights(len(y)))[1:].sin().sum()

    found = hessian_sparsity(loss)(point(*shape))
    if tight:
        wanted = ever_nonzero(dense_hessian, loss, shape, here(found.to_dense()), points=60)
    else:
        rows = here(jacobian_sparsity(f)(point(*shape)).to_dense())[1:].double()
        wanted = rows.T @ rows > 0
    assert_close(here(found.to_dense()), wanted)
    x = point(*shape)
    assert_close(sparse_hessian(loss, found)(x).to_dense(), dense_hessian(loss, x))


@pytest.mark.parametrize("name", CASES)
def test_jacobian_is_tight(name):
    assert_tight(*CASES[name], at=torch.randn if name == "solve" else torch.zeros)


@pytest.mark.parametrize("name", CASES)
def test_hessian_is_tight(name):
    if name.startswith("grid_sample") and torch.__version__ < "2.13":
        pytest.skip("the oracle, plain autograd, has no second derivative of it in this torch")
    assert_hessian_holds(*CASES[name], tight=name not in BRANCHING)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("scale", [0.013, 0.37, 1.004, 2.0, 2.7])
@pytest.mark.parametrize(("mode", "antialias"), [("bilinear", False), ("bicubic", True)])
def test_interpolation_of_a_long_dim(corners, scale, mode, antialias):
    options = {"mode": mode, "align_corners": corners, "antialias": antialias}

    def f(x):
        return F.interpolate(x.view(1, 1, 1, -1), scale_factor=(1, scale), **options).flatten()

    x = point(170)
    found, wanted = here(jacobian_sparsity(f)(x).to_dense()), torch.func.jacrev(f)(x) != 0
    assert found[wanted].all()
    assert found.equal(wanted) or len(f(x)) == len(x)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((14,), {"size": 46}),
        ((28,), {"size": 92}),
        ((6,), {"scale_factor": 2.05}),
        ((9,), {"scale_factor": 1.05}),
        ((2, 14), {"size": (3, 46)}),
        ((42, 2), {"size": (138, 1)}),
        ((2, 6, 1), {"scale_factor": 2.05}),
    ],
)
def test_nearest_holds_where_torch_s_two_kernels_round_apart(mode, dtype, shape, options):
    def f(x):
        return F.interpolate(x.view(1, 1, *shape), mode=mode, **options).flatten()

    def bare_kernel(x):
        """`transformable` mends `F.interpolate`, but leaves this its own backward kernel."""
        name = "upsample_nearest" if mode == "nearest" else "_upsample_nearest_exact"
        size, scale = options.get("size"), options.get("scale_factor")
        size, scales = [size] if isinstance(size, int) else size, scale and [scale] * len(shape)
        kernel = getattr(torch.ops.aten, f"{name}{len(shape)}d").vec
        return kernel(x.view(1, 1, *shape), size, scales).flatten()

    x = torch.randn(shape, dtype=dtype).flatten()
    forward = torch.stack([f(unit) for unit in torch.eye(len(x), dtype=dtype)], 1)
    assert_close(sparse_jacobian(f)(x).to_dense(), forward)
    backward = dense_jacobian(bare_kernel, x)
    found, wanted = (
        here(jacobian_sparsity(bare_kernel)(x).to_dense()),
        (forward != 0) | (backward != 0),
    )
    assert found[wanted].all()
    assert here(jacobian_sparsity(f)(x).to_dense()).equal(found)
    assert found.equal(wanted) or len(shape) > 1  # Each dim may round either way.


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    "options", [{"size": (2, 46)}, {"scale_factor": (1, 1.05)}, {"scale_factor": (1, 2.05)}]
)
def test_nearest_holds_for_channels_last(mode, options):
    def f(x):
        return F.interpolate(x.view(1, 2, 14, 4).movedim(-1, 1), mode=mode, **options).flatten()

    x = point(2 * 14 * 4)
    forward = torch.stack([f(unit) for unit in torch.eye(len(x), dtype=x.dtype)], 1)
    assert_close(sparse_jacobian(f)(x).to_dense(), forward)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_at_fixed_points(mode, padding, corners):
    grid = torch.cat([1.5 * point(2, 3, 4, 2), torch.randint(-6, 7, (2, 2, 4, 2)) / 4], 1)

    def f(x):
        return F.grid_sample(x, grid, mode, padding, corners)

    x = point(2, 2, 3, 17)
    assert_close(here(jacobian_sparsity(f)(x).to_dense()), dense_jacobian(f, x) != 0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="there it is spelled in gathers, so dense")
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_grid_sample_at_moving_points(mode):
    def f(x):
        image, grid = x[:, :8].view(2, 2, 2, 2), x[:, 8:].view(2, 1, 2, 2)
        grid = torch.cat([grid.tanh(), weights(2, 1, 1, 2)], 2)
        return F.grid_sample(image, grid, mode, align_corners=True)

    assert_tight((2, 12), f)


def test_every_rule_has_a_case(monkeypatch):
    """But for the kernels of other devices, which have theirs in `tests/devices`."""
    used = set()

    def recording(op):
        used.add(RULES.get(name_of(op)))
        return original(op)

    original = tracer.rule_for
    monkeypatch.setattr(tracer, "rule_for", recording)
    for shape, f in CASES.values():
        jacobian_sparsity(f)(point(*shape))
    unused = {rule.__name__ for rule in set(RULES.values()) - used}
    if torch.__version__ < "2.13":  # There `transformable` never keeps grid_sample's own backward.
        unused.remove("sample_backward")
    assert unused == {"linear_backward", "gru_cell_backward", "lstm_cell_backward"}


def test_every_rule_names_an_operator():
    for name in RULES:
        namespace, _, operator = name.partition("::")
        assert hasattr(getattr(torch.ops, namespace), operator), name
