import collections
import dataclasses
import math
import pickle
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.testing import assert_close

from functx import Unravel, params_of, ravel_pytree, unravel
from functx._torch.trees import torch_pytree
from tests import nesting

A, B = torch.arange(6.0).double().view(2, 3) / 4, torch.tensor([0.5, -1.0]).double()
Point = collections.namedtuple("Point", "y x")


@dataclasses.dataclass
class Pair:
    second: object
    first: object


torch.export.register_dataclass(Pair)


def test_ravel_nests():
    nesting.assert_lawful(
        lambda a, b: ravel_pytree({"z": a, "a": [b, None]})[0],
        lambda a, b: torch.cat([a.flatten(), b]),
        *(A, B),
        fullgraph=True,
    )


def test_ravel_with_like_and_an_integer_leaf_nests():
    like = {"a": torch.ones(2), "z": torch.ones(())}
    sides = (
        lambda z, a: ravel_pytree({"z": z, "a": a}, like=like)[0],
        lambda z, a: torch.cat([a.to(z.dtype), z[:, None]], -1),
    )
    nesting.assert_lawful(*sides, B, torch.arange(4).view(2, 2), fullgraph=True)
    nesting.assert_generates_code(*sides, B, torch.arange(4).view(2, 2), fullgraph=True)


@pytest.mark.parametrize("made_outside", [False, True])
def test_unravel_nests(made_outside):
    like = {"z": torch.ones(1, 2).half(), "a": Point(torch.ones(()).half(), [])}
    like = ravel_pytree(like)[1] if made_outside else like
    nesting.assert_lawful(
        lambda x: unravel(x, like),
        lambda x: {"z": x[:, None, :2], "a": Point(x[:, 2], [])},
        A,
        fullgraph=True,
    )


def test_round_trip_of_any_container_compiles_whole():
    def round_trip(a, b):
        flat, restore = ravel_pytree(Pair(collections.OrderedDict(b=b, n=None), (a,)))
        return restore(2 * flat)

    torch.compiler.reset()
    got = torch.compile(round_trip, fullgraph=True, backend="aot_eager")(A, B)
    assert_close([got.second["b"], got.first], [2 * B, (2 * A,)])


DTYPES = [
    torch.bool,
    torch.int8,
    torch.int64,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.cfloat,
]
LEAVES = st.builds(
    lambda shape, dtype: (torch.arange(math.prod(shape)) % 9).view(shape).to(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(DTYPES),
)
TREES = st.recursive(
    LEAVES | st.none(),
    lambda trees: (
        st.lists(trees, max_size=3)
        | st.builds(Point, trees, trees)
        | st.dictionaries(st.sampled_from(["b", "a", "a.b", "'a'.'b'", "0", 0]), trees, max_size=3)
    ),
    max_leaves=8,
)


@given(TREES)
def test_round_trip_is_exact(tree):
    flat, restore = ravel_pytree(tree)
    for like in (tree, restore, pickle.loads(pickle.dumps(restore))):
        assert_close(unravel(flat, like), tree, rtol=0, atol=0)
    leaves = [x for x in torch_pytree.tree_leaves(tree) if x is not None]
    assert flat.shape == (restore.size,)
    for leaf, part in zip(leaves, restore.slices.values(), strict=True):
        assert torch.equal(flat[part], leaf.flatten().to(flat.dtype))


def test_order_is_that_of_parameters_to_vector():
    net = nn.Sequential(*[nn.Linear(2, 2) for _ in range(11)])
    assert torch.equal(
        ravel_pytree(params_of(net))[0], nn.utils.parameters_to_vector(net.parameters())
    )


def test_order_does_not_depend_on_imports_and_optree_s_own_is_untouched():
    program = (
        "import torch.utils._cxx_pytree, optree, functx\n"
        "assert functx.ravel_pytree({'b': 1, 'a': 2})[0].tolist() == [1, 2]\n"
        "assert optree.tree_leaves({'b': 1, 'a': 2}) == [2, 1]"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_gradient_flows_through_unravel():
    layer = nn.Linear(2, 1)
    flat = torch.tensor([1.0, 2.0, 5.0], requires_grad=True)
    y = functional_call(layer, unravel(flat, params_of(layer)), torch.tensor([3.0, 4.0]))
    y.square().sum().backward()
    assert flat.grad.tolist() == [96, 128, 32]


def test_per_sample_gradients_become_a_matrix():
    params = {"w": torch.ones(2), "b": torch.tensor(0.0)}
    loss = grad(lambda p, x: (p["w"] @ x + p["b"]) ** 2)
    gradients = vmap(loss, (None, 0))(params, torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    for flat, restore in (
        ravel_pytree(gradients, batch_dims=1),
        ravel_pytree(dict(reversed(gradients.items())), like=params),
        ravel_pytree(gradients, like=ravel_pytree(params)[1]),
    ):
        assert flat.tolist() == [[6, 12, 6], [42, 56, 14]]
        assert_close(restore(flat), gradients)
        assert_close(restore(flat[0]), {k: g[0] for k, g in gradients.items()})


def test_empty_batch():
    flat, restore = ravel_pytree([torch.ones(0, 2, 3), torch.ones(0)], batch_dims=1)
    assert [x.shape for x in (flat, *restore(flat))] == [(0, 7), (0, 2, 3), (0,)]


def test_unravel_gives_views_and_ravel_a_copy():
    flat = torch.zeros(8, 3).T
    unravel(flat, {"w": A, "b": B})["w"].fill_(1)
    assert flat.sum(0).tolist() == [3] * 6 + [0] * 2
    assert ravel_pytree(B)[0].data_ptr() != B.data_ptr()


def test_other_flat_types_are_kept():
    _, restore = ravel_pytree([B, B.float()])
    assert [x.dtype for x in restore(torch.ones(4).double())] == [torch.float64, torch.float32]
    assert [x.dtype for x in restore(torch.ones(4).cdouble())] == [torch.cdouble] * 2


@pytest.mark.parametrize(
    "run", [lambda f: f, vmap, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")]
)
def test_integer_that_would_not_survive(run):
    def round_trip(n, dtype=None):
        flat, restore = ravel_pytree({"n": n, "w": torch.tensor(0.5)}, dtype=dtype)
        return restore(flat)["n"]

    n = torch.tensor([16777217])
    with pytest.raises(ValueError, match=r"leaf 'n'.*16777217.*dtype=torch\.float64"):
        run(round_trip)(n)
    assert torch.equal(run(lambda n: round_trip(n, torch.float64))(n), n)


@pytest.mark.parametrize(
    ("value", "source", "dtype"),
    [
        (2**63 - 1, torch.int64, torch.float64),
        (-(2**31), torch.int32, torch.float16),
        (257, torch.int16, torch.bfloat16),
        (-1, torch.int8, torch.uint8),
        (200, torch.uint8, torch.int8),
        (2, torch.int64, torch.bool),
    ],
)
def test_integers_at_the_edges_of_a_type(value, source, dtype):
    with pytest.raises(ValueError, match=f"holds the integer {value}"):
        ravel_pytree([torch.tensor(value, dtype=source)], dtype=dtype)


def test_containers():
    p, q = nn.Parameter(torch.tensor([1.0])), nn.Parameter(torch.tensor([2.0]))
    tree = [
        nn.ParameterDict([("z", p), ("a", q)]),
        nn.ParameterList([q]),
        types.MappingProxyType({"y": p}),
        collections.UserDict(z=q, a=p),
        collections.defaultdict(list, z=p, a=q),
        collections.deque([p]),
        Pair(q, {"k": p}),
        torch.tensor([[3.0]]).max(0),
    ]
    flat, restore = ravel_pytree(tree)
    assert flat.tolist() == [1, 2, 2, 1, 2, 1, 1, 2, 1, 2, 1, 3, 0]
    assert [type(x) for x in restore(flat)] == [dict, list, dict, dict, *map(type, tree[4:])]
    assert list(restore.slices)[-4:-2] == ["6.second", "6.first.k"]


def test_model_output():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    flat, restore = ravel_pytree(outputs.BaseModelOutput(A, hidden_states=(B,)))
    back = pickle.loads(pickle.dumps(restore))(flat)
    assert_close([back.last_hidden_state, back.hidden_states], [A, (B,)])
    assert list(restore.slices) == ["last_hidden_state", "hidden_states.0"]


def test_arrays_and_numbers():
    flat, restore = ravel_pytree({"a": np.arange(2.0)[::-1], "b": 0.1})
    assert flat.tolist() == [1, 0, 0.1]
    assert restore([1.0, 2.0, 3.0])["b"] == restore(np.array([1.0, 2.0, 3.0]))["b"] == 3


def test_sparse_gradient_is_ravelled_as_dense():
    assert ravel_pytree([A.to_sparse(), B])[0].tolist() == [*A.flatten(), *B]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_autocast_changes_no_type(dtype):
    with torch.autocast("cpu"):
        assert ravel_pytree([A.to(dtype), B.to(dtype)])[0].dtype == dtype


def test_fields_of_torch_s_return_types_are_names():
    assert list(ravel_pytree(A.max(0))[1].slices) == ["values", "indices"]


def test_colliding_paths_are_escaped():
    _, restore = ravel_pytree({"a.b": B, "a": {"b": B}, "c": B})
    assert restore.slices == {"'a.b'": slice(0, 2), "'a'.'b'": slice(2, 4), "c": slice(4, 6)}


def test_stored_unravel_opens():
    restore = pickle.loads((Path(__file__).parent / "stored" / "unravel_1.pickle").read_bytes())
    assert isinstance(restore, Unravel)
    tree = restore(torch.arange(8.0))
    assert_close(tree["z"], [torch.tensor([[0.0, 1.0], [2.0, 3.0]]), None, (torch.tensor(4),)])
    assert_close(tree["a"].second, torch.tensor([5.0, 6.0]).half())
    assert_close(tree["a"].first, collections.OrderedDict(k=torch.tensor(7.0)))


def test_newer_format_is_refused():
    restore = ravel_pytree(B)[1]
    with pytest.raises(ValueError, match="upgrade functx"):
        restore.__setstate__(restore.__getstate__() | {"format": 2})


def test_params_of():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False)).eval()
    net[1].weight = net[0].weight
    net[0].bias.requires_grad_(False)
    params = params_of(net)
    assert list(params) == ["0.weight", "1.bias"]
    assert not any(p.requires_grad for p in params.values())
    assert_close(functional_call(net, params, torch.ones(1, 2)), net(torch.ones(1, 2)))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: unravel(x, [A, B]), ValueError, r"\[\.\.\., 8\].*shape \(2, 3\)"),
        (lambda x: unravel(x.sum(), x.sum()), ValueError, r"\[\.\.\., 1\]"),
        (lambda x: unravel({"a": x}, x), TypeError, "flat must be a tensor"),
        (lambda x: ravel_pytree({"a": x}, like={"b": A}), ValueError, r"lacks.*'b'.*extra.*'a'"),
        (lambda x: ravel_pytree({"a": x}, like={"a": A.T}), ValueError, "leaf 'a' of tree has"),
        (lambda x: ravel_pytree([x, x.T], batch_dims=1), ValueError, "leaf '1'.*same leading"),
        (lambda x: ravel_pytree(x, batch_dims=3), ValueError, "fewer than the 3"),
        (lambda x: ravel_pytree(x, batch_dims=-1), ValueError, "batch_dims must be at least 0"),
        (lambda x: ravel_pytree(x, like=A, batch_dims=1), ValueError, "both like and batch_dims"),
        (lambda x: ravel_pytree([x, "a"]), TypeError, "leaf '1' of tree must be a tensor"),
        (lambda x: ravel_pytree(nn.PReLU()), TypeError, "params_of"),
        (lambda x: ravel_pytree(iter([x])), TypeError, r"type list_iterator; pass list\("),
        (lambda x: ravel_pytree({"a": x}.values()), TypeError, r"type dict_values; pass list\("),
        (lambda x: ravel_pytree(x, dtype=torch.int64), TypeError, "cannot hold"),
        (lambda x: ravel_pytree([x.long(), B.to(torch.uint32)]), TypeError, "cannot promote"),
        (lambda x: ravel_pytree(x, dtype="float"), TypeError, "dtype must be"),
        (lambda x: ravel_pytree([x, B.to("meta")]), ValueError, "one device"),
        (lambda x: params_of({"a": x}), TypeError, "must be an nn.Module"),
        (lambda x: params_of(nn.LazyLinear(1)), ValueError, "call the module once"),
    ],
)
def test_bad_input(call, error, message, batched):
    with pytest.raises(error, match=message):
        vmap(call)(A[None]) if batched else call(A)


@pytest.mark.parametrize("count", [1, 2])
def test_vector_is_a_copy_and_several_leaves_are_joined_in_one_call(count):
    leaves = [torch.ones(2, 3) for _ in range(count)]
    with torch.profiler.profile(acc_events=True) as profile:
        flat = ravel_pytree(leaves)[0]
    calls = [event.name for event in profile.events()]
    assert calls.count("aten::flatten_dense_tensors") == count - 1
    flat.zero_()
    assert leaves[0].all()
