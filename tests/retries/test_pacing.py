"""Calls on one credential share what they learn."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import anyio
import pytest

import sume_transport
from sume_transport import QueueFull, RateLimited
from sume_transport import _process as process
from sume_transport._retries.pacing import JobQueue
from sume_transport.testing import faults

from ..support import API, AUTH, FOX, VIDEO, http, job_id, now, skip, states, until

# The skipping clock adds up sleeps that would overlap, so a crowd runs out of time and of luck.
UNHURRIED = {"max_wait": math.inf, "max_attempts": 20}


def connected(sandbox, kind=http.Client, **settings):
    client = kind(transport=sandbox.transport(http), base_url=API, headers=AUTH)
    return sume_transport.enable(client, journal="memory", **settings)


def refusals(sandbox):
    return sum(request.status == 429 for request in sandbox.submits)


def in_line():
    pacers = process.current()._pacers._entries.values()
    return sum(turn.in_line for pacer in pacers for _, turn in pacer._line)


async def all_at_once(calls):
    async with anyio.create_task_group() as tasks:
        for call in calls:
            tasks.start_soon(call)


def test_a_rate_limit_holds_other_writes_but_not_reads_or_other_credentials(sandbox, caller):
    sandbox.play(faults.error("rate_limited", retry_after=100))
    assert caller.submit(max_attempts=1).status_code == 429
    caller.get("/v1/jobs")
    caller.submit(headers={"authorization": "Bearer someone-else"})
    caller.post("/v1/open/estimate")
    refused, read, other, write = (request.at for request in sandbox.requests)
    assert max(read, other) < refused + 100 <= write


def test_a_rate_limit_on_reads_holds_no_write(sandbox, caller):
    sandbox.play(faults.error("rate_limited", retry_after=100), on="read")
    caller.get("/v1/jobs", extensions={"sume": {"max_attempts": 1}})
    caller.submit()
    caller.get("/v1/jobs")
    refused, write, read = (request.at for request in sandbox.requests)
    assert write < refused + 100 <= read


def test_a_hold_never_outlasts_max_wait(sandbox, connect):
    caller = connect(max_wait=50)
    sandbox.play(faults.error("rate_limited", retry_after=9999999999))
    caller.submit()
    skip(50)
    assert caller.submit(max_wait=0).status_code == 202


@pytest.mark.parametrize(
    ("code", "error"), [("rate_limited", RateLimited), ("queue_full", QueueFull)]
)
def test_a_call_that_cannot_outwait_a_hold_sends_nothing(sandbox, caller, code, error):
    sandbox.play(faults.error(code, retry_after=1000))
    caller.submit()
    with pytest.raises(error, match=r"Not sent.*max_wait") as raised:
        caller.submit(json={"prompt": "a wolf"}, max_wait=5)
    assert 500 < raised.value.retry_after <= 600
    assert caller.submit(json={}, max_wait=5, raise_on="never").status_code == 429
    assert (len(sandbox.submits), len(states())) == (1, 1)


def test_a_full_queue_never_holds_a_read_or_a_cancel(sandbox):
    sandbox.job_seconds, sandbox.queue_places, sandbox.queue_retry_after = math.inf, 1, 3600
    client = connected(sandbox)
    first = job_id(client.post(VIDEO, json=FOX))
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(client.post, VIDEO, json=FOX)
        until(lambda: refusals(sandbox))
        client.get(f"/v1/jobs/{first}/status")
        client.post(f"/v1/jobs/{first}/cancel")  # which also ends the wait, an hour early
        assert second.result().status_code == 202


def test_the_line_is_first_come_first_served_across_threads_and_loops(sandbox, portal):
    sandbox.job_seconds, sandbox.queue_places, sandbox.queue_retry_after = math.inf, 1, 3600
    client, async_client = connected(sandbox), connected(sandbox, http.AsyncClient)
    client.post(VIDEO, json={"n": 0})
    with ThreadPoolExecutor(6) as pool:
        for n in range(1, 7):
            if portal and n % 2:
                portal.start_task_soon(partial(async_client.post, VIDEO, json={"n": n}))
            else:
                pool.submit(client.post, VIDEO, json={"n": n})
            until(lambda n=n: in_line() == n and refusals(sandbox))
        for n in range(1, 7):
            sandbox.finish()
            client.get(f"/v1/jobs/{sandbox.ledger[-1].id}")
            until(lambda n=n: len(sandbox.ledger) > n and len(process.current().jobs) > n)
    assert [job.body["n"] for job in sandbox.ledger] == list(range(7))
    assert refusals(sandbox) == 1


@pytest.mark.anyio
async def test_a_waiter_that_is_cancelled_or_out_of_time_leaves_the_line(sandbox):
    sandbox.job_seconds, sandbox.queue_places, sandbox.queue_retry_after = math.inf, 1, 3600
    client = connected(sandbox, http.AsyncClient)
    first = job_id(await client.post(VIDEO, json={"n": 0}))

    async def cancelled(scope, n):
        with scope:
            await client.post(VIDEO, json={"n": n})

    scopes = [anyio.CancelScope(), anyio.CancelScope(), anyio.CancelScope()]
    async with anyio.create_task_group() as tasks:
        for n, scope in enumerate(scopes, 1):
            tasks.start_soon(cancelled, scope, n)
            await anyio.to_thread.run_sync(until, lambda n=n: in_line() == n and refusals(sandbox))
        with pytest.raises(QueueFull, match="Not sent"):
            await client.post(VIDEO, json={"n": 4}, extensions={"sume": {"max_wait": 0.05}})
        for scope in scopes[:2]:
            scope.cancel()
        await anyio.to_thread.run_sync(until, lambda: in_line() == 1)
        sandbox.finish()
        await client.get(f"/v1/jobs/{first}")
    assert [request.parsed()["n"] for request in sandbox.submits] == [0, 1, 3]


@pytest.mark.slow
@pytest.mark.parametrize("first_replies", ["come in time", "come too late"])
def test_a_crowd_that_meets_no_rate_limit_is_never_told_of_one(sandbox, first_replies):
    sandbox.job_seconds, sandbox.queue_places, sandbox.queue_retry_after = math.inf, 12, 1
    release = threading.Event()

    def slow(request):
        release.wait()
        return sandbox.transport(http).handle_request(request)

    client = http.Client(transport=http.MockTransport(slow), base_url=API, headers=AUTH)
    in_time = first_replies == "come in time"
    sume_transport.enable(client, journal="memory", max_wait=2 if in_time else 0.3)
    with ThreadPoolExecutor(40) as pool:
        calls = [pool.submit(client.post, VIDEO, json={first_replies: n}) for n in range(40)]
        try:
            until(lambda: (in_line() if in_time else 0) + sum(c.done() for c in calls) == 32)
        finally:
            release.set()

    errors = [call.exception() for call in calls if call.exception()]
    assert len(errors) >= 20 and all(isinstance(error, QueueFull) for error in errors)
    sentence = "queue had no place" if in_time else "answered none of the submits"
    assert all(sentence in str(error) for error in errors)
    assert sandbox.charges == (12 if in_time else 8)


def test_at_most_eight_are_out_before_the_first_reply(sandbox):
    assert out_before_the_first_reply(sandbox) == 8


def test_an_interrupt_inside_the_pacer_does_not_change_that(sandbox, monkeypatch):
    def interrupt(_queue):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(JobQueue, "mark", interrupt)
        connected(sandbox).post(VIDEO)
    assert out_before_the_first_reply(sandbox) == 8


def out_before_the_first_reply(sandbox):
    arrived, release = [], threading.Event()

    def slow(request):
        arrived.append(request)
        release.wait()
        return sandbox.transport(http).handle_request(request)

    client = sume_transport.enable(http.Client(transport=http.MockTransport(slow), headers=AUTH))
    with ThreadPoolExecutor(20) as pool:
        for _ in range(20):
            pool.submit(client.post, API + VIDEO)
        try:
            until(lambda: len(arrived) + in_line() == 20)
            out = len(arrived)
        finally:
            release.set()
    assert sandbox.charges == 20
    return out


@pytest.mark.anyio
@pytest.mark.parametrize("limit_headers", [True, False])
async def test_a_burst_is_spread_over_the_rate_limit(sandbox, skipping, limit_headers):
    sandbox.rate_limit, sandbox.limit_headers = 20, limit_headers
    client = connected(sandbox, http.AsyncClient, **UNHURRIED)
    await all_at_once([partial(client.post, VIDEO, json=FOX)] * 100)
    assert sandbox.charges == 100
    # With no figures, 80 may be refused at first. Each of the next three windows then has at most
    # one more in flight than it has let through. With no pacing, 200 are refused.
    assert refusals(sandbox) <= (0 if limit_headers else 80 + 3 * 21)


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_batch_lines_up_for_the_queue(sandbox):
    sandbox.job_seconds, sandbox.poll_after, sandbox.queue_places = 0.2, 0.05, 12
    client = connected(sandbox, http.AsyncClient)
    await all_at_once([partial(sume_transport.run_async, client, VIDEO, json=FOX)] * 60)
    assert sandbox.charges == 60
    assert refusals(sandbox) <= 6


@pytest.mark.parametrize("limit_headers", [True, False])
def test_one_thread_may_submit_everything_before_it_polls(sandbox, caller, limit_headers):
    sandbox.job_seconds, sandbox.queue_places, sandbox.limit_headers = 45, 3, limit_headers
    responses = [caller.submit() for _ in range(20)]
    assert {caller.wait(response).status for response in responses} == {"completed"}
    assert sandbox.charges == 20


def test_someone_elses_jobs_may_fill_the_queue(sandbox, caller):
    sandbox.job_seconds, sandbox.queue_places = 100, 3
    for _ in range(3):
        sandbox.client().post(VIDEO)
    assert [caller.submit().status_code for _ in range(5)] == [202] * 5


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("remaining", "reset", "queue"),
    [(0, 60, 0), (0, 10**9, 0), (1, 60, 1), (10**6, 60, 10**6), ("many", -1, None)],
)
async def test_wrong_figures_stop_no_one(sandbox, skipping, monkeypatch, remaining, reset, queue):
    def begin(*request, **options):
        exchange = truthful(*request, **options)
        lies = {"ratelimit-remaining": str(remaining), "ratelimit-reset": str(reset)}
        return replace(exchange, headers=exchange.headers | lies | {"ratelimit-limit": "1000000"})

    truthful, admit = sandbox.begin, sandbox._submits._queue
    monkeypatch.setattr(sandbox, "begin", begin)
    monkeypatch.setattr(sandbox._submits, "_admit", lambda usd: None)
    lie = {"queue_capacity_remaining": queue}
    monkeypatch.setattr(sandbox._submits, "_queue", lambda: admit() | lie)
    sandbox.rate_limit, sandbox.rate_window = 10, 1
    client = connected(sandbox, http.AsyncClient, **UNHURRIED)
    await all_at_once([partial(client.post, VIDEO, json=FOX)] * 100)
    assert sandbox.charges == 100


def test_a_rerun_gets_its_job_back_though_the_queue_is_full(sandbox, caller):
    sandbox.job_seconds, sandbox.queue_places = math.inf, 1
    with pytest.raises(sume_transport.WaitTimeout):
        caller.run(timeout=1)
    assert caller.submit(json={}, max_wait=20).status_code == 429
    began = now()
    assert caller.submit(max_wait=0, resume=True).extensions["sume"].replayed
    assert now() - began < 20


def test_an_outage_does_not_multiply_traffic(sandbox, skipping):
    client = connected(sandbox)
    sandbox.outage(faults.reply(503))
    for n in range(200):
        client.post(VIDEO, json={"n": n})
    assert len(sandbox.submits) <= 1.5 * 200

    sandbox.outage(None)
    client.post(VIDEO, json=FOX)
    sandbox.play(*[faults.reply(503)] * 5)
    assert client.post(VIDEO, json=FOX).status_code == 202


def test_what_is_kept_for_credentials_is_bounded(sandbox, skipping):
    client = connected(sandbox)
    for n in range(1100):
        client.get("/v1/jobs", headers={"authorization": f"Bearer user-{n}"})
    assert len(process.current()._pacers) == 1024
