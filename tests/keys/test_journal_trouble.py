"""What a call does when the journal is away, and what it leaves there."""

import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sume_transport
from sume_transport import JournalError, enable
from sume_transport.journals import _open
from sume_transport.testing import faults, isolated

from ..own_store import OwnStore
from ..support import API, AUTH, FOX, PATIENCE, VIDEO, http, job_id, states, until


class Flaky(OwnStore):
    down = False
    writes_then_fails = False

    def __getattribute__(self, name):
        if name in ("owner", "swap", "get", "find", "orphan") and self.down:
            raise OSError("disk on fire")
        return super().__getattribute__(name)

    def swap(self, old, new):
        done = super().swap(old, new)
        if self.writes_then_fails:
            self.writes_then_fails = False
            raise TimeoutError
        return done


@pytest.fixture
def journal():
    with isolated(journal := Flaky()):
        yield journal


@pytest.mark.parametrize("content", [b"my notes\n", b"SQLite format 3\0" + bytes(4080), None])
def test_a_submit_sends_nothing_if_its_key_cannot_be_kept(
    sandbox, connect_in_real_time, journal_path, content
):
    journal_path.write_bytes(content or b"")
    caller = connect_in_real_time(journal=journal_path if content else journal_path / "inside")
    with pytest.raises(JournalError, match="SUME_TRANSPORT_JOURNAL"):
        caller.submit()
    assert sandbox.requests == []
    assert caller.wait(sandbox.client().post(VIDEO).json()["data"]["request_id"]).artifacts
    assert journal_path.read_bytes() == (content or b"")


def test_an_accepted_job_reaches_the_caller_and_the_journal_catches_up(sandbox, journal, caplog):
    def answer(request):
        journal.down = len(sandbox.submits) == 0
        return sandbox.transport(http).handle_request(request)

    client = enable(http.Client(transport=http.MockTransport(answer), headers=AUTH))
    assert job_id(client.post(API + VIDEO, json=FOX)) == sandbox.ledger[0].id
    assert caplog.text.count("disk on fire") == 1
    journal.down = False
    client.post(API + VIDEO, json=FOX)
    assert states() == ["accepted"] * 2
    assert sandbox.charges == 2


def test_a_key_lost_while_the_journal_was_away_still_serves_the_retry(sandbox, journal):
    def answer(request):
        journal.down = len(sandbox.submits) == 0
        return sandbox.transport(http).handle_request(request)

    client = enable(http.Client(transport=http.MockTransport(answer), headers=AUTH), max_attempts=1)
    sandbox.play(faults.drop_reply())
    for error in (http.TransportError, JournalError):
        with pytest.raises(error):
            client.post(API + VIDEO, json=FOX)
    journal.down = False
    client.post(API + VIDEO, json=FOX)
    assert sandbox.charges == 1


def test_an_idle_process_catches_up_when_the_journal_is_back(sandbox, journal):
    def answer(request):
        journal.down = True
        raise http.ReadError("lost")

    with pytest.raises(http.ReadError):
        enable(http.Client(transport=http.MockTransport(answer)), max_attempts=1).post(API + VIDEO)
    journal.down = False
    until(lambda: [record.state for record in journal.records()] == ["unanswered"])


def test_a_write_that_happened_but_raised_does_not_strand_the_key(sandbox, journal):
    def answer(request):
        journal.writes_then_fails = not sandbox.requests
        return sandbox.transport(http).handle_request(request)

    client = http.Client(transport=http.MockTransport(answer), base_url=API, headers=AUTH)
    enable(client, resume=True)
    sandbox.job_seconds = 100
    with pytest.raises(sume_transport.WaitTimeout):
        sume_transport.run(client, VIDEO, json=FOX, timeout=50)
    sume_transport.run(client, VIDEO, json=FOX)
    assert (sandbox.charges, states()) == (1, [])


def test_a_takeover_that_was_written_but_raised_is_undone(sandbox, journal, connect_in_real_time):
    caller = connect_in_real_time(max_attempts=1)
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        caller.submit()
    journal.writes_then_fails = True
    with pytest.raises(JournalError):
        caller.submit()
    caller.submit()
    assert sandbox.charges == 1


def test_the_default_journal_is_private_and_in_the_users_state_folder(scripts, tmp_path):
    del scripts.environment["SUME_TRANSPORT_JOURNAL"]
    scripts.environment |= {"HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path / "state")}
    scripts.run("sume_transport.pending()")
    assert list(tmp_path.iterdir()) == []
    scripts.run("client.post(VIDEO)")
    (journal,) = tmp_path.rglob("sume-transport/journal.sqlite3")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (journal.parent, journal)] == [
        0o700,
        0o600,
    ]


@pytest.mark.parametrize("chosen", [False, True])
def test_the_default_journal_warns_once_where_the_disk_will_not_last(scripts, tmp_path, chosen):
    if not chosen:
        del scripts.environment["SUME_TRANSPORT_JOURNAL"]
    scripts.environment |= {"HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
    scripts.environment["AWS_LAMBDA_FUNCTION_NAME"] = "render"
    said = scripts.run("client.post(VIDEO); client.post(VIDEO)").stderr
    assert said.count("On AWS Lambda") == (not chosen)


@pytest.mark.parametrize("platform", ["Docker", "Amazon ECS"])
def test_in_a_container_the_warning_names_postgres_and_redis(
    sandbox, monkeypatch, tmp_path, caplog, platform
):
    monkeypatch.delenv("SUME_TRANSPORT_JOURNAL")
    monkeypatch.setattr(_open, "default_location", lambda: tmp_path / "default.sqlite3")
    (mark := tmp_path / ".dockerenv").touch()
    monkeypatch.setattr(_open, "_CONTAINER_MARKS", {mark: _open._CONTAINER_MARKS["/.dockerenv"]})
    if platform == "Amazon ECS":
        monkeypatch.setenv("ECS_CONTAINER_METADATA_URI_V4", "set by the agent")
    client = enable(http.Client(transport=sandbox.transport(http), base_url=API, headers=AUTH))
    for _ in range(2):
        client.post(VIDEO, json=FOX)
    (warning,) = caplog.messages
    assert warning.startswith(f"On {platform} ") and "Postgres or Redis" in warning


def test_a_submit_does_not_wait_for_pending_to_read_the_journal(sandbox):
    listing, submitted = threading.Event(), threading.Event()

    class SlowToList(OwnStore):
        def unfinished(self):
            listing.set()
            submitted.wait(PATIENCE)
            return self.records()

    client = http.Client(transport=sandbox.transport(http), base_url=API, headers=AUTH)
    enable(client, journal=(store := SlowToList()), max_wait=5)
    with ThreadPoolExecutor(1) as pool:
        keys = pool.submit(sume_transport.pending, store)
        assert listing.wait(PATIENCE)
        job = job_id(client.post(VIDEO, json=FOX))
        submitted.set()
    assert [key.job_id for key in keys.result()] == [job]


def test_finished_jobs_leave_no_key_that_could_be_taken(sandbox, journal):
    client = enable(http.Client(transport=sandbox.transport(http), base_url=API, headers=AUTH))
    for _ in range(5):
        sume_transport.run(client, VIDEO, json=FOX)
        client.get(f"/v1/jobs/{job_id(client.post(VIDEO, json=FOX))}/result")
    assert {(record.state, record.label) for record in journal.records()} == {("closed", None)}


@pytest.mark.anyio
async def test_the_event_loop_never_touches_the_journal(sandbox):
    threads = set()

    class Watched(OwnStore):
        def _load(self, record_id):
            threads.add(threading.current_thread())
            return super()._load(record_id)

        def records(self):
            threads.add(threading.current_thread())
            return super().records()

    client = http.AsyncClient(transport=sandbox.transport(http), base_url=API, headers=AUTH)
    with isolated(Watched()):
        enable(client)
        threads.clear()
        await sume_transport.run_async(client, VIDEO, json=FOX)
        await client.get(f"/v1/jobs/{job_id(await client.post(VIDEO, json=FOX))}")
        assert threads and threading.current_thread() not in threads
