import torch
from torch.testing import assert_close

from functx._torch.products import over_first_dim
from functx._torch.recording import record
from functx._torch.unbatched import on_whole_batch, transform_count


def test_a_kernel_gets_the_whole_batch_and_gives_each_example_its_vjps():
    x, shared, shapes = torch.randn(4, 3), torch.randn(3), []

    def kernel(x, shared):
        shapes.append((x.shape, shared.shape))
        return (x * shared).sin()

    def of_example(examples):
        recorded = record(lambda x: (on_whole_batch(kernel, x, shared), []), examples[0])
        assert transform_count() == 1
        with torch.no_grad():
            return recorded.y, recorded.vjp(examples[0]), torch.vmap(recorded.vjp)(torch.eye(3))

    derivative = (x * shared).cos() * shared
    wanted = [(x * shared).sin(), derivative * x, derivative.diag_embed()]
    assert_close(over_first_dim(of_example, [x]), wanted)
    assert shapes == [((4, 3), (4, 3))]
