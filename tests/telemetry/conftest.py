import pytest


@pytest.fixture
def caller(connect, providers):
    return connect(**providers)
