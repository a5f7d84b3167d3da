"""The shared harness: a function against its plain spelling, under everything it must nest with.

`f` and `plain` take the same tensors and return a tree of tensors. Floating arguments are float64.
The plain side is never run under `vmap`, only in a Python loop, so it may read ids and masks.

    assert_lawful(lambda ids, w: bincount(ids, w, length=4), plain_bincount, ids, w)
"""

import itertools
import shutil
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

from functx._core.pytree import flatten, tree_map

TRANSFORMS = ("vmap", "grad", "jacrev", "jacfwd")
DIRECTIONS = 2  # Nested derivatives are taken along this many random directions in the inputs.


def assert_lawful(f, plain, *args, wrt=None, batched=None, fullgraph=False, finite_diff=True):
    """Every check below. `wrt` and `batched` list the arguments to differentiate and to batch.

    `fullgraph` says that no shape depends on data, and adds the check on the meta device.
    """
    assert_nests(f, plain, *args, wrt=wrt, batched=batched)
    assert_each_argument(f, plain, *args, wrt=wrt, batched=batched)
    assert_autograd(f, plain, *args, wrt=wrt)
    assert_duals_inside_transforms(f, plain, *args, wrt=wrt, batched=batched)
    assert_threads(f, *args, wrt=wrt)
    assert_dtypes(f, plain, *args, wrt=wrt)
    assert_compiles(f, plain, *args, wrt=wrt, batched=batched, fullgraph=fullgraph)
    if fullgraph:
        assert_stays_on_meta(f, *args, wrt=wrt)
    if finite_diff:
        assert_finite_differences(f, *args, wrt=wrt)


def assert_nests(f, plain, *args, wrt=None, batched=None, depth=3):
    """Every stack of vmap, grad, jacrev and jacfwd, up to `depth`.

    Stacks that differ only in the mode of a Jacobian have one answer, which is found once.
    """
    answers = {}
    wrt, batched = _floating(args, wrt), _all(args, batched)
    origin = torch.zeros(DIRECTIONS, dtype=torch.float64, device=args[0].device)
    for length in range(depth + 1):
        for stack in itertools.product(TRANSFORMS, repeat=length):

            def run(g, mapper, stack=stack):
                g = _along_directions(g, wrt, summarize=len(stack) > 2)
                for level, name in enumerate(reversed(stack)):
                    g = _apply(name, g, mapper, batched, in_dim=-(level % 2))
                return g(origin, *args)

            twin = tuple(name.replace("jacfwd", "jacrev") for name in stack)
            if twin not in answers:
                answers[twin] = _quietly(run, plain, loop)
            _compare_with(answers[twin], run, f, "(".join([*stack, "f"]) + ")" * length)


def assert_each_argument(f, plain, *args, wrt=None, batched=None):
    """Each argument batched or differentiated alone, and each pair in a mixed derivative."""
    wrt, batched = _floating(args, wrt), _all(args, batched)
    for i, in_dim in itertools.product(batched, (0, -1)):

        def over(g, mapper, i=i, in_dim=in_dim):
            return _over_variants(g, mapper, [i], in_dim)

        _compare(lambda g, m: over(g, m)(*args), f, plain, f"vmap of argument {i} at {in_dim}")
        for j in wrt if in_dim == 0 else ():
            label = f"grad of argument {j} and vmap of argument {i}"
            _compare(lambda g, m, j=j: over(grad(_loss(g), j), m)(*args), f, plain, label)
            _compare(lambda g, m, j=j: grad(_loss(over(g, m)), j)(*args), f, plain, label)
    for i in wrt:

        def products(g, _, i=i):
            def alone(x):
                return _vector(g(*args[:i], x, *args[i + 1 :]))

            y, pull = vjp(alone, args[i])
            pushed = jvp(alone, (args[i].contiguous(),), (_uneven(args[i]),))
            return y, pull(_uneven(y)), pushed, hessian(_loss(g), i)(*args)

        _compare(products, f, plain, f"vjp, jvp and hessian of argument {i}")
    for (i, j), outer in itertools.product(itertools.permutations(wrt, 2), (jacrev, jacfwd)):

        def mixed(g, _, i=i, j=j, outer=outer):
            return outer(grad(_loss(g), j), i)(*args)

        _compare(mixed, f, plain, f"{outer.__name__} of argument {i} of grad of argument {j}")


def assert_autograd(f, plain, *args, wrt=None):
    """Plain autograd to second order, dual tensors, the no-grad modes, and strided input."""
    wrt = _floating(args, wrt)
    before = [arg.clone() for arg in args]
    _compare(lambda g, _: g(*args), f, plain, "values")
    _compare(lambda g, _: g(*map(_strided, args)), f, plain, "non-contiguous input")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            result = f(*_tracked(args, wrt))
        _assert_same(result, _quietly(plain, *args), mode.__name__)
    for chosen in dict.fromkeys([wrt, *((i,) for i in wrt)]) if wrt else ():
        _compare(lambda g, _, c=chosen: _backward(g, args, c), f, plain, f"backward of {chosen}")

        def second_order(g, _, chosen=chosen):
            inputs = _tracked(args, chosen)
            leaves = [inputs[i] for i in chosen]
            first = _gradients(_loss(g)(*inputs), leaves, create_graph=True)
            return first, _gradients(_loss(lambda: first)(), leaves)

        def dual(g, _, chosen=chosen):
            with forward_ad.dual_level():
                inputs = [
                    forward_ad.make_dual(a.clone(), _uneven(a)) if i in chosen else a
                    for i, a in enumerate(args)
                ]
                y, tangent = forward_ad.unpack_dual(_vector(g(*inputs)))
            return y, torch.zeros_like(y) if tangent is None else tangent

        _compare(second_order, f, plain, f"create_graph of {chosen}")
        _compare(dual, f, plain, f"forward_ad of {chosen}")
    assert_close(list(args), before, rtol=0, atol=0, equal_nan=True, msg="an input was changed")


def assert_duals_inside_transforms(f, plain, *args, wrt=None, batched=None):
    """`forward_ad` used inside `grad` and `jacrev`, and around `grad` and `vmap`."""
    wrt, batched = _floating(args, wrt), _all(args, batched)
    origin = torch.zeros(DIRECTIONS, dtype=torch.float64, device=args[0].device)

    def tangent_of(g):
        def pushed(t, *args):
            with forward_ad.dual_level():
                y, tangent = forward_ad.unpack_dual(g(forward_ad.make_dual(t, _uneven(t)), *args))
            return 0 * y if tangent is None else tangent

        return pushed

    def dual_of_constants(g):
        """The dual tensors depend on nothing that the transform around them tracks."""
        return lambda t, *args: tangent_of(g)(origin, *args) * t.exp().sum()

    for stack in [
        ("grad", tangent_of),
        ("jacrev", tangent_of),
        ("grad", dual_of_constants),
        (tangent_of, "grad"),
        (tangent_of, "vmap"),
    ]:

        def run(g, mapper, stack=stack):
            g = _along_directions(g, wrt, summarize=True)
            for step in reversed(stack):
                g = step(g) if callable(step) else _apply(step, g, mapper, batched, in_dim=0)
            return g(origin, *args)

        if wrt:
            _compare(run, f, plain, " of ".join(getattr(s, "__name__", s) for s in stack))


def assert_threads(f, *args, wrt=None):
    """Calls that overlap in threads give what one gives alone, and change no global setting."""
    wrt, start = _floating(args, wrt), threading.Barrier(3)

    def calls():
        return _backward(f, args, wrt), grad(_loss(f), wrt)(*args) if wrt else ()

    def overlapping(_):
        start.wait()
        return [calls() for _ in range(2)]

    alone, before, interval = calls(), process_settings(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(overlapping, range(3)))
    finally:
        sys.setswitchinterval(interval)
    _assert_same(results, [[alone] * 2] * 3, "threads")
    assert process_settings() == before, "threads left a process-wide setting changed"


def process_settings():
    """What a call might change for all threads."""
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    attention = ("flash", "math", "mem_efficient", "cudnn")
    return {
        "warning filters": list(warnings.filters),
        "compiler's stance": compiler._stance.stance if compiler else "default",
        "attention": [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in attention],
        "backends": (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled),
        "dispatch mode": torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        "module hooks": list(torch.nn.modules.module._global_forward_pre_hooks),
        "Function.apply": vars(torch.autograd.Function)["apply"],
    }


def assert_dtypes(f, plain, *args, wrt=None, dtypes=(torch.float32, torch.float16, torch.bfloat16)):
    """Narrow floats keep their type, and are within four roundings of the float64 answer."""
    wrt = _floating(args, wrt)
    for dtype in dtypes:
        narrow = [a.to(dtype) if a.is_floating_point() else a for a in args]
        wide = [a.double() if a.is_floating_point() else a for a in narrow]
        got = flatten(_backward(f, narrow, wrt, linear=True)).leaves
        wanted = flatten(_quietly(_backward, plain, wide, wrt, linear=True)).leaves
        for a, b in zip(got, wanted, strict=True):
            if b.is_floating_point():
                assert a.dtype == dtype, f"{dtype} became {a.dtype}"
                scale = float(b.nan_to_num(0, 0, 0).abs().max()) if b.numel() else 0.0
                eps = 4 * torch.finfo(dtype).eps
                assert_close(a.double(), b, rtol=eps, atol=eps * scale, equal_nan=True)
            else:
                assert_close(a, b)


def assert_compiles(f, plain, *args, wrt=None, batched=None, fullgraph=False, backend="aot_eager"):
    """`torch.compile` outermost: of `f` with a backward pass, and of `vmap(grad(f))`.

    The default backend traces all that the real one does, and generates no code.
    """
    wrt, batched = _floating(args, wrt), _all(args, batched)

    def compiled(g):
        torch.compiler.reset()
        return torch.compile(g, fullgraph=fullgraph, backend=backend)

    with warnings.catch_warnings():
        # The compiler itself reads `.grad` of the tensors that are live at a graph break.
        warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
        got = _backward(compiled(f), args, wrt)
        _assert_same(got, _quietly(_backward, plain, args, wrt), "compile")

        def per_example(g, mapper):
            return _over_variants(grad(_loss(g), wrt) if wrt else g, mapper, batched, 0)

        got = compiled(per_example(f, vmap))(*args)
        _assert_same(got, _quietly(per_example(plain, loop), *args), "compile(vmap(grad(f)))")


def assert_generates_code(f, plain, *args, **options):
    """`assert_compiles` with the real backend, which takes seconds and needs a C++ compiler."""
    import pytest

    if not (shutil.which("g++") or shutil.which("clang++")):
        pytest.skip("torch.compile needs a C++ compiler")
    assert_compiles(f, plain, *args, backend="inductor", **options)


def assert_stays_on_meta(f, *args, wrt=None):
    """Nothing strays to the CPU or reads a value, forward or backward."""
    wrt = _floating(args, wrt)
    got = flatten(_backward(f, [a.to("meta") for a in args], wrt, linear=True)).leaves
    wanted = flatten(_backward(f, args, wrt, linear=True)).leaves
    for a, b in zip(got, wanted, strict=True):
        assert (a.device.type, a.shape, a.dtype) == ("meta", b.shape, b.dtype)


def assert_finite_differences(f, *args, wrt=None):
    """`gradcheck` and `gradgradcheck`. They apply only where `f` is smooth."""
    wrt = _floating(args, wrt)
    if wrt:

        def g(*inputs):
            return _bend(_vector(f(*inputs)))

        assert torch.autograd.gradcheck(g, _tracked(args, wrt), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(g, _tracked(args, wrt), fast_mode=True)


def loop(f, in_dims):
    """What `vmap` means."""

    def looped(*args):
        pairs = list(zip(args, in_dims, strict=True))
        size = next(a.shape[d] for a, d in pairs if d is not None)
        rows = [f(*(a if d is None else a.select(d, k) for a, d in pairs)) for k in range(size)]
        columns = zip(*(flatten(row).leaves for row in rows), strict=True)
        return tree_map(lambda _: torch.stack(next(columns)), rows[0])

    return looped


def _apply(name, g, mapper, batched, in_dim):
    if name == "vmap":
        return _over_variants(g, mapper, [i + 1 for i in batched], in_dim)
    if name == "grad":
        return grad(lambda *a: _weighted_sum(g(*a)))
    return {"jacrev": jacrev, "jacfwd": jacfwd}[name](g)


def _along_directions(g, wrt, summarize):
    """`g` as a function of a small step `t`, bent before and after so that no derivative is 0.

    `summarize` mixes the outputs down to a few, as three `jacrev`s cost the cube of their number.
    """

    def moved(t, *args):
        args = list(args)
        for i in wrt:
            basis = _irregular(args[i].numel(), t, seed=i).view(*args[i].shape, DIRECTIONS)
            args[i] = args[i] + (basis * t).sum(-1).expm1()
        y = _bend(_vector(g(*args))) + 0 * t.sum()
        return (_irregular(len(y), t, seed=0) * y[:, None]).sum(0) if summarize else y

    return moved


def _irregular(count, like, seed):
    angles = torch.arange(count * DIRECTIONS, dtype=like.dtype, device=like.device)
    return (2.3 * angles + seed + 0.5).sin().view(count, DIRECTIONS)


def _over_variants(g, mapper, batched, in_dim):
    """`g` over a batch of two: its arguments, and those rolled by one place and scaled."""

    def mapped(*args):
        stacked = [
            torch.stack([a, _variant(a)], in_dim) if i in batched else a for i, a in enumerate(args)
        ]
        return mapper(g, tuple([in_dim if i in batched else None for i in range(len(args))]))(
            *stacked
        )

    return mapped


def _variant(x):
    rolled = x.flatten().roll(1).view(x.shape)
    return rolled * 0.75 if x.is_floating_point() or x.is_complex() else rolled


def _vector(tree):
    leaves = [torch.view_as_real(x) if x.is_complex() else x for x in flatten(tree).leaves]
    return torch.cat([x.flatten().double() for x in leaves])


def _bend(y):
    """A smooth, nonlinear function of the finite entries of `y`."""
    finite = torch.where(y.isfinite(), y, 0.0)
    return finite + finite.sin()


def _uneven(x):
    """Unequal weights of both signs that every float type holds exactly."""
    weights = (torch.arange(x.numel(), device=x.device) * 7 % 11 - 4.5) / 4
    return weights.view(x.shape).to(x.dtype)


def _weighted_sum(y):
    return (y * _uneven(y)).sum()


def _loss(g):
    return lambda *args: _weighted_sum(_bend(_vector(g(*args))))


def _gradients(loss, leaves, create_graph=False):
    if not loss.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(loss, leaves, create_graph=create_graph, materialize_grads=True)


def _backward(g, args, wrt, linear=False):
    inputs = _tracked(args, wrt)
    result = g(*inputs)
    loss = _weighted_sum(_vector(result) if linear else _bend(_vector(result)))
    if loss.requires_grad:
        loss.backward()
    grads = [torch.zeros_like(args[i]) if inputs[i].grad is None else inputs[i].grad for i in wrt]
    return tree_map(torch.Tensor.detach, result), grads


def _tracked(args, wrt):
    return [a.detach().clone().requires_grad_() if i in wrt else a for i, a in enumerate(args)]


def _strided(x):
    return torch.stack([x, x], -1)[..., 0]


def _floating(args, wrt):
    return tuple(
        wrt if wrt is not None else (i for i, a in enumerate(args) if a.is_floating_point())
    )


def _all(args, batched):
    return tuple(range(len(args)) if batched is None else batched)


def _quietly(g, *args, **kwargs):
    """The plain spelling may take vmap's slow fallback; functx may not."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return g(*args, **kwargs)


def _compare(run, f, plain, label):
    _compare_with(_quietly(run, plain, loop), run, f, label)


def _compare_with(wanted, run, f, label):
    try:
        got = run(f, vmap)
    except Exception as error:
        error.add_note(f"under {label}")
        raise
    _assert_same(got, wanted, label)


def _assert_same(got, wanted, label):
    assert_close(got, wanted, rtol=1e-9, atol=1e-9, equal_nan=True, msg=lambda m: f"{label}: {m}")
