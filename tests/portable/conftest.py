import pytest

from tests.portable import cases


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order():
    cases._generator.manual_seed(0)
