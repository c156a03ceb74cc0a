from contextlib import ExitStack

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
