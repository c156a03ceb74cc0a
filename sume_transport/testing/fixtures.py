"""pytest fixtures. Ask for them with `pytest_plugins = ["sume_transport.testing.fixtures"]`."""

from collections.abc import Iterator

import pytest

from . import Sandbox, isolated


@pytest.fixture
def sume_isolated() -> Iterator[None]:
    """Runs the test inside `isolated()`."""
    with isolated():
        yield


@pytest.fixture
def sume_sandbox(sume_isolated: None) -> Sandbox:
    """A new sandbox, in an isolated test."""
    return Sandbox()
