import pytest

from functx._per_sample import routes


@pytest.fixture
def as_if_large(monkeypatch):
    """Treat the tiny layers of a test as those of a real model, which are worth factoring."""
    monkeypatch.setattr(routes, "SMALL", 0)
