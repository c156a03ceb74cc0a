"""`max_usd` and `max_jobs`, by the sandbox's ledger. A job costs 0.99 USD unless a test says."""

import asyncio
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import pytest

import sume_transport
from sume_transport import BudgetExceeded, JobFailed, operation, replay, step
from sume_transport._keys import runs
from sume_transport._sume.routes import ESTIMATE
from sume_transport.testing import faults

from ..support import API, AUTH, FOX, VIDEO, http, job_id, lose_a_submit, readings, until


def clip(number=0, model="motion"):
    return {"model": model, "prompt": f"clip {number}"}


def estimates(sandbox):
    return [request for request in sandbox.requests if request.path == ESTIMATE]


def buy(caller, request, **options):
    """Returns the job's id, or None if the cap has no room for it."""
    with suppress(BudgetExceeded):
        return job_id(caller.submit(json=request, **options))


def on_threads(caller, requests):
    with ThreadPoolExecutor(32) as pool:
        return [job for job in pool.map(lambda each: buy(caller, each), requests) if job]


def as_tasks(sandbox, requests, **options):
    async def main():
        async with sume_transport.enable(sandbox.async_client()) as client:
            tasks = [sume_transport.run_async(client, VIDEO, json=each) for each in requests]
            return await asyncio.gather(*tasks, **options)

    return asyncio.run(main())


# One thread


@pytest.mark.parametrize("cap", [{"max_usd": 2.5}, {"max_usd": "$1.98"}, {"max_jobs": 2}])
def test_each_run_goes_on_from_where_the_cap_stopped_the_last(sandbox, caller, cap):
    for replayed in (0, 2):
        with pytest.raises(BudgetExceeded, match=next(iter(cap))), replay("film", **cap) as film:
            for number in range(5):
                caller.run(json=clip(number))
        assert (film.replayed, film.bought, film.usd) == (replayed, 2, Decimal("1.98"))
        assert len(sandbox.submits) == replayed + 2

    with replay("film", **cap) as film:
        jobs = [caller.run(json=clip(number)).id for number in range(5)]
    assert (film.replayed, film.bought, film.usd) == (4, 1, Decimal("0.99"))
    assert jobs == [job.id for job in sandbox.ledger]


@pytest.mark.parametrize("cap", [{"max_usd": 0}, {"max_jobs": 0}])
def test_a_cap_of_zero_replays_and_buys_nothing(sandbox, caller, cap):
    with replay("film"):
        kept = caller.run().id
    with replay("film", **cap):
        assert [buy(caller, each) for each in (FOX, FOX, clip())] == [kept, None, None]
    assert len(sandbox.submits) == 1


@pytest.mark.parametrize("cap", [{"max_usd": 0}, {"max_usd": 0.5}, {"max_jobs": 0}], ids=str)
def test_a_job_that_no_run_has_room_for_does_not_advise_a_rerun(sandbox, caller, cap):
    with pytest.raises(BudgetExceeded) as caught, replay("film", **cap):
        caller.run(json=clip())
    assert str(caught.value).endswith(f"Next step, stop: raise {next(iter(cap))}.")
    assert sandbox.charges == 0


@pytest.mark.parametrize(
    "cap",
    [
        *({"max_usd": bad} for bad in (-1, "ten", "1,50", "", math.nan, True)),
        *({"max_jobs": bad} for bad in (-1, 2.5, "3")),
    ],
    ids=str,
)
def test_a_cap_that_makes_no_sense_is_refused_before_the_run_begins(cap):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(cap))} must be"):
        replay("film", **cap).__enter__()
    assert runs.current() is None


def test_the_counts_are_live_inside_the_block_and_stay_after_it(sandbox, caller):
    sandbox.prices = {"motion": 0.157}
    with replay("film") as film:
        assert (film.bought, film.replayed, film.usd) == (0, 0, Decimal(0))
        caller.submit(json=clip())
        assert (film.bought, film.replayed, film.usd) == (1, 0, Decimal("0.16"))
    with replay("film") as again:
        caller.run(json=clip())
        assert repr(again) == "<replay 'film' bought=0 replayed=1 usd=0.00>"
        assert (film.bought, film.replayed, film.usd) == (1, 0, sandbox.spent_usd)


def test_operations_steps_fresh_and_callers_keys_all_count(sandbox, caller):
    with replay("film", max_jobs=4) as film:
        for _ in range(2):
            with operation("order-1"):
                assert buy(caller, FOX) == sandbox.ledger[0].id
        with step("s01"):
            assert buy(caller, FOX)
        assert buy(caller, FOX, fresh=True)
        assert buy(caller, FOX, headers={"idempotency-key": "mine-1"})

        assert not buy(caller, FOX, operation="order-2")
        assert not buy(caller, FOX, step="s02")
        assert not buy(caller, FOX, fresh=True)
        assert not buy(caller, FOX, headers={"idempotency-key": "mine-2"})
        assert buy(caller, FOX, operation="order-1") == sandbox.ledger[0].id
    assert (film.bought, film.replayed) == (sandbox.charges, 0) == (4, 0)


def test_results_that_come_with_no_job_count(sandbox, caller):
    with replay("film", max_usd=2) as film, pytest.raises(BudgetExceeded):
        for number in range(3):
            assert caller.run("/v1/images", json=clip(number)).id is None
    assert (film.bought, film.usd) == (sandbox.charges, sandbox.spent_usd) == (2, Decimal("1.98"))


def test_an_unchanged_script_gets_a_402_in_sumes_shape(sandbox, scripts):
    script = """if True:
        import os, requests
        reply = requests.post(
            os.environ["SUME_API_BASE_URL"] + "/v1/video-router/generate",
            json={"model": "motion"},
            headers={"x-api-key": os.environ["SUME_API_KEY"]},
        )
        print(reply.status_code, reply.text)
        """
    command = ["run", "--replay", "film", "--max-usd", "0.5", "--", sys.executable, "-c", script]
    status, body = scripts.python("-m", "sume_transport", *command).stdout.split(" ", 1)

    error = json.loads(body)["error"]
    assert (status, error["code"], error["retryable"]) == ("402", "budget_exceeded", False)
    assert "max_usd=0.5 has no room for another of about 0.99 USD" in error["message"]
    [estimate] = sandbox.requests
    assert "x-api-key" not in estimate.headers


# Crowds


def test_32_threads(sandbox, caller):
    sandbox.latency = 0.02
    with replay("film", max_usd=10) as film:
        jobs = on_threads(caller, map(clip, range(64)))
    assert len(jobs) == film.bought == sandbox.charges == 10


def test_500_tasks_with_one_request_ask_for_one_estimate(sandbox, skipping):
    with replay("film", max_usd=50) as film:
        results = as_tasks(sandbox, [clip()] * 500, return_exceptions=True)
    assert sum(isinstance(each, BudgetExceeded) for each in results) == 450
    assert (film.bought, film.usd) == (sandbox.charges, sandbox.spent_usd) == (50, Decimal("49.50"))
    assert len(estimates(sandbox)) == 1


def test_tasks_that_the_first_error_cancels_have_used_the_cap_by_then(sandbox, skipping):
    sandbox.queue_places, sandbox.job_seconds = 4, 60
    with pytest.raises(BudgetExceeded), replay("film", max_jobs=12):
        as_tasks(sandbox, map(clip, range(30)))
    assert sandbox.charges == 12


def test_a_share_that_sume_refuses_goes_to_a_submit_that_was_waiting(sandbox, caller):
    sandbox.play(*[faults.error("invalid_request")] * 5)
    with replay("film", max_jobs=2):
        assert len(on_threads(caller, map(clip, range(16)))) == 2
    assert sandbox.charges == 2


POOL = """
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    def make(number):
        worker = sume_transport.enable(httpx.Client(**OPTIONS))
        try:
            return sume_transport.run(worker, VIDEO, json={"model": "m", "prompt": number}).id
        except sume_transport.BudgetExceeded:
            return None
    fork = multiprocessing.get_context("fork")
"""


def test_a_process_pool(sandbox, scripts):
    sandbox.latency = sandbox.poll_after = 0.02
    story = """
    with ProcessPoolExecutor(4, fork) as pool:
        for _ in range(2):
            with sume_transport.replay("film", max_usd=5) as film:
                jobs = list(filter(None, pool.map(make, range(16))))
            print(len(jobs), film.replayed, film.bought, film.usd)
    """
    assert scripts.run(POOL + story).stdout == "5 0 5 4.95\n10 5 5 4.95\n"
    assert sandbox.charges == 10
    assert len(estimates(sandbox)) == 16 + 11


def test_a_worker_that_is_killed_in_its_submit_keeps_its_share_for_the_retry(sandbox, scripts):
    story = """
    with sume_transport.replay("film", max_jobs=2) as film:
        worker = fork.Process(target=make, args=[0])
        worker.start()
        input()
        worker.kill()
        worker.join()
        print(make(1), make(2), make(0), film.bought, film.replayed)
    """
    sandbox.poll_after = 0.02
    sandbox.play(faults.hang())
    with scripts.started(POOL + story) as script:
        until(lambda: sandbox.charges == 1)
        printed, _ = script.communicate("\n")

    first, second = sandbox.ledger
    assert printed == f"{second.id} None {first.id} 2 0\n"


# Lost replies


def test_a_lost_reply_keeps_its_share_and_its_retry_needs_no_other(sandbox, caller):
    with replay("film", max_usd=2) as film:
        lose_a_submit(sandbox, caller, json=clip(0))
        assert buy(caller, clip(1))
        assert not buy(caller, clip(2))
        assert buy(caller, clip(0)) == sandbox.ledger[0].id
    assert (film.bought, film.replayed, film.usd) == (2, 0, sandbox.spent_usd)
    assert sandbox.charges == 2


@readings(replay_has_usage=(True, False))
def test_every_reply_lost_once_on_32_threads(sandbox, caller):
    sandbox.play(*[faults.drop_reply()] * 5)
    with replay("film", max_usd=5) as film:
        on_threads(caller, map(clip, range(32)))
    assert (film.bought, film.usd) == (sandbox.charges, Decimal("4.95")) == (5, Decimal("4.95"))


def test_a_job_whose_reply_an_earlier_run_lost_is_free_of_the_cap(sandbox, caller):
    with replay("film", max_jobs=1):
        lose_a_submit(sandbox, caller, json=clip(0))
    with replay("film", max_jobs=1) as film:
        assert buy(caller, clip(1))
        assert buy(caller, clip(0)) == sandbox.ledger[0].id
    assert (film.bought, film.replayed, sandbox.charges) == (1, 1, 2)


def test_a_request_that_an_earlier_run_lost_on_its_way_is_this_runs_purchase(sandbox, caller):
    with replay("film"):
        lose_a_submit(sandbox, caller, json=clip(0), fault=faults.drop_request)
    sandbox.play(faults.drop_reply())
    with replay("film", max_jobs=1) as film:
        assert buy(caller, clip(0))
        assert not buy(caller, clip(1))
    assert (film.bought, film.replayed, sandbox.charges) == (1, 0, 1)


def test_a_task_that_is_cancelled_as_its_job_arrives_keeps_its_share(sandbox, url, skipping):
    with_no_price = {"data": {"job": {"id": "job_1", "status": "queued"}}}
    sandbox.play(faults.reply(202, with_no_price, after_accepting=True))
    sandbox.play(faults.hang(), on="job")  # which is read for its price

    async def main():
        client = http.AsyncClient(base_url=url, headers=AUTH, verify=False)
        async with sume_transport.enable(client, base_url=url):
            task = asyncio.create_task(client.post(VIDEO, json=clip(0)))
            while not any(request.kind == "job" for request in sandbox.requests):
                await asyncio.sleep(0.01)
            task.cancel()
            with pytest.raises(BudgetExceeded):
                await client.post(VIDEO, json=clip(1))

    with replay("film", max_usd=1):
        asyncio.run(main())
    assert sandbox.charges == 1


# Refunds


@readings(refunds=(True, False), status_has_job=(True, False))
@pytest.mark.parametrize("at_once", [False, True])
def test_a_failed_job_gives_its_share_back_only_if_it_is_refunded(sandbox, caller, at_once):
    sandbox.job_seconds = 10
    sandbox.fail_next("validation", at_once=at_once)
    with replay("film", max_usd=1) as film:
        with pytest.raises(JobFailed):
            caller.run(json=clip(0))
        assert bool(buy(caller, clip(1))) == sandbox.readings.refunds
    assert (film.bought, film.usd) == (sandbox.charges, Decimal("0.99")) == (1, Decimal("0.99"))


@readings(failed_key_reruns=(True, False))
def test_a_resubmit_fits_in_the_share_of_the_job_that_failed(sandbox, caller):
    sandbox.fail_next("worker_timeout")
    with replay("film", max_jobs=1) as film:
        caller.run(json=clip(0), resubmits=1)
        assert not buy(caller, clip(1))
    assert (len(sandbox.ledger), sandbox.charges, film.bought) == (2, 1, 1)


def test_a_canceled_job_gives_its_share_back(sandbox, caller):
    sandbox.job_seconds = math.inf
    with replay("film", max_jobs=1) as film:
        caller.post(f"/v1/jobs/{buy(caller, clip(0))}/cancel")
        assert buy(caller, clip(1))
    assert film.bought == sandbox.charges == 1


def test_a_job_that_times_out_and_then_completes_takes_its_share_again(sandbox, caller):
    sandbox.fail_next("worker_timeout", recovers_after=5)
    with replay("film", max_jobs=1) as film:
        caller.run(json=clip(0))
        assert not buy(caller, clip(1))
    assert (film.bought, film.usd) == (sandbox.charges, sandbox.spent_usd) == (1, Decimal("0.99"))


# Estimates


@pytest.mark.parametrize("cap", [{}, {"max_jobs": 5}])
def test_no_estimate_is_asked_for_unless_its_price_matters(sandbox, caller, cap):
    with replay("film", **cap):
        caller.run(json=clip())
    assert (sandbox.charges, estimates(sandbox)) == (1, [])


def test_the_estimate_sees_the_whole_request_and_a_cheaper_job_still_fits(sandbox, caller):
    sandbox.prices = {"motion": lambda fields: 3 if fields.get("resolution") == "4k" else 0.5}
    with replay("film", max_usd=2):
        assert not buy(caller, clip() | {"resolution": "4k"})
        assert buy(caller, clip())
    assert sandbox.charges == 1


def test_the_hold_corrects_an_estimate_that_was_too_low(sandbox, caller):
    sandbox.play(faults.reply(200, {"data": {"usd": "0.0100"}}), on="other")
    with replay("film", max_usd=1.5) as film:
        assert buy(caller, clip(0))
        assert not buy(caller, clip(1))
    assert film.usd == Decimal("0.99")


def test_estimates_leave_the_keys_rate_limit_to_the_submits(sandbox, caller):
    sandbox.rate_limit = 6
    with replay("film", max_usd=100):
        for number in range(6):
            assert buy(caller, clip(number))
    assert {request.status for request in sandbox.requests} <= {200, 202}
    assert not any("authorization" in request.headers for request in estimates(sandbox))


def test_a_call_that_will_not_wait_for_an_estimate_does_not_spoil_it(sandbox, url):
    sandbox.play(faults.hang(0.5), faults.drop_request(), on="other")

    async def main():
        client = http.AsyncClient(base_url=url, headers=AUTH, verify=False)
        async with sume_transport.enable(client, base_url=url):
            patient = asyncio.create_task(client.post(VIDEO, json=clip(0)))
            await asyncio.to_thread(until, lambda: estimates(sandbox))
            await client.post(VIDEO, json=clip(0), extensions={"sume": {"max_wait": 0}})
            with pytest.raises(BudgetExceeded):
                await patient

    with replay("film", max_usd=1.5):
        asyncio.run(main())
    assert sandbox.charges == 1


def test_a_batch_asks_for_only_a_few_estimates_at_once(sandbox, skipping):
    asking, crowds = set(), []

    class Slow(http.AsyncBaseTransport):
        async def handle_async_request(self, request):
            if request.url.path == ESTIMATE:
                asking.add(request)
                crowds.append(len(asking))
                await asyncio.sleep(0.02)
                asking.remove(request)
            return await sandbox.transport(http).handle_async_request(request)

    async def main():
        client = http.AsyncClient(base_url=API, headers=AUTH, transport=Slow())
        async with sume_transport.enable(client):
            await asyncio.gather(*(client.post(VIDEO, json=clip(n)) for n in range(40)))

    with replay("film", max_usd=100):
        asyncio.run(main())
    assert (len(crowds), max(crowds), sandbox.charges) == (40, 8, 40)


@pytest.mark.parametrize("model", ["unpriceable", None])
def test_submits_with_no_estimate_go_one_at_a_time_and_pass_the_cap_by_one(sandbox, caller, model):
    sandbox.unpriceable, sandbox.latency = {"unpriceable"}, 0.02
    with replay("film", max_usd=5) as film:
        on_threads(caller, [clip(number, model) for number in range(32)])
    assert (sandbox.charges, film.usd) == (6, Decimal("5.94"))


def test_submits_with_no_estimate_outlast_the_default_timeout_in_a_moving_line(sandbox, skipping):
    sandbox.queue_places, sandbox.job_seconds = 1, 400
    with replay("film", max_usd=100):
        as_tasks(sandbox, [clip(number, None) for number in range(12)])
    assert sandbox.charges == 12


def test_a_lost_reply_with_no_price_stops_other_such_submits_until_its_retry(sandbox, caller):
    with replay("film", max_usd=100):
        lose_a_submit(sandbox, caller, json=clip(0, None))
        with pytest.raises(BudgetExceeded, match="price of an earlier one is still unknown"):
            caller.submit(json=clip(1, None))
        assert buy(caller, clip(0, None))
        assert buy(caller, clip(1, None))
    assert sandbox.charges == 2


def test_an_estimate_that_is_unavailable_fails_no_submit(sandbox, caller):
    sandbox.play(*[faults.reply(503)] * 3, on="other")
    with replay("film", max_usd=5) as film:
        assert buy(caller, clip())
    assert film.usd == Decimal("0.99")


def test_a_capped_submit_does_no_more_work_late_in_a_run_than_early(sandbox, caller):
    def steps_of_one_submit(number):
        steps = []
        with runs.current().scratch.transaction() as db:
            db.set_progress_handler(lambda: steps.append(1), 10)
        assert buy(caller, clip(number))
        return len(steps)

    with replay("film", max_usd=1000):
        work = [steps_of_one_submit(number) for number in range(80)]
    assert 0 < work[-1] <= work[2] * 1.1
