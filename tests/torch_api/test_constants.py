"""The compiler runs a marked method while it traces, and then sees what the method stored."""

import torch

from functx._torch.constants import only_inlined, while_tracing


class Table:
    def __init__(self, size):
        self.size, self.numbers = size, None

    @while_tracing
    def fill(self):
        print(end="")  # This would break the graph.
        self.numbers = torch.arange(self.size, 2 * self.size)[:2]


def test_a_marked_method_fills_the_cache_of_each_object():
    def f(table, x):
        table.fill()
        return x * table.numbers

    torch.compiler.reset()
    compiled = torch.compile(f, fullgraph=True, backend="eager")
    assert [compiled(Table(n), torch.ones(2)).tolist() for n in (2, 3)] == [[2, 3], [3, 4]]


def test_a_marked_handler_is_inlined_but_never_compiled_by_itself():
    @only_inlined
    def handler(x):
        return x + torch.compiler.is_compiling()

    def eager(x):
        return handler(x)

    x = torch.zeros(())
    assert torch.compile(eager, backend="eager", fullgraph=True)(x) == 1
    uncompiled = torch.compiler.disable(lambda x: handler(x), recursive=False)
    assert torch.compile(lambda x: uncompiled(x), backend="eager")(x) == 0
