"""`SampleJacobian` as an object. The zoo checks the values of its members."""

import pickle

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from functx import ntk, per_sample_jacrev, per_sample_linearize, per_sample_norms, ravel_pytree
from tests.per_sample.zoo import assert_stands_for, gram, looped_jacobian, randn, weights


def net(p, x):
    return p["w2"] @ (p["w1"] @ x + p["b"]).tanh()


@pytest.fixture
def params():
    return weights(w1=(9, 8), b=(9,), w2=(6, 9))


def test_outputs_and_aux_come_from_the_only_run(params):
    calls, x = [], randn(4, 8)

    def f(p, x):
        calls.append(1)
        return {"y": net(p, x), "other": x}, {"n": 3, "x": x}

    y, J, aux = per_sample_linearize(f, {"y": [4, 1]}, has_aux=True)(params, x)
    assert_close(y, vmap(net, (None, 0))(params, x)[:, [4, 1]])
    assert_close(aux, {"n": 3, "x": x})
    assert_stands_for(J, looped_jacobian(net, params, (x,))[:, [4, 1]], params)
    assert len(calls) == 1


def test_is_a_pytree(params):
    x = randn(2, 4, 8)
    dense = torch.stack([looped_jacobian(net, params, (own,)) for own in x])
    _, stacked = vmap(per_sample_linearize(net), (None, 0))(params, x)
    assert_close(vmap(lambda J: J.gram())(stacked), vmap(gram)(dense, dense))
    with pytest.raises(ValueError, match="under vmap"):
        stacked.norms()
    J = tree_map(lambda leaf: leaf[1], stacked)
    assert_stands_for(J, dense[1], params)
    assert_stands_for(tree_map(lambda leaf: leaf[1:3], J), dense[1, 1:3], params)
    assert_stands_for(pickle.loads(pickle.dumps(tree_map(torch.clone, J))), dense[1], params)
    assert sum(leaf.numel() for leaf in tree_leaves(J)) < dense[1].numel() / 4


def test_members_work_inside_transforms(params):
    x, v, w = randn(4, 8), randn(3, 135), randn(3, 4, 6)
    J, dense = per_sample_linearize(net)(params, x)[1], looped_jacobian(net, params, (x,))
    assert_close(vmap(J.jvp)(v), torch.einsum("bop,kp->kbo", dense, v))
    assert_close(ravel_pytree(vmap(J.vjp)(w), batch_dims=1)[0], torch.tensordot(w, dense, 2))
    assert_close(grad(lambda v: (J.jvp(v) * w[0]).sum())(params), J.vjp(w[0]))
    compiled = torch.compile(lambda J, w: (J.vjp(w), J.gram()), backend="aot_eager", fullgraph=True)
    assert_close(compiled(J, w[0]), (J.vjp(w[0]), J.gram()))


def test_complex_vectors_and_weights(params):
    x, v, w = randn(4, 8), randn(135) + 1j * randn(135), randn(4, 6) + 1j * randn(4, 6)
    J, dense = per_sample_linearize(net)(params, x)[1], looped_jacobian(net, params, (x,)) + 0j
    assert_close(J.jvp(v), dense @ v)
    assert_close(ravel_pytree(J.vjp(w))[0], torch.tensordot(w, dense, 2))
    assert_close(ravel_pytree(J.square_sum(w))[0], torch.tensordot(w, dense**2, 2))


def test_a_lone_parameter_and_lists():
    w, x = randn(2, 3), randn(4, 3)
    J = per_sample_linearize(torch.matmul)(w, x)[1]
    for v in (w, w.flatten(), w.numpy(force=True), w.flatten().tolist()):
        assert_close(J.jvp(v), x @ w.T)
    assert_close(J.vjp([[1, 0]] * 4), torch.stack([x.sum(0), 0 * x[0]]))


def test_a_later_step_of_the_optimizer_does_not_change_it():
    params, x = weights(a=(20, 20), b=(20, 1)), randn(3)
    J = per_sample_linearize(lambda p, x: (p["a"] @ p["b"]).sum() * x)(params, x)[1]
    before = J.to_dense()
    params["b"].zero_()
    assert_close(J.to_dense(), before)


def test_gram_of_two_matches_parameters_by_name(params):
    x, other = randn(4, 8), randn(3, 8)
    J = per_sample_linearize(net)(params, x)[1]
    J2 = per_sample_linearize(net, [0, 1])(dict(reversed(params.items())), other)[1]
    assert_close(J.gram(J2), ntk(net)(params, x, against=(other,))[..., :2])
    with pytest.raises(ValueError, match=r"shape \(6,\) for some samples and \(2,\)"):
        J.gram(J2, trace=True)


def test_bad_arguments(params):
    x = randn(4, 8)
    J = per_sample_linearize(net)(params, x)[1]
    for member in (J.vjp, J.square_sum):
        with pytest.raises(ValueError, match=r"shape of the outputs, \(4, 6\), got .* \(4,\)"):
            member(randn(4))
    with pytest.raises(ValueError, match=r"flat vector of shape \(135,\), got .* \(134,\)"):
        J.jvp(randn(134))
    with pytest.raises(ValueError, match=r"lacks the leaves \['w2'\]"):
        J.jvp({"w1": params["w1"], "b": params["b"]})
    with pytest.raises(ValueError, match="leaf 'w1' of tree has shape"):
        J.jvp(params | {"w1": params["w1"].T})
    with pytest.raises(TypeError, match="other must be a SampleJacobian"):
        J.gram(J.to_dense())
    narrow = per_sample_linearize(net)(params | {"w2": params["w2"][:2]}, x)[1]
    with pytest.raises(ValueError, match=r"'w2' has the shape \(6, 9\) in one and \(2, 9\)"):
        J.gram(narrow)


def test_keyword_batches_reach_f_and_the_mask(params):
    def f(p, x, *, shift, label, squash):
        return net(p, x + shift).tanh() if squash else net(p, x + shift)

    def mask(x, *, label, **_):
        return label

    x, named = randn(4, 8), {"shift": randn(4), "label": [5, 0, 2, 2], "squash": False}
    J = looped_jacobian(net, params, (x + named["shift"][:, None],))[range(4), named["label"]]
    assert_close(per_sample_jacrev(f, mask, flat=True)(params, x, **named), J)
    assert_close(per_sample_norms(f, mask)(params, x=x, **named), J.norm(dim=-1))
    others = {"shift": named["shift"][:2], "label": [5, 0]}
    kernel, wanted = ntk(f, mask), J @ J[:2].T
    assert_close(kernel(params, x=x, **named, against={"x": x[:2], **others}), wanted)
    assert_close(kernel(params, x, **named, against=(x[:2], others)), wanted)
    with pytest.raises(ValueError, match=r"against has the keys \[\], but the batch has"):
        kernel(params, x, **named, against=(x[:2],))
    with pytest.raises(ValueError, match="leaf 'shift' of batch holds 2 samples"):
        kernel(params, x, **named | others)


@pytest.mark.filterwarnings("ignore:.* ran the samples one at a time")
def test_a_number_in_aux_cannot_differ_between_samples(params):
    with pytest.raises(ValueError, match="return it as a tensor"):
        per_sample_linearize(lambda p, x: (net(p, x), x[0].item()), has_aux=True)(
            params, randn(2, 8)
        )
