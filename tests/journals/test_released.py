"""Journals that 0.1.0 and 0.2.0 wrote open whole. released/make.py says how they were made."""

import hashlib
import itertools
import json
import os
import signal
import sqlite3
import time
from contextlib import closing

import pytest
import redis

from sume_transport import JournalError
from sume_transport.journals import CorruptRecord, Record, _owners, _redis, _redis_scripts
from sume_transport.journals._migrate import A_YEAR, upgrade_all
from sume_transport.journals._open import adapted, open_journal
from sume_transport.journals._redis import RedisJournal

from . import released
from .actions import add, find, get, orphans, revised, swap
from .permissions import ACL, ACL_OF_0_2, NOTHING_DANGEROUS
from .workers import at_once

REDIS_KEYS = {"sume:format", *_redis_scripts.KEYS}
every_version = pytest.mark.parametrize("version", released.COMMITS)
every_store = pytest.mark.parametrize("store", ["sqlite", "redis", "own"])
our_stores = pytest.mark.parametrize("store", ["sqlite", "redis"])


@pytest.fixture(autouse=True)
def short_graces_and_pages(monkeypatch):
    monkeypatch.setattr(_owners, "RESTART_SECONDS", 0)
    monkeypatch.setattr(_redis, "PAGE_SIZE", 20)


@pytest.fixture
def restore(request, tmp_path):
    def restore(dump):
        server = request.getfixturevalue("empty_redis") if "keys" in dump else None
        return released.restore(dump, tmp_path, server)

    return restore


def by_id(records):
    return {record.id: record for record in records}


def upgraded(dump):
    """What the journal is to hold afterwards."""
    old = [Record.from_json(json.dumps(fields)) for fields in released.stored_records(dump)]
    records = by_id(upgrade_all(old))
    if "texts" in dump:  # a job that only a webhook has told of gets no record in a user's store
        return {each.id: each for each in records.values() if each.id in dump["texts"]}
    return records


def contents(journal):
    return by_id(journal.records())


class Stories:
    """Finds what each story of released/stories.py has left in a journal."""

    def __init__(self, dump, journal):
        self.dump, self.journal = dump, journal

    def keys(self, prompt):
        sent = [key for _, key, body in self.dump["jobs"] if body["prompt"] == prompt]
        keys = {each.key: each for each in self.journal.records() if each.kind == "key"}
        return [keys[key] for key in sent]

    def key(self, prompt):
        [key] = self.keys(prompt)
        return key

    def job(self, prompt):
        return get(self.journal, f"hold-{self.key(prompt).job_id}")


@every_version
@every_store
def test_each_record_is_found_by_every_route_and_can_be_replaced(store, version, restore):
    dump = released.load(store, version)
    journal, expected = adapted(open_journal(restore(dump))), upgraded(dump)
    # 0.1.0 gave no label to an accepted key, and a user's store cannot be indexed anew.
    stored_without_label = {e["id"] for e in released.stored_records(dump) if not e["label"]}

    assert contents(journal) == expected
    assert by_id(journal.unfinished()) == by_id(e for e in expected.values() if e.unfinished)
    for each in expected.values():
        assert get(journal, each.id) == each
        assert not each.job_id or find(journal, each.job_id) == each
        if each.label and not (store == "own" and each.id in stored_without_label):
            assert orphans(journal, each.label) == [each]
        assert not each.name or each in journal.named(each.name)
    for each in expected.values():
        assert swap(journal, get(journal, each.id), revised(each))
        assert not swap(journal, each, revised(each))


@every_version
@every_store
def test_keys_keep_their_states_and_names(store, version, restore):
    dump = released.load(store, version)
    journal = adapted(open_journal(restore(dump)))
    stories = Stories(dump, journal)

    for prompt, source, state, suffix in [
        ("sending", "random", "sending", ""),
        ("unanswered", "random", "unanswered", ""),
        ("accepted", "random", "accepted", ".left"),
        ("waiting", "random", "accepted", ".left"),
        ("abandoned", "random", "abandoned", ".left"),
        ("failed", "random", "failed", ".failed"),
        ("handed_off", "random", "handed_off", None),
        ("caller's key", "callers_key", "accepted", ".keyed"),
        ("caller's UUID", "callers_uuid", "accepted", ".left"),
        ("closed", "operation", "closed", None),
        ("named and unanswered", "operation", "unanswered", None),
    ]:
        key = stories.key(prompt)
        label = None if suffix is None else key.fingerprint + suffix
        assert (key.source, key.state, key.label) == (source, state, label), prompt
        for other in {"", ".left", ".failed", ".keyed", ".held"} - {suffix}:
            assert orphans(journal, key.fingerprint + other) == [], prompt

    assert [each.state for each in journal.named("refused")] == ["refused"]
    assert {each.name for each in journal.named("shoot")} == {"shoot/nested", "shoot/flat"}


@every_store
def test_costs_and_webhooks_become_jobs(store, restore):
    dump = released.load(store, "0.2.0")
    journal = adapted(open_journal(restore(dump)))
    stories = Stories(dump, journal)

    key, job = stories.key("nested"), stories.job("nested")
    assert (job.job, job.key, job.name) == (key.job_id, key.key, "shoot/nested")
    assert (job.hold, job.cost, job.counted, job.status) == ("0.99", None, True, "completed")
    assert job.expires == key.expires

    running = stories.job("waiting")
    assert (running.hold, running.counted, running.status) == ("0.99", False, None)
    assert stories.job("delivered").deliveries == ("completed",)
    failed = stories.job("delivered a failure")
    assert (failed.status, failed.endings) == ("failed", ("failed",))
    assert failed.error["category"] == "queue"

    not_ours = [each for each in journal.records() if each.kind == "job" and each.key is None]
    assert [each.deliveries for each in not_ours] == ([] if store == "own" else [("completed",)])


@every_store
def test_takes_keep_their_files_and_uploads_their_content(store, restore):
    dump = released.load(store, "0.2.0")
    journal = adapted(open_journal(restore(dump)))
    stories = Stories(dump, journal)

    assert [(each.take, each.files_digest) for each in stories.keys("take")] == [(0, ""), (1, "")]
    # `upload` gave Sume a digest of each path as the file's name, and that name was digested again.
    front, copy = (digest(f"{digest(path)}.png") for path in ("front.png", "copy.png"))
    uploads = [get(journal, f"link-{digest(link)}") for link in dump["links"].values()]
    assert [each.file_digest for each in uploads] == [front, copy]
    assert [(each.take, each.files_digest) for each in stories.keys("photo")] == [
        (0, front),
        (1, copy),
    ]
    stored_bytes = [get(journal, each.content_id) for each in uploads]
    assert {each.sha256 for each in stored_bytes} == {hashlib.sha256(released.PHOTO).hexdigest()}

    takes_and_their_jobs = journal.named("catalogue")
    assert len(takes_and_their_jobs) == 8
    for each in takes_and_their_jobs + uploads + stored_bytes:
        assert each.expires == pytest.approx(time.time() + A_YEAR, abs=3600)


def digest(text):
    return hashlib.sha256(len(text).to_bytes(8) + text.encode()).hexdigest()[:32]


@every_store
def test_a_callers_key_still_leads_to_what_it_stood_for(store, restore):
    dump = released.load(store, "0.2.0")
    journal = adapted(open_journal(restore(dump)))
    stories = Stories(dump, journal)
    requests = [stories.key(each).fingerprint[-32:] for each in ("caller's key", "caller's UUID")]
    targets = {each.target for each in journal.records() if each.kind == "alias"}
    assert targets == {stories.key("replaced key").id, *requests}


@our_stores
def test_a_corrupt_record_stays_corrupt_so_that_its_name_buys_nothing(store, restore):
    dump = released.load(store, "0.2.0")
    expected = upgraded(dump)
    [named] = [each for each in expected.values() if each.name == "named and unanswered"]
    if store == "sqlite":
        next(row for row in dump["rows"] if row[0] == named.id)[-1] = "{"
    else:
        next(value for key, _, value in dump["keys"] if key.endswith(named.id))["json"] = "{"
    journal = open_journal(restore(dump))

    assert isinstance(get(journal, named.id), CorruptRecord)
    del expected[named.id]
    assert contents(journal) == expected


# Interruptions


@every_version
@our_stores
def test_several_processes_migrate_at_once_and_one_gets_each_key(
    store, version, restore, start_worker
):
    dump = released.load(store, version)
    place, expected = restore(dump), upgraded(dump)
    [key] = [each for each in expected.values() if each.name == "named and unanswered"]

    results = at_once([start_worker(place) for _ in range(3)], try_to_claim, key)

    [claimed] = filter(None, results)
    assert contents(open_journal(place)) == expected | {key.id: claimed}


def try_to_claim(journal, key):
    _redis.PAGE_SIZE = 2  # so that the migrations overlap
    claimed = revised(key, state="sending")
    return swap(journal, key, claimed) and claimed


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def survives(worker, action, *arguments):
    try:
        worker.do(action, *arguments)
    except EOFError:
        return False
    return True


def die_at_statement(journal, point):
    connect, statements = sqlite3.connect, itertools.count()

    def connect_and_count(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(lambda _: next(statements) == point and die())
        return db

    sqlite3.connect = connect_and_count
    get(journal, "anything")


@pytest.mark.slow
@every_version
def test_a_kill_before_each_statement_of_sqlites_migration(version, tmp_path, start_worker):
    dump = released.load("sqlite", version)
    formats_left = set()
    for point in itertools.count():
        path = tmp_path / f"{point}.sqlite3"
        released.restore_sqlite(dump, path)
        if survives(start_worker(path), die_at_statement, point):
            break
        with closing(sqlite3.connect(path)) as db:
            formats_left |= set(db.execute("PRAGMA user_version").fetchone())
        with closing(open_journal(path)) as journal:
            assert contents(journal) == upgraded(dump), point
    assert formats_left == {1, 2}


def interrupt_redis(point, interruption, patch=setattr):
    """Has the next migration call `interruption` at its nth round trip, half of it being done."""
    migrate, round_trips = _redis._migrate, itertools.count()

    def interrupted(send, *arguments):
        patch(_redis, "_migrate", migrate)

        def send_in_halves(commands):
            if next(round_trips) != point:
                return send(commands)
            half = (len(commands) + 1) // 2
            replies = send(commands[:half])
            interruption()
            return replies + send(commands[half:])

        migrate(send_in_halves, *arguments)

    patch(_redis, "_migrate", interrupted)


def die_at_round_trip(journal, point):
    _redis.PAGE_SIZE = 20
    interrupt_redis(point, die)
    get(journal, "anything")


@pytest.mark.slow
@every_version
def test_a_kill_at_each_step_of_redis_migration(version, empty_redis, start_worker):
    dump, client = released.load("redis", version), empty_redis.client
    stages_left = set()
    for point in itertools.count():
        client.flushall()
        released.restore_redis(dump, client)
        if survives(start_worker(empty_redis.url), die_at_round_trip, point):
            break
        stages_left.add(client.hget(_redis_scripts.KEYS[0], "#format"))
        assert_old_scripts_fail(dump, client)
        assert contents(open_journal(empty_redis.url)) == upgraded(dump), point
        assert set(client.keys()) == REDIS_KEYS
    assert stages_left == {None, "copying", "copied", "2"}


def test_a_slow_migration_undoes_nothing_of_one_that_overtakes_it(empty_redis, monkeypatch):
    dump = released.load("redis", "0.2.0")
    slow, quick = open_journal(empty_redis.url), RedisJournal(empty_redis.url)
    rewritten = []

    def overtake():
        swaps = [(each, revised(each)) for each in quick.records()]
        assert all(quick.swap_all(swaps))
        rewritten.extend(new for _, new in swaps)

    for point in itertools.count():
        empty_redis.client.flushall()
        released.restore_redis(dump, empty_redis.client)
        rewritten.clear()
        interrupt_redis(point, overtake, monkeypatch.setattr)
        found = contents(slow)
        if not rewritten:
            break
        assert found == by_id(rewritten)
        assert found.keys() == upgraded(dump).keys()
    quick.close()
    assert point > 10


def test_a_redis_that_restarts_and_loses_the_first_pages_loses_no_record(redis_server, monkeypatch):
    dump, client = released.load("redis", "0.2.0"), redis_server.client
    released.restore_redis(dump, client)
    client.save()
    evaluate, pages = _redis._evaluate, itertools.count()

    def restart_after_a_page(*arguments):
        if next(pages) == 1:
            redis_server.kill()
            redis_server.start()
            assert client.get("sume:format") == "1"
        evaluate(*arguments)

    monkeypatch.setattr(_redis, "_evaluate", restart_after_a_page)
    assert contents(open_journal(redis_server.url)) == upgraded(dump)
    assert client.get("sume:format") == "2"


# Old processes


def assert_old_scripts_fail(dump, client):
    assert len(dump["to_claim"]) >= 2
    for script in dump["to_claim"]:
        with pytest.raises(redis.ResponseError, match=r"has format 2.*Upgrade sume_transport"):
            client.eval(*script)


@every_version
@pytest.mark.parametrize("has_records", [True, False])
def test_an_old_process_can_do_nothing_in_redis(version, has_records, empty_redis):
    dump, client = released.load("redis", version), empty_redis.client
    if has_records:
        released.restore_redis(dump, client)
        for script in dump["to_claim"]:  # which works until the migration
            client.eval(*script)
    journal = open_journal(empty_redis.url)
    before = contents(journal)
    assert len(before) == (len(upgraded(dump)) + 1 if has_records else 0)

    assert_old_scripts_fail(dump, client)
    assert contents(journal) == before
    assert set(client.keys()) == REDIS_KEYS


@every_version
def test_an_old_process_that_is_still_connected_can_do_nothing_in_sqlite(version, restore):
    dump = released.load("sqlite", version)
    path = restore(dump)
    with closing(sqlite3.connect(path, isolation_level=None)) as old:
        for statement, parameters in dump["to_connect"] + dump["to_claim"]:
            old.executescript(statement) if parameters is None else old.execute(
                statement, parameters
            )
        old.commit()
        journal = open_journal(path)
        before = contents(journal)
        assert len(before) == len(upgraded(dump)) + 1

        reads_and_writes = [each for each in dump["to_claim"] if each[1]]
        assert len(reads_and_writes) >= 2
        for statement, parameters in reads_and_writes:
            with pytest.raises(sqlite3.OperationalError, match="no such table"):
                old.execute(statement, parameters)
    assert contents(journal) == before


# Redis as people run it


@every_version
@pytest.mark.parametrize("permissions", [ACL, NOTHING_DANGEROUS], ids=["listed", "not dangerous"])
def test_the_documented_permissions_migrate_and_touch_nothing_else(
    version, permissions, redis_server
):
    dump, client = released.load("redis", version), redis_server.client
    released.restore_redis(dump, client)
    others = {"cache:1", "sume:job:of another program", "sume:cache"}
    client.mset(dict.fromkeys(others, "theirs"))

    assert contents(open_journal(redis_server.url_of_user(permissions))) == upgraded(dump)
    assert set(client.keys()) == REDIS_KEYS | others
    assert {client.ttl(key) for key in REDIS_KEYS} == {-1}


@pytest.mark.parametrize("obstacle", ["permissions", "allkeys-lru"])
def test_old_processes_are_not_stopped_by_one_that_cannot_work(obstacle, redis_server):
    client = redis_server.client
    released.restore_redis(released.load("redis", "0.1.0"), client)
    before = set(client.keys())
    if obstacle == "allkeys-lru":
        client.config_set("maxmemory-policy", obstacle)
    url = redis_server.url_of_user(ACL_OF_0_2 if obstacle == "permissions" else ACL)

    with pytest.raises(JournalError, match=obstacle):
        add(open_journal(url))
    assert client.get("sume:format") == "1"
    assert set(client.keys()) == before


def test_a_full_redis_is_migrated_once_there_is_room(redis_server):
    dump, client = released.load("redis", "0.2.0"), redis_server.client
    released.restore_redis(dump, client)
    journal = open_journal(redis_server.url)
    client.config_set("maxmemory", 1)
    with pytest.raises(JournalError, match="Redis is full"):
        journal.records()
    client.config_set("maxmemory", 0)
    assert contents(journal) == upgraded(dump)
