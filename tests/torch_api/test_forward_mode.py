import torch

from functx._torch.running import in_forward_ad


def test_the_compiler_asks_each_time():
    def f(x):
        return x * (2 if in_forward_ad() else 3)

    def both(x):
        return f(x), torch.func.jvp(f, (x,), (x,))[0], f(x)

    results = torch.compile(both, fullgraph=True, backend="eager")(torch.ones(()))
    assert [float(y) for y in results] == [3, 2, 3]
