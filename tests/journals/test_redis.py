import logging
import pickle
import re
import signal
import threading
import time
import traceback
from collections import Counter
from itertools import takewhile
from urllib.parse import quote

import pytest
import redis

from sume_transport import JournalError
from sume_transport.journals import _owners, _redis
from sume_transport.journals._open import open_journal
from sume_transport.journals._redis_scripts import KEYS
from tests.redis_server import RedisServer

from .actions import (
    LABEL,
    STRANGER,
    add,
    add_all,
    claim,
    eventually,
    find,
    first_orphan,
    get,
    name,
    orphans,
    record,
    revised,
    sees_alive,
    swap,
    take_over,
    write_in_passing,
)
from .permissions import ACL, ACL_OF_0_2, NOTHING_DANGEROUS

PASSWORD = "hunter2/s3cr@t#"
RECORDS, INDEX = KEYS
IMPATIENT = "?socket_timeout=0.1"

EVERY_USE = (
    name,
    add,
    lambda journal: sees_alive(journal, STRANGER),
    lambda journal: get(journal, "id"),
    lambda journal: find(journal, "job_1"),
    lambda journal: first_orphan(journal, LABEL),
    lambda journal: journal.records(),
    lambda journal: journal.named("shoot"),
    lambda journal: journal.unfinished(),
)


@pytest.fixture
def place(empty_redis):
    return empty_redis.url


def refusals(journal):
    errors = []
    for use in EVERY_USE:
        with pytest.raises(JournalError) as refusal:
            use(journal)
        errors.append(refusal.value)
    return errors


def test_a_newer_format_is_refused_untouched(empty_redis, journal):
    empty_redis.client.hset(RECORDS, "#format", 3)
    assert all("Upgrade sume_transport" in str(error) for error in refusals(journal))
    assert empty_redis.client.keys() == [RECORDS]
    assert empty_redis.client.hgetall(RECORDS) == {"#format": "3"}


def test_a_newer_format_in_another_layout_is_not_migrated(empty_redis, journal):
    empty_redis.client.set("sume:format", 3)
    with pytest.raises(JournalError, match=r"has format 3.*Upgrade sume_transport"):
        add(journal)
    assert empty_redis.client.keys() == ["sume:format"]
    assert empty_redis.client.get("sume:format") == "3"


@pytest.mark.parametrize("skew", [-1e6, 1e6])
def test_a_lifetime_does_not_depend_on_our_clock(journal, skew):
    on_time = add(journal)
    now = time.time() + skew
    skewed = add(journal, updated=now, expires=now + 3600)
    journal.swap_all([])  # which purges
    assert set(journal.records()) == {on_time, skewed}


def test_an_expired_record_leaves_nothing_behind(empty_redis, journal):
    first = add(journal, job_id="job_1", owner=STRANGER, name="shoot")
    assert swap(journal, first, revised(first, job_id="job_2", expires=first.updated + 0.02))

    assert eventually(lambda: journal.swap_all([]) == [] and journal.records() == [])
    assert empty_redis.client.hkeys(RECORDS) == ["#format"]
    assert empty_redis.client.zrange(INDEX, 0, -1) == ["#"]


@pytest.mark.parametrize("listing", ["named", "unfinished"])
def test_a_listing_is_read_in_pages_and_reads_no_other_record(
    empty_redis, journal, monkeypatch, listing
):
    monkeypatch.setattr(_redis, "PAGE_SIZE", 10)
    add_all(journal, [record(name=f"shooting/{n}", state="closed") for n in range(500)])
    wanted = add_all(journal, [record(name=f"shoot/{n}") for n in range(35)])
    empty_redis.client.config_resetstat()

    found = journal.named("shoot") if listing == "named" else journal.unfinished()

    assert set(found) == set(wanted)
    commands = calls(empty_redis.client)
    assert commands["evalsha"] >= 4
    assert commands["hmget"] < 50


def test_a_stale_entry_does_not_expose_the_next_user_of_its_id(empty_redis, journal):
    add(journal, id="order-42")
    empty_redis.client.hdel(RECORDS, "order-42")
    add(journal, id="order-42", label="another", owner=journal.owner())
    assert first_orphan(journal, LABEL) is None


def calls(client):
    """How often each command has run since the last `config_resetstat`."""
    stats = client.info("commandstats")
    return Counter({name.removeprefix("cmdstat_"): each["calls"] for name, each in stats.items()})


@pytest.mark.parametrize("holder", ["living", "dead"])
def test_a_claim_among_10_000_records_is_two_short_scripts(empty_redis, journal, holder):
    owner = {"living": journal.owner(), "dead": STRANGER}[holder]
    for _ in range(10):
        add_all(journal, [record(owner=owner) for _ in range(1000)])
    orphans(journal)  # which gives a dead owner its grace
    empty_redis.client.config_resetstat()

    assert len(orphans(journal, limit=2)) == (0 if holder == "living" else 2)
    assert claim(journal)

    commands = calls(empty_redis.client)
    assert (commands["evalsha"], commands["eval"]) == (2, 0)
    assert commands.total() < 100


def test_a_backlog_of_expired_records_slows_only_the_first_claim(empty_redis, journal):
    add_all(journal, [record(expires=0.0) for _ in range(3000)])
    time.sleep(0.002)  # Redis's clock counts milliseconds
    assert orphans(journal, now=time.time()) == []
    empty_redis.client.config_resetstat()
    assert orphans(journal, now=time.time()) == []
    assert calls(empty_redis.client).total() < 10


@pytest.mark.parametrize("asked", ["for orphans", "who is living", "one by one"])
def test_forty_dead_owners_share_one_grace(empty_redis, journal, monkeypatch, asked):
    monkeypatch.setattr(_owners, "RESTART_SECONDS", 0)
    monkeypatch.setattr(_owners, "VERDICT_SECONDS", 600)
    left_open = add_all(journal, [record(owner=f"{number:016x}") for number in range(40)])
    owners = [each.owner for each in left_open]
    questions = {"for orphans": [], "who is living": [owners], "one by one": list(zip(owners))}
    empty_redis.client.config_resetstat()

    assert not any(journal.living(some) for some in questions[asked])
    assert set(orphans(journal)) == set(left_open)

    polls = calls(empty_redis.client)["evalsha"] - len(questions[asked])
    assert 3 < polls <= _owners.GRACE_SECONDS / _owners.POLL_SECONDS + 8


@pytest.fixture
def suspend(start_worker):
    """Depends on the workers, so that its timers end before they do."""
    timers = []

    def suspend(worker, seconds):
        worker.send_signal(signal.SIGSTOP)
        timers.append(threading.Timer(seconds, worker.send_signal, [signal.SIGCONT]))
        timers[-1].start()

    yield suspend
    for timer in timers:
        timer.join()


def test_an_owner_whose_connection_drops_is_not_robbed(
    empty_redis, journal, start_worker, suspend, monkeypatch
):
    monkeypatch.setattr(_owners, "GRACE_SECONDS", 20)  # so that a busy machine passes too
    worker = start_worker(empty_redis.url)
    worker.do(claim)
    for _ in range(2):
        suspend(worker, seconds=0.1)
        assert empty_redis.client.client_kill_filter(_type="pubsub") >= 1
        assert take_over(journal) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "permissions",
    [ACL, pytest.param(NOTHING_DANGEROUS, marks=pytest.mark.slow)],
    ids=["INFO", "no"],
)
def test_a_restart_keeps_keys_and_spares_the_living(
    tmp_path, start_worker, suspend, monkeypatch, permissions
):
    monkeypatch.setattr(_redis, "FAILOVER_SECONDS", 3.0)
    user = ["--user", "sume", "on", ">secret", *permissions.split()]
    with RedisServer(tmp_path, appendonly=True, options=user) as server:
        url = f"redis://sume:secret@127.0.0.1:{server.port}"
        journal, living, dead = open_journal(url), *map(start_worker, [url] * 2)
        written = claim(journal) + living.do(claim) + dead.do(claim)
        if permissions == NOTHING_DANGEROUS:
            assert not sees_alive(journal, STRANGER)  # which waits until our subscription is old
        suspend(living, seconds=0.7)  # longer than a dropped connection's grace
        server.kill()
        dead.kill()

        server.start()

        assert set(journal.records()) == set(written)
        assert sees_alive(journal, written[1].owner)
        assert take_over(journal) == [written[2].id]


def test_with_redis_down_every_use_names_the_remedy_until_it_is_back(redis_server):
    journal = open_journal(redis_server.url)
    owner = journal.owner()
    redis_server.stop()
    assert eventually(lambda: not succeeds(name, journal))  # once it has seen its connection close
    assert all("Check that Redis is up" in str(error) for error in refusals(journal))
    redis_server.start()
    assert claim(journal)[0].owner == owner


def test_with_redis_hanging_every_use_gives_up_until_it_answers(redis_server):
    journal = open_journal(redis_server.url + IMPATIENT)
    with redis_server.frozen():
        assert all("Timeout" in str(error) for error in refusals(journal))
    assert eventually(lambda: succeeds(claim, journal))


def succeeds(use, journal):
    try:
        use(journal)
    except JournalError:
        return False
    return True


@pytest.fixture
def lose_next_reply(monkeypatch):
    read_response = redis.Connection.read_response

    def lose(connection, *arguments, **options):
        reply = read_response(connection, *arguments, **options)
        if threading.current_thread() is not threading.main_thread():
            return reply
        monkeypatch.setattr(redis.Connection, "read_response", read_response)
        raise redis.ConnectionError("Connection closed by server.")

    return lambda: monkeypatch.setattr(redis.Connection, "read_response", lose)


def test_a_swap_whose_reply_is_lost_still_tells_who_won(journal, lose_next_reply):
    write_in_passing(journal)  # so that the next reply is a swap's
    first = record()
    second = revised(first)
    for old, new, wins in [
        (None, first, True),
        (first, second, True),
        (first, revised(first), False),
        (None, revised(first), False),
    ]:
        lose_next_reply()
        assert swap(journal, old, new) is wins


def test_a_closed_journals_keys_can_be_taken_over(place, journal, start_worker):
    [left_open] = claim(journal)
    journal.close()
    heir = start_worker(place)
    assert eventually(lambda: heir.do(take_over) == [left_open.id])


def test_a_full_redis_refuses_a_change_whole(redis_server):
    journal = open_journal(redis_server.url)
    stored = add(journal)
    redis_server.client.config_set("maxmemory", 1)
    with pytest.raises(JournalError, match="maxmemory"):
        swap(journal, stored, revised(stored))
    assert get(journal, stored.id) == stored
    assert orphans(journal) == journal.unfinished() == [stored]


def use_in_every_way(journal):
    left_open = [add(journal, job_id="job_1", name="shoot/1", owner=STRANGER).id for _ in range(2)]
    assert take_over(journal) == left_open
    assert find(journal, "job_1") in journal.records()
    assert set(journal.named("shoot")) == set(journal.unfinished()) == set(journal.records())
    expired = add(journal, expires=0.0)
    assert eventually(lambda: journal.swap_all([]) == [] and get(journal, expired.id) is None)


@pytest.fixture
def short_graces(monkeypatch):
    monkeypatch.setattr(_owners, "RESTART_SECONDS", 0)
    monkeypatch.setattr(_redis, "FAILOVER_SECONDS", 0.3)


@pytest.mark.slow
@pytest.mark.usefixtures("short_graces")
def test_it_works_in_cluster_mode_and_scripts_touch_only_the_keys_they_declare(tmp_path):
    with RedisServer.cluster_node(tmp_path) as server:
        server.take_every_slot()
        with server.client.monitor() as monitor:
            use_in_every_way(open_journal(server.url))
            server.client.echo("the end")
            seen = list(takewhile(lambda each: "the end" not in each["command"], monitor.listen()))
        assert len({server.client.execute_command("CLUSTER", "KEYSLOT", key) for key in KEYS}) == 1

    declared, touched = [], set()
    for each in seen:
        command, *arguments = each["command"].split(" ")
        if command.startswith("EVAL"):
            declared = re.findall(r" (sume:format|sume:\{journal\}:\w+)", each["command"])
        elif each["client_type"] == "lua" and command not in ("TIME", "INFO", "PUBSUB"):
            assert arguments[0] in declared
            touched.add(arguments[0])
    assert touched == {*KEYS, "sume:format"}


@pytest.mark.slow
def test_a_node_that_redirects_is_named_as_the_cause(tmp_path):
    with RedisServer.cluster_node(tmp_path) as empty, RedisServer.cluster_node(tmp_path) as full:
        full.take_every_slot()
        empty.meet(full)
        with pytest.raises(JournalError, match="one of several Cluster nodes"):
            claim(open_journal(empty.url))


def test_a_unix_socket_works(tmp_path_factory):
    folder = tmp_path_factory.mktemp("u")  # short, since a socket's path is limited
    with RedisServer(folder, options=["--unixsocket", f"{folder}/s"]):
        journal = open_journal(f"unix://{folder}/s?db=3")
        assert [add(journal)] == journal.records()


@pytest.mark.usefixtures("short_graces")
@pytest.mark.parametrize("permissions", [ACL, NOTHING_DANGEROUS], ids=["listed", "not dangerous"])
def test_the_documented_permissions_are_enough(redis_server, permissions):
    use_in_every_way(open_journal(redis_server.url_of_user(permissions, database=1)))
    refused = {entry["object"] for entry in redis_server.client.acl_log()}
    assert refused <= {"client|setinfo"}  # which redis-py tries, and does without


def test_a_user_who_lacks_a_permission_is_told_so_and_changes_nothing(redis_server):
    journal = open_journal(redis_server.url_of_user(ACL_OF_0_2))
    assert all("Give this user the permissions" in str(error) for error in refusals(journal))
    assert redis_server.client.keys() == []


@pytest.mark.parametrize("lost", KEYS)
def test_a_journal_that_has_lost_a_key_serves_nothing(empty_redis, lost):
    """Without INFO we cannot see an allkeys-* policy, but we can see what it does."""
    journal = open_journal(empty_redis.url)
    add(journal)
    empty_redis.client.delete(lost)
    assert all("has lost one of the keys" in str(error) for error in refusals(journal))
    empty_redis.client.delete(*KEYS)
    assert claim(journal) == journal.records()


def test_without_info_only_a_new_subscription_means_a_long_grace(redis_server, monkeypatch):
    monkeypatch.setattr(_redis, "FAILOVER_SECONDS", 1.0)
    journal = open_journal(redis_server.url_of_user(NOTHING_DANGEROUS))
    began = time.monotonic()
    assert not sees_alive(journal, STRANGER)
    assert time.monotonic() - began >= 1.0

    redis_server.client.config_resetstat()
    assert not sees_alive(journal, "another")
    polls = calls(redis_server.client)["evalsha"]
    assert polls <= _owners.GRACE_SECONDS / _owners.POLL_SECONDS + 8


def test_scripts_are_loaded_again_when_redis_forgets_them(empty_redis, journal):
    stored = add(journal)
    empty_redis.client.script_flush()
    assert swap(journal, stored, revised(stored))


@pytest.mark.parametrize("policy", ["lru", "lfu", "random", "ttl"])
def test_a_cache_that_overflows_evicts_no_key_of_ours(redis_server, policy):
    client, journal = redis_server.client, open_journal(redis_server.url)
    stored = add_all(journal, [record(job_id=f"job_{number}") for number in range(50)])
    client.config_set("maxmemory-policy", f"volatile-{policy}")
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 1_000_000)

    for number in range(500):
        client.set(f"cache:{number}", "x" * 20_000, ex=86400)

    assert client.info("stats")["evicted_keys"] > 300
    assert {client.ttl(key) for key in client.keys("sume:*")} == {-1}
    assert set(orphans(journal, limit=50)) == set(stored)
    assert [find(journal, each.job_id) for each in stored] == stored
    assert claim(journal)


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-lfu", "allkeys-random"])
def test_a_policy_that_can_evict_any_key_is_refused_by_name(tmp_path, policy):
    options = ["--maxmemory-policy", policy, "--rename-command", "CONFIG", ""]
    with RedisServer(tmp_path, options=options) as server:
        with pytest.raises(JournalError, match=f"maxmemory-policy {policy}.*Set it to noeviction"):
            claim(open_journal(server.url))
        assert server.client.keys() == []


def test_a_redis_that_expired_records_have_filled_recovers_by_itself(redis_server):
    client, journal = redis_server.client, open_journal(redis_server.url)
    journal.owner()
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 1_000_000)
    while succeeds(lambda _: add(journal, trace="x" * 5000, expires=time.time() + 1), journal):
        pass
    assert eventually(lambda: succeeds(claim, journal))


def test_a_replica_is_named_as_the_cause(tmp_path, redis_server):
    with (
        RedisServer(tmp_path, options=["--replicaof", "127.0.0.1", str(redis_server.port)]) as copy,
        pytest.raises(JournalError, match="replica"),
    ):
        add(open_journal(copy.url))


def test_a_user_who_may_not_subscribe_gets_no_name(redis_server, monkeypatch):
    monkeypatch.setattr(_owners, "APPEAR_SECONDS", 0.2)
    journal = open_journal(redis_server.url_of_user(f"{ACL} resetchannels"))
    with pytest.raises(JournalError, match=r"subscribing to sume:owner:\* failed"):
        journal.owner()


@pytest.mark.parametrize(
    "form", ["redis://:{password}@{host}", "redis://{host}?password={password}"]
)
def test_the_password_is_shown_nowhere(tmp_path, caplog, form):
    caplog.set_level(logging.DEBUG)

    def journal_with(password, server):
        host = f"127.0.0.1:{server.port}"
        return open_journal(form.format(password=quote(password, safe=""), host=host))

    with RedisServer(tmp_path, password=PASSWORD) as server:
        journal = journal_with(PASSWORD, server)
        assert claim(journal) == journal.records()
        errors = refusals(journal_with(f"{PASSWORD}-mistyped", server))
        assert "Check the user and the password" in str(errors[0])
    errors += refusals(journal)  # closed, so it must ask even for its name
    # A server that does not know a command quotes its arguments.
    with RedisServer(tmp_path, options=["--rename-command", "AUTH", ""]) as server:
        errors += refusals(journal_with(PASSWORD, server))

    shown = [repr(journal), caplog.text]
    for error in errors:
        assert error.__cause__ is error.__context__ is None
        shown += [*traceback.format_exception(error), str(pickle.dumps(error))]
    assert "hunter2" not in "".join(shown)
