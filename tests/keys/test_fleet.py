"""Many real processes on one journal, of any kind, judged by the sandbox's ledger."""

import asyncio
import logging
import math
import traceback
from contextlib import ExitStack

import pytest

import sume_transport
from sume_transport import JournalError, enable
from sume_transport.journals._open import open_journal
from sume_transport.testing import faults

from ..postgres_server import PostgresServer
from ..redis_server import RedisServer
from ..support import API, AUTH, FOX, VIDEO, Scripts, http, job_id, slow, until

HOLD_FIVE = """
jobs = [client.post(VIDEO, json=FOX).json()["data"]["status_url"] for _ in range(5)]
if sys.argv[1:] == ["fork"]:
    if os.fork() == 0:
        client.post(VIDEO, json={"prompt": "the child's"})
        sys.exit()
    os.wait()
print("waiting", flush=True)
sys.stdin.read()
"""

on_servers = pytest.mark.parametrize("place", ["redis", "postgres"], indirect=True)


@pytest.fixture
def fleet(sandbox, url, place):
    sandbox.job_seconds = math.inf
    return Scripts(url, place)


def connected(sandbox, journal, transport=None, kind=http.Client, **settings):
    client = kind(transport=transport or sandbox.transport(http), base_url=API, headers=AUTH)
    return enable(client, journal=journal, **settings)


@pytest.mark.slow
def test_three_workers_race_for_a_killed_workers_five_jobs(sandbox, fleet):
    racer = """
        sume_transport.enable(client, resume=True)
        print("ready", flush=True); input()
        for _ in range(2):
            print(client.post(VIDEO, json=FOX).json()["data"]["job"]["id"], flush=True)
        sys.stdin.read()
        """
    with ExitStack() as running:
        racers = [running.enter_context(fleet.started(racer)) for _ in range(3)]
        with fleet.started(HOLD_FIVE) as victim:
            said = [each.stdout.readline().strip() for each in (victim, *racers)]
            assert said == ["waiting", "ready", "ready", "ready"]
        for each in racers:
            print(file=each.stdin, flush=True)
        taken = [each.stdout.readline().strip() for each in racers for _ in range(2)]
    assert sorted(taken) == sorted(job.id for job in sandbox.ledger)
    assert sandbox.charges == 5 + 1


@pytest.mark.parametrize("place", ["sqlite", slow("redis"), slow("postgres")], indirect=True)
def test_a_worker_is_not_robbed_after_its_child_has_come_and_gone(sandbox, fleet):
    with fleet.started(HOLD_FIVE, "fork") as worker:
        assert worker.stdout.readline() == "waiting\n"
        fleet.run("sume_transport.enable(client, resume=True).post(VIDEO, json=FOX)")
    assert sandbox.charges == 5 + 1 + 1


@pytest.mark.slow
@on_servers
def test_a_worker_is_not_robbed_when_its_connection_drops(sandbox, url, fleet, place, request):
    def cut_connections():
        if place.startswith("redis"):
            request.getfixturevalue("empty_redis").client.client_kill_filter(_type="pubsub")
        else:
            request.getfixturevalue("empty_postgres").server.cut_connections()

    client = http.Client(base_url=url, headers=AUTH, verify=False)
    enable(client, base_url=url, journal=place, resume=True)
    with client, fleet.started(HOLD_FIVE) as worker:
        assert worker.stdout.readline() == "waiting\n"
        for _ in range(3):
            cut_connections()
            assert not client.post(VIDEO, json=FOX).extensions["sume"].replayed
    assert sandbox.charges == 5 + 3


@pytest.mark.slow
def test_four_machines_of_sixteen_threads_lose_no_key(sandbox, fleet):
    """Each thread loses a reply, and then a second fleet sends everything again."""
    machine = """
        from concurrent.futures import ThreadPoolExecutor
        def submit(thread):
            for n in range(3):
                try:
                    body = {"machine": sys.argv[1], "thread": thread, "n": n}
                    client.post(VIDEO, json=body, extensions={"sume": {"max_attempts": 1}})
                except httpx.TransportError:
                    pass
        list(ThreadPoolExecutor(16).map(submit, range(16)))
        """
    for fault in (faults.drop_reply(), None):
        sandbox.outage(fault)
        with ExitStack() as running:
            machines = [running.enter_context(fleet.started(machine, n)) for n in range(4)]
            assert [each.wait() for each in machines] == [0] * 4
    assert len(sandbox.submits) == 2 * sandbox.charges == 2 * 4 * 16 * 3


def test_with_redis_down_reads_go_on_and_submits_wait_for_it(sandbox, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with RedisServer(tmp_path, password="s3cret/pa55", appendonly=True) as redis:

        def answer(request):
            if not sandbox.submits:
                redis.kill()
            return sandbox.transport(http).handle_request(request)

        client = connected(sandbox, redis.url, http.MockTransport(answer))
        job = job_id(client.post(VIDEO, json=FOX))  # accepted just as Redis dies
        with pytest.raises(JournalError) as raised:
            client.post(VIDEO, json=FOX)
        assert len(sandbox.submits) == 1
        assert client.get(f"/v1/jobs/{job}/result").status_code == 200

        redis.start()
        client.post(VIDEO, json=FOX)
        assert [key.job_id for key in sume_transport.pending(redis.url)] == [sandbox.ledger[1].id]
    assert sandbox.charges == 2
    assert "s3cret" not in caplog.text + "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("kind", ["redis", "postgres"])
def test_an_open_key_survives_a_crash_of_the_server(sandbox, tmp_path, kind):
    with RedisServer(tmp_path, appendonly=True) if kind == "redis" else PostgresServer() as server:
        client = connected(sandbox, server.url, max_attempts=1)
        sandbox.play(faults.drop_reply())
        with pytest.raises(http.TransportError):
            client.post(VIDEO, json=FOX)
        server.kill()
        server.start()
        client.post(VIDEO, json=FOX)
    assert sandbox.charges == 1


def test_records_leave_redis_after_the_recovery_window(sandbox, empty_redis, monkeypatch):
    monkeypatch.setattr("sume_transport._keys.ledger.JOB_LIFETIME", 0.5)
    monkeypatch.setattr("sume_transport._keys.ledger.STRANGERS_LIFETIME", 0.5)
    monkeypatch.setattr("sume_transport._keys.ledger.DAY", 0)
    connected(sandbox, empty_redis.url, recovery_window=0.5).post(VIDEO, json=FOX)
    journal = open_journal(empty_redis.url)
    until(lambda: journal.swap_all([]) == journal.records() == [])  # any write purges


def test_a_second_event_loop_uses_the_same_journal(sandbox, place):
    client = connected(sandbox, place, kind=http.AsyncClient, max_attempts=1)
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        asyncio.run(client.post(VIDEO, json=FOX))
    asyncio.run(client.post(VIDEO, json=FOX))
    assert sandbox.charges == 1
