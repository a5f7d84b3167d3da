"""A wide last layer is pruned where that is exact, and only there."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from functx import masked_jacrev
from tests.nesting import loop
from tests.paths import slow_paths

WIDTH = 96


@pytest.fixture
def pruned():
    """A function that says whether every head so far has been pruned."""
    with slow_paths() as messages:
        yield lambda: not messages


def compare(f):
    """Each of two examples has its own rows, and everything is differentiated."""
    shapes = [(2, 3, 4), (WIDTH, 4), (WIDTH,)]
    xs, w, b = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    rows = torch.tensor([[2, -1], [1, 1]])

    def ours(x, rows):
        return masked_jacrev(f, rows, argnums=(0, 1, 2))(x, w, b)

    def plain(x, rows):
        return jacrev(lambda *args: f(*args)[..., rows], (0, 1, 2))(x, w, b)

    wanted = loop(plain, (0, 0))(xs, rows)
    assert_close(loop(ours, (0, 0))(xs, rows), wanted)
    assert_close(vmap(ours)(xs, rows), wanted)


PRUNABLE = {
    "linear": F.linear,
    "bias by name": lambda x, w, b: F.linear(x[0], w, bias=b),
    "addmm": lambda x, w, b: torch.addmm(b, x, w.T),
    "matmul": lambda x, w, b: x @ w.T + b,
    "bias first": lambda x, w, b: b - x[None].matmul(w.T),
    "matrix times vector": lambda x, w, b: w @ x[1] * b,
    "last token": lambda x, w, b: F.linear(x[None], w, b)[0, -1],
    "indexed tokens": lambda x, w, b: F.linear(x, w)[torch.tensor([2, 0]), 5:],
    "image": lambda x, w, b: F.linear(x[0], w, b).sigmoid().view(2, 8, 6).permute(2, 0, 1)[1],
    "transposed": lambda x, w, b: F.linear(x, w, b).t().contiguous()[7:12],
    "soft cap": lambda x, w, b: torch.tanh(F.linear(x, w) / 3.0).double() * 3,
    "activation": lambda x, w, b: 1 - F.softplus(F.linear(x, w, b), beta=2) ** 2,
    "scale of each row": lambda x, w, b: F.linear(x, w) / x.norm(dim=1, keepdim=True) * b[0],
    "used twice": lambda x, w, b: (y := F.linear(x, w)) * y.cos(),
    "beside a softmax": lambda x, w, b: (y := F.linear(x, w)) - y.logsumexp(-1, keepdim=True),
    "tied": lambda x, w, b: F.linear(F.linear(x, w, b).tanh() @ w, w),
    "idle dropout": lambda x, w, b: F.dropout(F.linear(x, w), training=False),
    "inner gradient": lambda x, w, b: F.linear(grad(lambda x: F.linear(x, w).sin().sum())(x), w),
}


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda y: y.view_as(y))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, cotangent: -cotangent)


def after(change):
    """A head, then `change(logits, a view of them)`, then the view."""

    def f(x, w, b):
        y = F.linear(x, w, b)
        last = y[-1]
        change(y, last)
        return last.sin()

    return f


def untracked(x, w, b):
    y = F.linear(x, w, b)
    with torch.no_grad():
        return y * 2


def index_rewritten(x, w, b):
    index = [0]
    y = F.linear(x, w, b)[index]
    index[0] = 1
    return y


def operand_rewritten(x, w, b):
    shift = b.clone()
    y = F.linear(x, w) + shift
    shift.mul_(3)
    return y


def many_steps(x, w, b):
    y = F.linear(x, w, b)
    for _ in range(40):
        y = y.sin()
    return y


PRUNABLE |= {
    "scaled addmm": lambda x, w, b: torch.addmm(b, x, w.T, alpha=2, beta=-3),
    "scaled addmv": lambda x, w, b: torch.addmv(b[:1], w, x[0], alpha=2, beta=-3),
    "matrix as bias": lambda x, w, b: torch.addmm(b * x[:, :1], x, w.T),
    "batch of weights": lambda x, w, b: torch.stack([x, x.sin()]) @ torch.stack([w.T, -w.T]),
    "einsum": lambda x, w, b: torch.einsum("tk,wk->tw", x, w),
    "broadcast up": lambda x, w, b: F.linear(x[0], w) * x[:, :1],
    "repeated tokens": lambda x, w, b: F.linear(x, w)[[1, 1, -1]] * x[:, :1],
    "gathered": lambda x, w, b: F.linear(x, w).gather(-2, (x @ w.T).argsort(0) // 2),
    "negative dims": lambda x, w, b: F.linear(x, w).transpose(-1, -2)[-90:-2:3].permute(-1, 0),
    "quotients": lambda x, w, b: (
        1 / (2 + F.logsigmoid(F.linear(x, w)) ** 2) + b.exp() ** (x[0] @ w.T)
    ),
    "relu in place": lambda x, w, b: F.relu(F.linear(x, w, b), inplace=True),
    "two heads": lambda x, w, b: torch.sub(F.linear(x, w).sin(), F.linear(x.cos(), w, b), alpha=3),
    "inner vmap": lambda x, w, b: vmap(lambda x: F.linear(x, w, b))(x),
    "index rewritten": index_rewritten,
    "operand rewritten": operand_rewritten,
}
UNPRUNABLE = {
    "softmax": lambda x, w, b: F.linear(x, w, b).softmax(-1),
    "narrow": lambda x, w, b: F.linear(x.repeat(3, 1), w[:8], b[:8]).flatten(),
    "custom Function": lambda x, w, b: Reversed.apply(F.linear(x, w, b)),
    "complex": lambda x, w, b: ((x * (1 + 2j)) @ (w.T * (2 - 1j))).real,
    "detached": lambda x, w, b: F.linear(x, w, b).detach(),
    "written to": after(lambda y, last: y.mul_(2)),
    "entry overwritten": after(lambda y, last: y.__setitem__((..., 2), 0.0)),
    "sibling written to": after(lambda y, last: y[:, 1:].add_(1)),
    "written to untracked": after(lambda y, last: y.detach().mul_(2)),
    "hook": after(lambda y, last: y.register_hook(lambda g: 2 * g)),
    "hook on the view": after(lambda y, last: last.register_hook(lambda g: g.roll(1))),
    "hook on the node": after(lambda y, last: y.grad_fn.register_prehook(lambda g: (-g[0],))),
    "no_grad": untracked,
    "many steps": many_steps,
}


@pytest.mark.parametrize("name", PRUNABLE | UNPRUNABLE)
def test_exact_and_pruned_where_it_can_be(name, pruned):
    compare((PRUNABLE | UNPRUNABLE)[name])
    assert pruned() == (name in PRUNABLE)


@pytest.mark.parametrize("chunk_size", [None, 1, 3])
def test_several_outputs(chunk_size, pruned):
    def f(x):
        return [(w @ x).tanh(), x.sin(), w[:0] @ x, torch.ones(2).double(), x.cos() @ w.T]

    x, w = torch.randn(4).double(), torch.randn(WIDTH, 4).double()
    wanted = jacrev(lambda x: [y[-2:] for y in f(x)])(x)
    assert_close(masked_jacrev(f, slice(-2, None), chunk_size=chunk_size)(x), wanted)
    assert pruned()


def test_branches_that_join_again_are_not_all_followed():
    def f(x):
        y = w @ x
        for _ in range(25):
            y = y * y.cos()
        return y

    x, w = torch.randn(4).double(), torch.randn(WIDTH, 4).double()
    assert_close(masked_jacrev(f, [3])(x), torch.autograd.functional.jacobian(f, x)[[3]])


def test_relu_stops_an_infinite_cotangent(pruned):
    def f(x):
        return (w @ x).relu() ** 0.5

    x, w = torch.randn(4).double(), torch.randn(WIDTH, 4).double()
    assert_close(masked_jacrev(f, range(20))(x), torch.autograd.functional.jacobian(f, x)[:20])
    assert pruned()


def test_a_sparse_weight():
    x, w = torch.randn(4, WIDTH), torch.randn(2, 4)
    jacobian = masked_jacrev(lambda x: w.to_sparse() @ x, [3], chunk_size=1)
    assert_close(jacobian(x), jacrev(lambda x: (w @ x)[:, [3]])(x))


def test_a_cast_like_another_tensor():
    x, w = torch.randn(4), torch.randn(WIDTH, 4)
    like = torch.zeros(7, dtype=torch.float64)
    assert_close(masked_jacrev(lambda x: (w @ x).to(like), [3])(x), w[[3]])


def test_an_input_rewritten_after_the_head(pruned):
    def f(x):
        hidden = x.clone()
        y = F.linear(hidden, w).sin()
        hidden.mul_(2)
        return y

    x, w = torch.randn(4), torch.randn(WIDTH, 4)
    assert_close(masked_jacrev(f, [3])(x), jacrev(f)(x)[[3]])
    assert pruned()


def test_autocast_around_the_call_or_inside_f(pruned):
    x, w = torch.randn(4), torch.randn(WIDTH, 4)
    low = torch.autocast("cpu", torch.bfloat16)

    def head(x):
        return F.linear(x, w)

    for jacobian in (low(masked_jacrev(head, [3])), masked_jacrev(low(head), [3])):
        assert_close(jacobian(x), w[[3]].bfloat16().float())
    assert pruned()


def test_the_backward_pass_has_no_product_with_the_head():
    x, w = torch.randn(32), torch.randn(1000, 32)
    with FlopCounterMode(display=False) as counter:
        masked_jacrev(lambda x: F.linear(x[None], w).tanh(), range(8))(x)
    assert counter.get_total_flops() == 2 * w.numel()  # the forward pass


@pytest.mark.parametrize("before", [torch.positive, torch.tanh], ids=["logits", "tanh"])
@pytest.mark.parametrize("kink", [F.relu, F.leaky_relu])
def test_a_value_on_a_kink_stays_on_its_side(before, kink, pruned):
    for _ in range(20):
        x, w = torch.randn(96) / 30, torch.randn(512, 96)

        def f(x, w=w):
            y = before(F.linear(x, w))
            return kink(y - y.detach().topk(5).values[-1])

        top = (w @ x).topk(5).indices
        wanted = torch.autograd.functional.jacobian(lambda x, top=top: f(x)[top], x)
        assert_close(masked_jacrev(f, top)(x), wanted)
    assert pruned()


def test_an_infinite_logit(pruned):
    x, w, shift = torch.randn(4), torch.randn(WIDTH, 4), torch.zeros(WIDTH)
    shift[2] = -torch.inf
    got = masked_jacrev(lambda x: (w @ x + shift).sigmoid(), [2, 3])(x)
    assert_close(got, jacrev(lambda x: (w @ x + shift).sigmoid())(x)[2:4])
    assert pruned()


def test_the_output_does_not_outlive_the_call():
    w, seen = torch.randn(WIDTH, 4), []

    def f(x):
        y = (w @ x).sin()
        seen.append(weakref.ref(y))
        return y

    masked_jacrev(f, [0])(torch.randn(4))
    assert seen[0]() is None


def test_a_language_model(pruned):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 200, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(
        **sizes, bos_token_id=0, eos_token_id=0, attn_implementation="eager"
    )
    model = transformers.GPT2LMHeadModel(config).double().eval()
    xs, tokens = torch.randn(2, 1, 5, 8, dtype=torch.float64), torch.tensor([[7, 199], [3, 50]])

    def ours(x, tokens):  # The output also holds a cache, which is no tensor.
        return masked_jacrev(lambda x: model(inputs_embeds=x), {"logits": (-1, tokens)})(x)

    def plain(x, tokens):
        return {"logits": jacrev(lambda x: model(inputs_embeds=x).logits[:, -1, tokens])(x)}

    got = vmap(ours)(xs, tokens)
    assert_close(got, loop(plain, (0, 0))(xs, tokens))
    assert pruned()


def test_write_through_data_that_was_taken_before_the_head():
    layer = torch.nn.Linear(3, 64).double()

    def f(v):
        shift = v.sum().expand(64).clone()
        alias = shift.data
        y = layer(v) + shift
        alias.mul_(3)
        return y.tanh()

    x = torch.randn(3).double()
    wanted = torch.func.jacrev(f)(x)[[3, 7]]
    torch.testing.assert_close(masked_jacrev(f, [3, 7])(x), wanted)


COMPILED = {
    "linear": (lambda x, w, b: F.linear(x[0], w, b), True),
    **{name: (PRUNABLE[name], True) for name in ("matmul", "last token", "image", "activation")},
    **{name: (PRUNABLE[name], True) for name in ("scaled addmm", "indexed tokens")},
    **{name: (UNPRUNABLE[name], False) for name in ("softmax", "written to", "hook")},
}


@pytest.mark.parametrize("name", COMPILED)
def test_compiled(name):
    if name == "hook" and torch.__version__ < "2.13":
        pytest.skip("there torch compiles a hook with no vmap rule and wrong second derivatives")
    f, prunes = COMPILED[name]
    xs, w, b = (torch.randn(shape).double() for shape in [(2, 3, 4), (WIDTH, 4), (WIDTH,)])
    w.requires_grad_()
    rows, sizes = torch.tensor([[2, -1, 0, 5], [1, 1, 3, 4]]), []

    def note_sizes(graph, _):
        values = [node.meta.get("val") for node in graph.graph.nodes]
        sizes.extend(x.numel() for x in values if isinstance(x, torch.Tensor))
        return make_boxed_func(graph)

    def plain(x, rows):
        return jacrev(lambda x: f(x, w, b)[..., rows])(x)

    torch.compiler.reset()
    ours = vmap(lambda x, rows: masked_jacrev(f, rows)(x, w, b))
    backend = aot_autograd(fw_compiler=note_sizes, bw_compiler=lambda g, _: make_boxed_func(g))
    got = torch.compile(ours, backend=backend, fullgraph=True)(xs, rows)
    wanted = loop(plain, (0, 0))(xs, rows)
    assert_close(got, wanted)
    assert_close(*(torch.autograd.grad(J.sin().sum(), w) for J in (got, wanted)))
    cotangents_of_the_head = got[..., 0, 0].numel() * WIDTH
    assert (max(sizes) < cotangents_of_the_head) == prunes
