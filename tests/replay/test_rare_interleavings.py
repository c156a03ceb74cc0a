"""A run keeps its takes and its limits through a blip of the journal, a race, or a late worker."""

import asyncio
import gc
import json
import tempfile
import textwrap
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest

import sume_transport
from sume_transport import BudgetExceeded, JournalError, replay, step
from sume_transport.testing import Sandbox, faults, isolated

from ..own_store import OwnStore
from ..support import FOX, PATIENCE, VIDEO, job_id


@pytest.fixture
def client(sandbox, skipping):
    return sume_transport.enable(sandbox.client())


def buy(client):
    return sume_transport.run(client, VIDEO, json=FOX).id


# A journal that fails once


class FlakyStore(OwnStore):
    """Fails one call, after that call has had its effect or before."""

    def __init__(self, *, after_effect):
        super().__init__()
        self.after_effect = after_effect
        self.calls_to_go = 0

    def get(self, record_id):
        return self._call(super().get, record_id)

    def swap(self, old, new):
        return self._call(super().swap, old, new)

    def _call(self, method, *arguments):
        self.calls_to_go -= 1
        if self.calls_to_go != 0:
            return method(*arguments)
        if self.after_effect:
            method(*arguments)
        raise JournalError("The store is away.")


def buy_and_retry(client):
    try:
        return buy(client)
    except JournalError:
        return buy(client)


def three_takes(client):
    with replay("film"):
        return [buy_and_retry(client) for _ in range(3)]


def three_steps(client):
    with replay("film"):
        return [in_step(client, name) for name in "abc"]


def in_step(client, name):
    with step(name):
        return buy_and_retry(client)


@pytest.mark.slow
@pytest.mark.parametrize("after_effect", [False, True])
@pytest.mark.parametrize("rerun", [three_takes, three_steps])
def test_no_take_shifts_whichever_call_to_the_journal_fails(rerun, after_effect):
    for failing_call in count(1):
        store, sandbox = FlakyStore(after_effect=after_effect), Sandbox()
        with isolated(store):
            client = sume_transport.enable(sandbox.client())
            takes = three_takes(client)
            store.calls_to_go = failing_call
            assert rerun(client) == takes, failing_call
            if store.calls_to_go > 0:
                break
            assert rerun(client) == takes, failing_call
        assert sandbox.charges == 3
    assert failing_call > 3


def test_a_dry_run_keeps_an_adopted_take_for_the_steps_second_entry(sandbox, client):
    with replay("film"):
        take = buy(client)
    with replay("film", dry_run=True) as plan:
        assert [in_step(client, "a"), in_step(client, "a")] == [take, take]
    assert (plan.bought, sandbox.charges) == (0, 1)


# Refused submits leave no bodies behind

MEGABYTE = 10**6


@contextmanager
def memory_stays_below(limit):
    tracemalloc.start()
    try:
        yield
        gc.collect()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < limit


def test_an_outage_of_the_journal_does_not_fill_memory(sandbox):
    class Store(OwnStore):
        is_down = False

        def swap(self, old, new):
            self.is_down = self.is_down or bool(sandbox.submits)
            if self.is_down:
                raise JournalError("The disk is full.")
            return super().swap(old, new)

    with isolated(Store()):
        client = sume_transport.enable(sandbox.client())
        client.post(VIDEO, json=FOX)  # whose outcome now waits for the journal
        with memory_stays_below(5 * MEGABYTE):
            for number in range(10):
                with pytest.raises(JournalError):
                    client.post(VIDEO, json={"prompt": str(number) * MEGABYTE})
    assert sandbox.charges == 1


def test_nor_does_a_request_that_gets_401_again_and_again(sandbox, client):
    sandbox.outage(faults.error("unauthorized"))
    with memory_stays_below(5 * MEGABYTE):
        for _ in range(10):
            assert client.post(VIDEO, json={"prompt": "x" * MEGABYTE}).status_code == 401
            sandbox.requests.clear()
    assert sandbox.charges == 0


# Threads


@pytest.mark.parametrize(("limit", "charges"), [({"dry_run": True}, 0), ({"max_jobs": 1}, 1)])
def test_operations_still_queued_when_a_limit_ends_the_run_buy_nothing(
    sandbox, client, limit, charges
):
    has_ended = threading.Event()

    def order(number):
        if number > 1:
            has_ended.wait(PATIENCE)
        with sume_transport.operation(f"order-{number}"):
            client.post(VIDEO, json=FOX)

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(BudgetExceeded), replay("film", **limit):
            orders = [pool.submit(order, number) for number in range(5)]
            for each in orders:
                each.result()
        has_ended.set()

    assert all("has ended" in str(each.exception()) for each in orders[2:])
    assert sandbox.charges == charges


def test_a_run_cannot_begin_while_another_thread_is_beginning_one(sandbox, client, monkeypatch):
    def begin_another():
        with pytest.raises(RuntimeError, match="film"), replay("trailer"):
            pass

    def overtaken(**options):
        monkeypatch.setattr(tempfile, "mkdtemp", make_folder)
        with ThreadPoolExecutor(1) as pool:
            rivals.append(pool.submit(begin_another))
        return make_folder(**options)

    rivals, make_folder = [], tempfile.mkdtemp
    monkeypatch.setattr(tempfile, "mkdtemp", overtaken)
    with replay("film"):
        take = buy(client)

    assert [rival.exception() for rival in rivals] == [None]
    assert [job.job_id for job in sume_transport.jobs("film")] == [take]
    assert sandbox.charges == 1


# Tasks


async def body_after(event):
    await event.wait()
    yield json.dumps(FOX).encode()


def post_slowly(client, event, **options):
    headers = {"content-type": "application/json"}
    return client.post(VIDEO, content=body_after(event), headers=headers, **options)


def test_a_task_that_is_cancelled_in_line_lets_no_later_one_overtake(sandbox):
    async def first_and_last(client):
        uploaded = asyncio.Event()
        first = asyncio.create_task(post_slowly(client, uploaded))
        middle = asyncio.create_task(client.post(VIDEO, json={"prompt": "an owl"}))
        last = asyncio.create_task(client.post(VIDEO, json=FOX))
        await asyncio.sleep(0.05)
        middle.cancel()
        await asyncio.wait([last], timeout=0.2)
        uploaded.set()
        return [job_id(await first), job_id(await last)]

    with replay("film"):
        client = sume_transport.enable(sandbox.client())
        takes = [job_id(client.post(VIDEO, json=FOX)) for _ in range(2)]
    with replay("film"):
        client = sume_transport.enable(sandbox.async_client())
        assert asyncio.run(first_and_last(client)) == takes
    assert sandbox.charges == 2


def test_one_customers_slow_body_holds_up_no_other_customers_step(sandbox):
    async def main():
        client, uploaded = sume_transport.enable(sandbox.async_client()), asyncio.Event()
        slow = post_slowly(client, uploaded, extensions={"sume": {"step": "customer-1"}})
        slow = asyncio.create_task(slow)
        await asyncio.sleep(0.01)
        async with asyncio.timeout(PATIENCE):
            await client.post(VIDEO, json=FOX, extensions={"sume": {"step": "customer-2"}})
        assert sandbox.charges == 1
        uploaded.set()
        await slow

    asyncio.run(main())
    assert sandbox.charges == 2


# Processes

WORKERS = """
import atexit, gc, multiprocessing, os
from concurrent.futures import ProcessPoolExecutor

import httpx
import sume_transport
from sume_transport import replay
from sume_transport.testing import Sandbox

def submit():
    headers = {"authorization": f"Bearer {Sandbox.API_KEY}"}
    options = dict(base_url=os.environ["SUME_API_BASE_URL"], headers=headers, verify=False)
    with sume_transport.enable(httpx.Client(**options)) as client:
        try:
            return client.post("/v1/video-router/generate", json={"prompt": "a fox"}).status_code
        except sume_transport.BudgetExceeded:
            return "refused"

def submit_here_and_in_a_worker():
    here = submit()
    with ProcessPoolExecutor(1) as pool:
        return here, pool.submit(submit).result()
"""


@pytest.fixture
def program(scripts, tmp_path):
    """Runs a script from a file, which a spawned worker can import."""

    def run(code):
        path = tmp_path / "program.py"
        path.write_text(WORKERS + textwrap.dedent(code))
        return scripts.python(path)

    return run


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_of_a_worker_is_in_the_run(sandbox, program, method):
    done = program(f"""
        if __name__ == "__main__":
            multiprocessing.set_start_method({method!r})
            with ProcessPoolExecutor(1) as pool:
                pool.submit(int).result()
                with replay("film", dry_run=True):
                    print(*pool.submit(submit_here_and_in_a_worker).result())
    """)
    assert done.stdout.startswith("refused refused\n")
    assert sandbox.charges == 0


def test_workers_that_start_after_a_run_submit_as_usual_even_as_their_parent_exits(
    sandbox, program
):
    done = program("""
        def outlive_the_script():
            print(*submit_here_and_in_a_worker(), flush=True)
            has_submitted.set()
            is_exiting.wait()
            print(submit())

        multiprocessing.set_start_method("fork")
        has_submitted, is_exiting = multiprocessing.Event(), multiprocessing.Event()
        # Exit handlers run last first: the run's, this one, and then the wait for children.
        atexit.register(is_exiting.set)
        with replay("film"):
            pass
        multiprocessing.Process(target=outlive_the_script).start()
        has_submitted.wait(20)
    """)
    assert done.stdout.split() == ["202"] * 3, done.stderr
    assert sandbox.charges == 3


def test_a_kept_worker_holds_no_file_of_an_earlier_run(sandbox, program):
    done = program("""
        def open_files():
            submit()
            gc.collect()
            return len(os.listdir("/dev/fd"))

        multiprocessing.set_start_method("fork")
        with ProcessPoolExecutor(1) as pool:
            for _ in range(10):
                with replay("film"):
                    print(pool.submit(open_files).result())
    """)
    counts = [int(line) for line in done.stdout.split()]
    assert counts[-1] <= counts[2]
    assert sandbox.charges == 1
