"""What `functx._torch.subgraph` takes from torch."""

import torch
from torch.func import grad, vmap

from functx._torch.graph import nodes_so_far
from functx._torch.running import running_transforms
from functx._torch.subgraph import Subgraph, at_level, made_since, recorded_layers


def test_a_pass_inside_a_subgraph_sends_only_zeros_out():
    w, seen = torch.tensor([1.0, 2.0], requires_grad=True), []
    outside = w.exp()
    outside.register_hook(lambda g: seen.append(g.tolist()))
    start = nodes_so_far()
    y = (torch.ones(3, 1) * outside + outside).sum()
    graph = Subgraph([y], made_since(start))
    assert len(graph.nodes) == 3 and list(graph.exits) == [(outside.grad_fn, 0)]
    (found,) = graph.pull_back([y], [torch.ones(())]).values()
    assert found.tolist() == [6, 6] and seen == [[0, 0]] and w.grad is None


def test_each_level_has_a_graph_of_its_own():
    w = torch.tensor(2.0, requires_grad=True)

    def f(x):
        layers = recorded_layers([torch.ones(()), x * w])
        assert {level: list(views) for level, views in layers.items()} == {0: [1], 1: [1]}
        with at_level(1):
            assert [transform.kind for transform in running_transforms()] == ["Grad"]
        return x

    grad(lambda x: vmap(f)(x).sum())(torch.ones(3))
