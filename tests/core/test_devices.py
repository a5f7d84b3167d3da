"""What the core knows of devices."""

import pytest
import torch

from functx._core.devices import device_of, product_eps, widest_float

CPU, META, CUDA = map(torch.device, ("cpu", "meta", "cuda"))


def test_a_device_wins_over_the_cpu():
    on_cpu, away = torch.ones(1, device=CPU), torch.ones(1, device=META)
    assert device_of([1.0], {"lengths": on_cpu, "x": (away,)}) == META
    assert device_of([1.0], on_cpu) == CPU
    assert device_of([1.0], None) is None


def test_mps_has_no_float64():
    assert widest_float(torch.device("mps")) == torch.float32
    assert widest_float(CUDA) == torch.float64


def test_cudnn_rounds_to_tf32_by_default():
    assert product_eps(torch.float32, CUDA) == 2**-10
    assert product_eps(torch.float32, CUDA, convolutions=False) == 2**-23
    assert product_eps(torch.float32, CPU) == 2**-23
    assert product_eps(torch.float64, CUDA) == 2**-52


@pytest.mark.parametrize(("precision", "on_cpu"), [("high", 2**-10), ("medium", 2**-7)])
def test_products_follow_the_matmul_precision(precision, on_cpu):
    torch.set_float32_matmul_precision(precision)
    try:
        assert product_eps(torch.float32, CUDA, convolutions=False) == 2**-10
        assert product_eps(torch.float32, CPU) == on_cpu
    finally:
        torch.set_float32_matmul_precision("highest")
