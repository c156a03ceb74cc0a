"""What a journal owes to whole programs, judged by the sandbox's ledger."""

import math
import shutil

import pytest

import sume_transport
from sume_transport import JournalError
from sume_transport.testing import faults

from ..support import API, AUTH, FOX, VIDEO, Scripts, http

ORDER = """
with sume_transport.operation("order-42"):
    client.post(VIDEO, json=FOX)
"""


def test_a_colleague_with_a_copy_of_the_file_alone_gets_the_same_job(sandbox, url, tmp_path):
    sandbox.job_seconds = math.inf
    Scripts(url, tmp_path / "mine").run(ORDER)
    copy = shutil.copy(tmp_path / "mine", tmp_path / "theirs")

    assert [key.job_id for key in sume_transport.pending(copy)] == [sandbox.ledger[0].id]
    Scripts(url, copy).run(ORDER)
    assert sandbox.charges == 1


def test_with_postgres_down_nothing_is_sent_and_an_open_key_is_kept(sandbox, postgres_server):
    client = http.Client(base_url=API, headers=AUTH, transport=sandbox.transport(http))
    sume_transport.enable(client, journal=postgres_server.url, max_attempts=1)
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        client.post(VIDEO, json=FOX)

    postgres_server.kill()
    with pytest.raises(JournalError, match="Postgres is up"):
        client.post(VIDEO, json={"prompt": "a heron"})
    assert len(sandbox.submits) == 1

    postgres_server.start()
    client.post(VIDEO, json=FOX)
    assert sandbox.charges == 1
