from contextlib import ExitStack
from http.client import HTTPConnection

import h11
import pytest

from .clients import CLIENTS


@pytest.fixture(params=CLIENTS)
def library(request):
    return request.param


@pytest.fixture
def make_in_real_time(library):
    """Makes an enabled client of each library in turn."""
    with ExitStack() as clients:

        def make(url, options=(), **settings):
            client = CLIENTS[library](url, settings, **dict(options))
            clients.callback(client.close)
            return client

        yield make


@pytest.fixture
def make(skipping, make_in_real_time):
    return make_in_real_time


@pytest.fixture
def client(make, url):
    return make(url)


@pytest.fixture
def raise_once_sent(monkeypatch, library):
    """Has the next request raise an error from below its library, once Sume has carried it out."""

    def arrange(error):
        owner, name = HTTPConnection, "getresponse"
        if "httpx" in library:
            owner, name = h11.Connection, "receive_data"
        original = getattr(owner, name)

        def fail(*arguments):
            monkeypatch.setattr(owner, name, original)
            original(*arguments)
            raise error

        monkeypatch.setattr(owner, name, fail)

    return arrange
