import httpx
import pytest

from sume_transport.testing import Sandbox

from .plain import AUTH, SkippingClock


@pytest.fixture
def clock():
    return SkippingClock()


@pytest.fixture
def sandbox(clock):
    return Sandbox(clock=clock)


@pytest.fixture
def client(sandbox):
    with sandbox.client() as client:
        yield client


@pytest.fixture(params=["in process", "on a socket"])
def either_door(request, sandbox, client):
    if request.param == "in process":
        yield client
    else:
        with sandbox.serve() as url, httpx.Client(base_url=url, headers=AUTH) as remote:
            yield remote
