import pytest

from functx._per_sample.arguments import problem


@pytest.fixture
def as_if_large(monkeypatch):
    """Treat the tiny layers of a test as those of a real model, which are worth factoring."""
    monkeypatch.setattr(problem, "SMALL", 0)
