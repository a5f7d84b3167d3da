"""Settings shared by the tests and the docstring examples."""

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "functx",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("functx")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
