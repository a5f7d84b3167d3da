"""`vmap` on either side of the other transforms, and of itself."""

import pytest
import torch
from torch.func import functional_call, functionalize, grad, jacfwd, jacrev, linearize
from torch.testing import assert_close

import functx
from functx import vmap
from tests import nesting
from tests.vmap.plain import counted, looped, one_at_a_time, randn, with_gradients

IDS = torch.tensor([0, 2, 1, 2, 0, 1, 1])


def branching(x, w, i):
    """Each side is NaN for the samples of the others."""
    out = torch.zeros(2, dtype=x.dtype)
    if i == 0:
        out[0] = (x[i].exp() * (1 - 2 * i)).sqrt() * w[0]
    elif i == 1:
        out[i] = (w[1].exp() * (1.5 - i) * (i - 0.5)).log() * x[i]
    else:
        out += (x[:i].exp().sum() * w.exp() * (i - 1.5)).sqrt()
    return out


def plain(x, w):
    return looped(branching, x, w, IDS, in_dims=(0, None, 0))


def test_laws():
    def ours(x, w):
        return vmap(branching, (0, None, 0))(x, w, IDS)

    args = randn(7, 3), randn(2)
    nesting.assert_nests(ours, plain, *args, depth=2)
    nesting.assert_each_argument(ours, plain, *args)
    nesting.assert_autograd(ours, plain, *args)
    nesting.assert_duals_inside_transforms(ours, plain, *args)
    nesting.assert_threads(ours, *args)
    nesting.assert_dtypes(ours, plain, *args)
    nesting.assert_compiles(ours, plain, *args)
    nesting.assert_finite_differences(ours, *args)


def test_laws_where_torchs_vmap_would_do():
    def f(x, w):
        return (x * w).sin().sum() * w

    args, in_dims = (randn(3, 2), randn(2)), (0, None)
    nesting.assert_lawful(vmap(f, in_dims), nesting.loop(f, in_dims), *args, fullgraph=True)


def test_a_compiled_call_falls_back_on_a_branch():
    def f(x):
        return x.log() if x > 0 else 1.0

    x = torch.tensor([2.0, -1, 3])
    assert_close(torch.compile(vmap(f), backend="aot_eager")(x), torch.where(x > 0, x.log(), 1))


def of_both(x, y):
    total = torch.zeros((), dtype=x.dtype)
    if x > 0:
        total += x.sqrt()
    if y > 0:
        total += y.log() * x
    while total + x * y > 0.3:
        total = total - (total + x * y).sqrt()
    return total


@pytest.mark.parametrize("between", [lambda f: f, jacrev, jacfwd])
def test_nested_in_itself(between):
    def with_mapper(mapper):
        inner = lambda x, ys: mapper(of_both, (None, 0))(x, ys)  # noqa: E731
        return mapper(between(inner), (0, None))

    args = randn(4).repeat(2), randn(3).repeat(2)
    got = with_gradients(with_mapper(vmap), args)
    assert_close(got, with_gradients(with_mapper(nesting.loop), args))


def test_nested_without_branches_runs_once():
    f, x = counted(lambda x, i: x[i]), randn(3, 7, 3)
    assert_close(vmap(vmap(f), (0, None))(x, IDS), x[:, torch.arange(7), IDS])
    assert f.runs == 1


def test_an_outer_vmap_of_torch_is_exact_or_raises():
    x = randn(5)
    f = vmap(lambda x: x.sqrt() if x > 0 else x)
    assert_close(torch.vmap(f)(torch.stack([x, 2 * x])), torch.stack([f(x), f(2 * x)]))
    with pytest.raises(ValueError, match=r"samples of torch's vmap.*use functx\.vmap"):
        torch.vmap(f)(torch.stack([x, -x]))


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")  # linearize's own
def test_functionalize_and_linearize():
    x, w = randn(7, 3), randn(2)
    assert_close(functionalize(vmap(lambda x: x.log() if x > 0 else x))(w), w.log().where(w > 0, w))
    push = linearize(lambda x: vmap(lambda x, i: x[i].sin())(x, IDS), x)[1]
    assert_close(push(torch.ones_like(x)), x[torch.arange(7), IDS].cos())


def test_around_and_inside_functx():
    x, w = randn(7, 3), randn(2)
    J = torch.autograd.functional.jacobian(plain, (x, w))[1]
    mapped, rest = vmap(branching, (0, None, 0)), ((0, None, 0),)
    assert_close(functx.masked_jacrev(mapped, [-1], argnums=1)(x, w, IDS), J[:, -1:])
    assert_close(
        vmap(functx.masked_jacrev(branching, [-1], argnums=1), *rest)(x, w, IDS), J[:, -1:]
    )
    with one_at_a_time():  # Detection traces, and a trace has no values to group by.
        pattern = functx.jacobian_sparsity(mapped, 1)(x, w, IDS)
    assert_close(functx.sparse_jacobian(mapped, pattern, 1)(x, w, IDS).to_dense(), J.flatten(0, 1))
    of_rows = functx.dedup(lambda x, i: mapped(x, w, i), dim=0)
    assert_close(of_rows(x.repeat(2, 1), IDS.repeat(2)), plain(x, w).repeat(2, 1))
    per_sample = functx.per_sample_jacrev(lambda w, x, i: mapped(x, w, i))
    got = per_sample(w, torch.stack([x, x.flip(0)]), torch.stack([IDS, IDS.flip(0)]))
    assert_close(got, torch.stack([J, J.flip(0)]))


SIZES = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1}
LAYERS = {**SIZES, "num_attention_heads": 2, "intermediate_size": 8}
MODELS = {
    "BertForMaskedLM": LAYERS,
    "GPT2LMHeadModel": {**SIZES, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0},
    "LlamaForCausalLM": LAYERS,
    "T5ForConditionalGeneration": {
        **{"vocab_size": 30, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
        "decoder_start_token_id": 0,
    },
}


def stock(name, options):
    kind = getattr(pytest.importorskip("transformers"), name)
    return kind(kind.config_class(**options)).double().eval()


@pytest.mark.parametrize("name", MODELS)
def test_maml_over_tasks_with_their_own_masks(name):
    model, ids = stock(name, MODELS[name]), torch.randint(30, (3, 2, 5))
    masks = (torch.arange(5) < torch.tensor([[5, 5], [3, 5], [2, 4]])[..., None]).long()

    def loss(params, ids, mask):
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids}
        return functional_call(model, params, (), batch).loss

    @counted
    def adapted(params, ids, mask):
        slopes = grad(loss)(params, ids, mask)
        return loss({key: w - 0.1 * slopes[key] for key, w in params.items()}, ids.flip(0), mask)

    def by_hand(params, ids, mask):
        slopes = torch.autograd.grad(loss(params, ids, mask), [*params.values()], create_graph=True)
        stepped = {key: w - 0.1 * g for (key, w), g in zip(params.items(), slopes, strict=True)}
        return loss(stepped, ids.flip(0), mask)

    got = grad(lambda p: vmap(adapted, (None, 0, 0))(p, ids, masks).sum())(functx.params_of(model))
    assert adapted.runs <= 2
    params = dict(model.named_parameters())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        total = sum(by_hand(params, *task) for task in zip(ids, masks, strict=True))
    wanted = torch.autograd.grad(total, [*params.values()])
    assert_close([*got.values()], [*wanted], rtol=1e-4, atol=1e-5)  # They take losses in float32.


def test_an_ensemble_of_mambas():
    models = [stock("MambaForCausalLM", {**SIZES, "state_size": 4}) for _ in range(3)]
    ids, params = torch.randint(30, (2, 5)), torch.func.stack_module_state(models)[0]
    got = vmap(lambda p: functional_call(models[0], p, ids).logits)(params)
    assert_close(got, torch.stack([model(ids).logits for model in models]))
