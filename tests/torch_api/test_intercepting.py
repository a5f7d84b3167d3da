"""What intercepting operators assumes of torch's private API."""

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from functx._torch.graph import made_since, nodes_so_far
from functx._torch.hooks import intercept_this_step
from functx._torch.intercepting import handlers, intercepting
from functx._torch.operators import name_of, overload_with_generator
from functx._torch.running import is_traced

aten = torch.ops.aten


def listing(seen):
    return lambda op, args, kwargs: seen.append(name_of(op)) or op(*args, **kwargs)


def test_handlers_nest_and_set_no_process_wide_flag():
    seen, x = [], torch.ones(2)
    outer, inner = listing(seen), listing(seen)
    with intercepting(outer), intercepting(inner):
        assert handlers() == [inner, outer]
        assert not is_traced()
        assert not is_in_torch_dispatch_mode()
        torch.vmap(torch.sin)(x)
    assert seen.count("aten::sin") == 2
    assert not handlers()


def test_compiled_code_stays_compiled_and_the_handler_is_not():
    graphs, seen, x = [], [], torch.ones(2)

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def f(x):
        return torch.compiler.disable(torch.cos, recursive=False)(x.sin())

    with intercepting(listing(seen)):
        f(x)
    assert seen == ["aten::sin", "aten::cos"]
    assert len(graphs) == 1


def test_overloads_that_take_a_generator():
    assert overload_with_generator(aten.randint.low) is aten.randint.low_generator
    assert overload_with_generator(aten.bernoulli_.float) is aten.bernoulli_.float
    assert overload_with_generator(aten.native_dropout.default) is None


def test_kernels_resolve_lazy_tensors_as_they_do_outside():
    z, zero = torch.tensor([1 + 2j]), torch._efficientzerotensor(2)
    conjugate, negative, seen = z.conj(), z.conj().imag, []

    def handler(op, args, kwargs):
        seen.extend([conjugate + 1, negative + 1])
        return op(*args, **kwargs)

    before = torch._C._dispatch_tls_local_exclude_set()
    with intercepting(handler):
        scaled = aten.mul.Scalar(zero, 0.5)
    assert [x.item() for x in seen] == [2 - 2j, -1]
    assert (scaled + 1).tolist() == [1, 1]
    assert torch._C._dispatch_tls_local_exclude_set() == before


def test_a_prehook_can_intercept_one_step_and_the_sum_after_it():
    x, seen = torch.ones(2, requires_grad=True), []

    def handler(op, args, kwargs):
        seen.append(op.overloadpacket.__name__.rstrip("_"))
        return op(*args, **kwargs)

    older = x.tanh()
    start = nodes_so_far()
    y = older.sin()
    assert made_since(y.grad_fn, start) and not made_since(older.grad_fn, start)
    y.grad_fn.register_prehook(lambda _: intercept_this_step(handler))
    (y + older).sum().backward()
    assert [name for name in seen if name != "detach"] == ["cos", "mul", "add"]
    assert not handlers()
