from contextlib import ExitStack

import pytest

from sume_transport.journals import _open
from sume_transport.journals._open import open_journal
from tests.redis_server import RedisServer, redis_server  # noqa: F401

from .workers import Worker


@pytest.fixture(autouse=True)
def no_journal_is_open(monkeypatch):
    monkeypatch.setattr(_open, "_journals", {})


@pytest.fixture(scope="session")
def lasting_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("lasting")) as server:
        yield server


@pytest.fixture
def empty_redis(lasting_redis):
    """One server for many tests, since a new one takes nobody for dead in its first seconds."""
    lasting_redis.client.flushall()
    yield lasting_redis
    lasting_redis.close_journals()


@pytest.fixture(params=["memory", "sqlite", "redis"])
def place(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("empty_redis").url
    return "memory" if request.param == "memory" else tmp_path / "journal.sqlite3"


@pytest.fixture
def journal(place):
    return open_journal(place)


@pytest.fixture
def start_worker():
    with ExitStack() as workers:
        yield lambda place: workers.enter_context(Worker.start(place))
