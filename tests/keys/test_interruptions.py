"""Signals, and a journal that does not answer: neither may hang a call or change its error."""

import asyncio
import math
import threading

import pytest

from sume_transport import JournalError, _process, enable, pending
from sume_transport.testing import faults, isolated

from ..own_store import OwnStore
from ..support import API, AUTH, FOX, VIDEO, Scripts, http, job_id, slow, until

IN_PROCESS = """
import random, signal, traceback
from sume_transport.testing import Sandbox
sandbox = Sandbox(job_seconds=1e9)
client = sume_transport.enable(sandbox.client(), base_url="https://api.sume.com")
client.post(VIDEO, json="the first, which imports and opens what the rest need")
chance = random.Random(0)

def interrupted(call):
    began = time.perf_counter()
    call()
    signal.setitimer(signal.ITIMER_REAL, (time.perf_counter() - began) * chance.random() + 1e-5)
    while signal.getitimer(signal.ITIMER_REAL)[0]:
        call()
    call()
"""


@pytest.fixture
def anywhere(url, place):
    return Scripts(url, place)


@pytest.mark.parametrize(
    ("place", "base"),
    [
        ("sqlite", "Exception"),
        *(slow(place, "KeyboardInterrupt") for place in ("sqlite", "redis", "postgres")),
        *(slow(place, "Exception") for place in ("redis", "postgres")),
    ],
    indirect=["place"],
)
def test_a_signal_handlers_exception_arrives_as_itself(anywhere, base):
    script = f"""
class TimeLimit({base}):
    pass

def handler(_, frame):
    global landed
    landed = traceback.extract_stack(frame, limit=4)
    raise TimeLimit

# Python itself drops an exception that lands in a finalizer.
sys.unraisablehook = lambda dropped: signal.setitimer(signal.ITIMER_REAL, 1e-4)
signal.signal(signal.SIGALRM, handler)
arrived = 0
for n in range(400):
    try:
        interrupted(lambda: client.post(VIDEO, json=n))
        print("swallowed at", landed)
    except TimeLimit:
        arrived += 1
print(arrived, client.post(VIDEO, json="the last").status_code)
"""
    assert anywhere.run(IN_PROCESS + script).stdout == "400 202\n"


@pytest.mark.parametrize("place", ["sqlite", slow("redis"), slow("postgres")], indirect=True)
def test_a_signal_handler_may_cancel_a_job_in_the_middle_of_a_submit(sandbox, anywhere):
    script = """
        import signal, threading
        jobs = [client.post(VIDEO, json=n).json()["data"]["cancel_url"] for n in range(40)]
        spare = sume_transport.enable(httpx.Client(**OPTIONS))  # httpx's pool is not re-entrant
        done = threading.Semaphore(0)

        def cancel(*_):
            spare.post(jobs.pop()).raise_for_status()
            done.release()

        def terminate():
            while jobs:
                time.sleep(0.003)
                os.kill(os.getpid(), signal.SIGTERM)
                done.acquire()

        signal.signal(signal.SIGTERM, cancel)
        threading.Thread(target=terminate).start()
        while jobs:
            client.post(VIDEO, json=FOX)
        """
    sandbox.job_seconds = math.inf
    anywhere.run(script)
    assert sum(job.status == "canceled" for job in sandbox.ledger) == 40


def test_a_call_commits_for_itself_where_no_thread_can_start(sandbox, scripts):
    script = """
        import threading
        def refuse(self):
            raise RuntimeError("can't start new thread")
        threading.Thread.start = refuse
        for _ in range(2):
            try:
                client.post(VIDEO, json=FOX, extensions={"sume": {"max_attempts": 1}})
            except httpx.TransportError:
                pass
        """
    sandbox.play(faults.drop_reply())
    scripts.run(script)
    assert (len(sandbox.submits), sandbox.charges) == (2, 1)


def connected(sandbox, journal, kind=http.Client, **settings):
    client = kind(transport=sandbox.transport(http), base_url=API, headers=AUTH)
    return enable(client, journal=journal, **settings)


@pytest.mark.parametrize("kind", ["redis_server", slow("postgres_server")])
def test_max_wait_bounds_the_wait_for_a_frozen_server(sandbox, request, kind):
    server = request.getfixturevalue(kind)
    client = connected(sandbox, server.url, max_wait=0.1)
    client.post(VIDEO, json="before", extensions={"sume": {"max_wait": 60}})
    with server.frozen(), pytest.raises(JournalError, match="within max_wait"):
        client.post(VIDEO, json=FOX)
    assert sandbox.charges == 1


class Stuck(OwnStore):
    def __init__(self):
        super().__init__()
        self.entered, self.released = threading.Event(), threading.Event()

    def swap(self, old, new):
        self.entered.set()
        self.released.wait()
        return super().swap(old, new)


def test_a_cancelled_task_leaves_a_stuck_journal_at_once_and_its_claim_is_undone(sandbox):
    async def main():
        client = connected(sandbox, store, http.AsyncClient)
        submit = asyncio.create_task(client.post(VIDEO, json=FOX))
        await asyncio.to_thread(store.entered.wait)
        submit.cancel()
        await asyncio.wait([submit])

    store = Stuck()
    asyncio.run(main())
    store.released.set()
    until(lambda: [record.state for record in store.records()] == ["unused"])
    assert sandbox.requests == []


def test_a_long_wait_for_the_journal_is_announced_once(sandbox, caplog, monkeypatch):
    monkeypatch.setattr(_process, "LONG_WAIT", 0.01)
    store = Stuck()
    submit = threading.Thread(target=connected(sandbox, store).post, args=[VIDEO])
    submit.start()
    until(lambda: caplog.messages)
    store.released.set()
    submit.join()
    assert [message.rpartition("Reason: ")[2] for message in caplog.messages] == ["journal."]


@pytest.mark.parametrize(("hint", "lines"), [(2, 0), (30, 1)])
@pytest.mark.parametrize("code", ["rate_limited", "queue_full", "overloaded"])
def test_a_long_wait_for_sume_is_announced_once_with_its_reason(
    sandbox, caller, caplog, code, hint, lines
):
    sandbox.play(*[faults.error(code, retry_after=hint)] * 2)
    assert job_id(caller.submit())
    assert [f"Reason: {code}." in message for message in caplog.messages] == [True] * lines


def test_a_crowd_of_tasks_claims_its_keys_a_few_at_a_time(sandbox):
    async def main():
        client = connected(sandbox, "memory", http.AsyncClient)
        crowd = [asyncio.create_task(client.post(VIDEO, json=n)) for n in range(300)]
        await asyncio.sleep(0)
        assert 0 < len(pending(journal="memory")) < 100
        crowd.pop(200).cancel()
        await asyncio.gather(*crowd)

    with isolated():
        asyncio.run(main())
    assert sandbox.charges == 299


def test_a_result_whose_read_is_cancelled_in_the_journal_is_still_pending(sandbox):
    class Cancelling(OwnStore):
        task = None

        def swap(self, old, new):
            if new.state == "closed" and new.job_id and (task := self.task):
                self.task = None
                task.get_loop().call_soon_threadsafe(task.cancel)
                until(task.cancelling)
            return super().swap(old, new)

    async def main():
        client = connected(sandbox, store, http.AsyncClient)
        job = job_id(await client.post(VIDEO, json=FOX))
        store.task = asyncio.create_task(client.get(f"/v1/jobs/{job}"))
        with pytest.raises(asyncio.CancelledError):
            await store.task

    store = Cancelling()
    asyncio.run(main())
    assert [key.state for key in pending(store)] == ["accepted"]
