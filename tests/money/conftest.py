import pytest


@pytest.fixture
def portal():
    """A blocking client. The tests that are about tasks make their own."""
