"""Journals that 0.1.0 wrote open whole. released/make.py says how they were made."""

import json
import math
from contextlib import nullcontext
from typing import get_args

import pytest

import sume_transport
from sume_transport.journals import Record, State, _redis
from sume_transport.journals._open import open_journal
from sume_transport.testing import Sandbox
from tests.redis_server import RedisServer
from tests.support import VIDEO, job_id

from . import released
from .actions import LABEL, add, eventually, find, get, orphans, record, swap, write_and_delete
from .permissions import ACL, ACL_OF_0_1


@pytest.fixture(params=["sqlite", "redis"])
def store(request):
    return request.param


@pytest.fixture
def restore(request, store, tmp_path):
    """Puts a dump in its store, and gives the journal's place."""

    def restore(dump):
        if store == "sqlite":
            released.restore_sqlite(dump, tmp_path / "old")
            return tmp_path / "old"
        server = request.getfixturevalue("empty_redis")
        released.restore_redis(dump, server.client)
        return server.url

    return restore


@pytest.mark.parametrize("written_to_since", [False, True])
def test_a_record_in_each_state_is_found_by_every_route(store, restore, written_to_since):
    dump = released.load(store)
    journal = open_journal(restore(dump))
    if written_to_since:
        write_and_delete(journal)
    expected = [Record(**fields) for fields in released.stored_records(dump)]
    assert {each.state for each in expected} == set(get_args(State)) - {"interrupted", "resuming"}

    assert set(journal.records()) == set(expected)
    for each in expected:
        assert get(journal, each.id) == each
        assert not each.job_id or find(journal, each.job_id) == each
        assert not each.label or orphans(journal, each.label) == [each]
        assert swap(journal, each, None)
    assert journal.records() == []


def test_we_write_the_json_that_0_1_0_reads(store):
    for fields in released.stored_records(released.load(store)):
        assert Record(**fields).to_json() == json.dumps(fields)


@pytest.fixture
def upgraded(store, restore):
    """A sandbox, the old journal's place, and the id of each story's job."""
    sandbox = Sandbox(job_seconds=math.inf)
    renamed, jobs = {}, {}
    with sandbox.client() as sume:  # which must know the keys, as Sume would
        for old_id, key, body in released.load(store)["jobs"]:
            sume.post(VIDEO, json=body, headers={"idempotency-key": key})
            renamed[old_id] = jobs[body["prompt"]] = sandbox.ledger[-1].id
    return sandbox, restore(released.load(store, renamed)), jobs


MISREAD = pytest.mark.xfail(strict=True, reason="an old `waiting` is read as if inside run")


@pytest.mark.parametrize("story", ["accepted", "abandoned", pytest.param("waiting", marks=MISREAD)])
def test_by_default_an_old_job_whose_id_was_given_goes_to_nobody_else(upgraded, story):
    sandbox, place, jobs = upgraded
    client = sume_transport.enable(sandbox.client(), journal=place)
    assert job_id(client.post(VIDEO, json={"prompt": story})) != jobs[story]


def test_a_rerun_after_the_upgrade_buys_nothing_twice(upgraded):
    sandbox, place, jobs = upgraded
    client = sume_transport.enable(sandbox.client(), journal=place, resume=True)
    bought = sandbox.charges

    def rerun(prompt, named=False):
        with sume_transport.operation(prompt) if named else nullcontext():
            return job_id(client.post(VIDEO, json={"prompt": prompt}))

    for story in ("sending", "unanswered", "waiting", "abandoned"):
        assert rerun(story) == jobs[story]
    for story in ("closed", "named and unanswered"):
        assert rerun(story, named=True) == jobs[story]
    assert sandbox.charges == bought

    assert rerun("accepted") != jobs["accepted"]  # it was handed off, so this is a second take
    for story in ("refused", "unused"):
        assert rerun(story, named=True) == rerun(story, named=True)
    assert sandbox.charges == bought + 3


def as_0_1_0_stores(records, milliseconds):
    keys, entries = [], []
    for each in records:
        entries.append(f"-|{each.created:020.6f}|{each.id}")
        fields = {"json": each.to_json(), "revision": f"={each.revision}", "entry": entries[-1]}
        keys.append([f"sume:record:{each.id}", milliseconds, fields | {"label": LABEL}])
    return {"keys": [*keys, [f"sume:open:{LABEL}", milliseconds, entries]]}


def keys_with_a_ttl(server):
    return server.client.info("keyspace")["db0"]["expires"]


def take_one_step(journal):
    _redis.MIGRATION_SECONDS = 0
    write_and_delete(journal)


@pytest.mark.parametrize("permissions", [ACL, ACL_OF_0_1], ids=["today's", "0.1.0's"])
def test_ttls_go_though_a_process_and_redis_are_killed_half_way(
    tmp_path, start_worker, permissions
):
    user = ["--user", "sume", "on", ">secret", *permissions.split()]
    with RedisServer(tmp_path, appendonly=True, options=user) as server:
        url = f"redis://sume:secret@127.0.0.1:{server.port}"
        dump, many = released.load("redis"), [record() for _ in range(2000)]
        released.restore_redis(dump, server.client)
        released.restore_redis(as_0_1_0_stores(many, 3_600_000), server.client)
        server.client.set("someone else's", "cached", ex=3600)
        everything = {*many, *(Record(**fields) for fields in released.stored_records(dump))}

        worker = start_worker(url)
        worker.do(take_one_step)
        worker.kill()
        server.kill()
        server.start()

        journal = open_journal(url)
        assert 500 < keys_with_a_ttl(server) < 1500
        assert set(journal.records()) == everything
        assert eventually(lambda: journal.swap_all([]) == [] and keys_with_a_ttl(server) == 1)
        assert server.client.ttl("someone else's") > 0
        assert set(journal.records()) == everything
        assert set(orphans(journal, limit=2000)) == set(many)


def test_the_first_write_migrates_a_small_journal_whole(empty_redis):
    released.restore_redis(released.load("redis"), empty_redis.client)
    add(open_journal(empty_redis.url))
    assert keys_with_a_ttl(empty_redis) == 0


def test_what_0_1_0_writes_later_is_migrated_too_and_expires_on_time(empty_redis):
    journal = open_journal(empty_redis.url)
    ours, theirs = add(journal), record()
    released.restore_redis(as_0_1_0_stores([theirs], 1500), empty_redis.client)

    assert eventually(lambda: journal.swap_all([]) == [] and keys_with_a_ttl(empty_redis) == 0)
    assert orphans(journal, limit=2) == [ours, theirs]
    assert eventually(lambda: journal.swap_all([]) == [] and journal.records() == [ours])


def test_our_purge_spares_a_record_that_0_1_0_has_since_renewed(empty_redis):
    journal = open_journal(empty_redis.url)
    renewed = record(id=add(journal, expires=0.0).id)
    empty_redis.client.delete(f"sume:record:{renewed.id}", f"sume:open:{LABEL}")
    released.restore_redis(as_0_1_0_stores([renewed], 3_600_000), empty_redis.client)
    write_and_delete(journal)
    assert journal.records() == [renewed]
