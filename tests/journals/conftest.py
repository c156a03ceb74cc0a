from contextlib import ExitStack

import pytest

from sume_transport.journals._open import open_journal

from .workers import Worker


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
def place(request, tmp_path):
    if request.param in ("redis", "postgres"):
        return request.getfixturevalue(f"empty_{request.param}").url
    return "memory" if request.param == "memory" else tmp_path / "journal.sqlite3"


@pytest.fixture
def journal(place):
    return open_journal(place)


@pytest.fixture
def start_worker():
    with ExitStack() as workers:
        yield lambda place: workers.enter_context(Worker.start(place))
