"""One damaged record costs only itself."""

import json
import sqlite3
from contextlib import closing

import pytest

from sume_transport.journals import CorruptRecord

from .actions import add, add_all, claim, find, get, orphans, record, revised, swap

pytestmark = pytest.mark.parametrize("place", ["sqlite", "redis", "postgres"], indirect=True)

REDIS_RECORDS = "sume:{journal}:records"


def changed(**fields):
    return lambda text: json.dumps(json.loads(text) | fields).encode()


DAMAGE = {
    "cut short": lambda text: text[:50],
    "empty": lambda _: b"",
    "a list": lambda _: b"[]",
    "deeply nested": lambda _: b"[" * 100_000,
    "fields missing": lambda _: b'{"id": "bad"}',
    "not UTF-8": lambda text: text.replace(b"test", b"t\xffst"),
    "a NUL": lambda text: text.replace(b"test", b"t\0st"),
    "an unknown field": changed(colour="red"),
    "an unknown state": changed(state="sendin"),
    "a list for a state": changed(state=[]),
    "text for a time": changed(updated="noon"),
    "NaN for a time": changed(expires=float("nan")),
    "a huge time": changed(created=10**400),
    "null for a key": changed(key=None),
    "a number for an owner": changed(owner=7),
    "another id": changed(id="good"),
    "another revision": changed(revision="other"),
}


@pytest.fixture
def overwrite(request, place):
    def in_postgres(record_id, text):
        schema = request.getfixturevalue("empty_postgres")
        text = text.decode(errors="replace").replace("\0", "\1")  # Postgres can hold no worse
        schema.server.sql(f"UPDATE {schema.table} SET record = %s WHERE id = %s", (text, record_id))

    def in_redis(record_id, text):
        client = request.getfixturevalue("empty_redis").client
        header = client.hget(REDIS_RECORDS, record_id).partition("\n")[0]
        client.hset(REDIS_RECORDS, record_id, f"{header}\n".encode() + text)

    def in_sqlite(record_id, text):
        with closing(sqlite3.connect(place)) as db, db:
            db.execute("UPDATE sume_journal SET record = ? WHERE id = ?", (text, record_id))

    return {"postgresql": in_postgres, "redis": in_redis}.get(str(place).split(":")[0], in_sqlite)


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_every_call_gets_past_it_with_one_warning(journal, overwrite, damage, caplog):
    bad = add(journal, id="bad", job_id="job_1", created=1.0)
    good = add(journal, id="good", job_id="job_1", created=2.0)
    overwrite("bad", damage(bad.to_json().encode()))

    found = journal.look_up(["bad", "good"], ["job_1"], [])
    assert isinstance(found.by_id["bad"], CorruptRecord)
    assert found.by_id["good"] == good
    assert found.by_job["job_1"] == orphans(journal) == journal.records() == [good]
    assert claim(journal)

    [warning] = caplog.messages
    assert "The record bad in the journal" in warning


def test_many_of_them_do_not_hide_the_orphan_behind(journal, overwrite):
    for bad in add_all(journal, [record(created=number) for number in range(30)]):
        overwrite(bad.id, b"{")
    good = add(journal)
    assert orphans(journal) == [good]


def test_damage_outside_the_json_costs_no_more(request, place, journal):
    add(journal, id="bad", job_id="job_1", created=1.0)
    good = add(journal, job_id="job_1")
    if str(place).startswith("postgres"):
        schema = request.getfixturevalue("empty_postgres")
        schema.server.sql(
            f"UPDATE {schema.table} SET revision = NULL, owner = NULL WHERE id = 'bad'"
        )
    elif isinstance(place, str):
        request.getfixturevalue("empty_redis").client.hset(REDIS_RECORDS, "bad", "no header")
    else:
        with closing(sqlite3.connect(place)) as db, db:
            db.execute("UPDATE sume_journal SET revision = x'ff', owner = x'00' WHERE id = 'bad'")

    assert isinstance(get(journal, "bad"), CorruptRecord)
    assert [find(journal, "job_1")] == orphans(journal) == journal.records() == [good]
    assert swap(journal, good, revised(good))


@pytest.mark.parametrize("job_id", ["job_\ud800", "job_\0"])
def test_a_strange_job_id_does_not_spoil_its_batch(journal, job_id):
    strange, plain = add_all(journal, [record(job_id=job_id), record(job_id="job_")])
    assert journal.look_up([], ["job_"], []).by_job == {"job_": [plain]}
    assert find(journal, job_id) == strange
