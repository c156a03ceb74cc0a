"""Ways to a second charge that a client can close, each judged by the ledger."""

import asyncio
import math
import sqlite3

import pytest

import sume_transport
from sume_transport import JobFailed, enable, operation
from sume_transport.testing import Readings, faults

from ..support import (
    API,
    AUTH,
    BOTH,
    FOX,
    MUSIC,
    VIDEO,
    http,
    job_id,
    keys_sent,
    lose_a_submit,
    readings,
    skip,
    states,
)


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def lists_read(sandbox):
    return sum(request.kind == "list" for request in sandbox.requests)


def in_process(sandbox, kind=http.Client, headers=AUTH, **settings):
    client = kind(transport=sandbox.transport(http), base_url=API, headers=headers)
    return enable(client, **settings)


# No bounded cache or queue decides a charge


@pytest.mark.slow
def test_ten_thousand_and_one_jobs_polled_in_turn_serve_the_rerun(sandbox, scripts):
    script = """
        async def main():
            client = sume_transport.enable(httpx.AsyncClient(**OPTIONS), resume=True)
            async def in_fours(call, items):
                items = iter(items)
                async def work():
                    return [await call(item) for item in items]
                return sum(await asyncio.gather(*(work() for _ in range(4))), [])
            replies = await in_fours(lambda n: client.post(VIDEO, json={"n": n}), range(10_001))
            polls = [reply.json()["data"]["status_url"] for reply in replies]
            if sys.argv[1] == "poll":
                await in_fours(client.get, polls + polls[:1])
            print("done", flush=True)
            input()
        asyncio.run(main())
        """
    sandbox.job_seconds = math.inf
    for then in ("poll", "stop"):
        with scripts.started(script, then) as run:
            assert run.stdout.readline() == "done\n"
    assert sandbox.charges == 10_001


@pytest.mark.slow
def test_eleven_thousand_submits_cancelled_together_keep_their_keys(sandbox):
    count, holding = 11_000, True

    async def answer(request):
        response = await sandbox.transport(http).handle_async_request(request)
        if holding and b"first" not in request.content:
            await asyncio.Event().wait()
        return response

    async def submit(client, n):
        name = {"operation": n} if n % 2 else {}
        await client.post(API + VIDEO, json={"n": n}, extensions={"sume": name})

    async def main():
        nonlocal holding
        client = enable(http.AsyncClient(transport=http.MockTransport(answer), headers=AUTH))
        await client.post(API + VIDEO, json="first")  # until a reply is heard, few submits leave
        tasks = [asyncio.create_task(submit(client, n)) for n in range(count)]
        while len(sandbox.ledger) <= count:
            await asyncio.sleep(0.05)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        holding = False
        await asyncio.gather(*(submit(client, n) for n in range(count)))

    sandbox.limit_headers = False
    asyncio.run(main())
    assert sandbox.charges == 1 + count
    assert "sending" not in states()


# A job that is known is read


@readings(key_lifetime=(0,))
def test_an_operation_gets_its_job_though_sume_has_forgotten_the_key(sandbox, caller):
    jobs = {job_id(caller.submit(operation="order-42")) for _ in range(2)}
    assert (len(jobs), sandbox.charges, len(sandbox.submits)) == (1, 1, 1)


def test_the_reply_that_we_build_has_the_fields_of_sumes_own(sandbox, caller):
    sandbox.job_seconds = math.inf
    first, again = (caller.submit(operation="order-42").json()["data"] for _ in range(2))
    assert set(first) - set(again) == {"generation_limits"}  # which a job's record cannot give
    for field in ("request_id", "status_url", "result_url", "cancel_url", "terminal", "usage"):
        assert again[field] == first[field]


@pytest.mark.parametrize("code", ["not_found", "job_not_found"])
def test_the_same_key_is_sent_for_a_job_that_is_gone(sandbox, caller, code):
    sandbox.readings = Readings(key_lifetime=1)
    first = job_id(caller.submit(operation="order-42"))
    skip(2)
    sandbox.play(faults.reply(404, {"error": {"code": code, "message": "No."}}), on="job")
    second = job_id(caller.submit(operation="order-42"))
    assert first != second == job_id(caller.submit(operation="order-42"))
    assert len(set(keys_sent(sandbox))) == 1


def test_a_gateways_404_is_no_reason_to_send_the_key(sandbox, caller):
    sandbox.readings = Readings(key_lifetime=0)
    caller.submit(operation="order-42")
    sandbox.play(faults.reply(404, "<h1>Not Found</h1>"), on="job")
    assert caller.submit(operation="order-42").status_code == 502
    assert sandbox.charges == 1


@readings(usage_has_cents=BOTH, failed_key_reruns=BOTH)
def test_a_refunded_job_is_tried_again(sandbox, caller):
    sandbox.fail_next("generation_unavailable")
    assert caller.run().status == "completed"
    assert (len(sandbox.ledger), sandbox.charges) == (2, 1)


def test_an_end_that_we_do_not_know_is_an_error_and_not_a_timeout(sandbox, caller):
    sandbox.job_seconds = math.inf
    job = job_id(caller.submit())
    sandbox.play(faults.reply(200, {"data": {"status": "EXPIRED", "terminal": True}}), on="status")
    sandbox.play(faults.reply(200, {"data": {"job": {"id": job, "status": "expired"}}}), on="job")
    with pytest.raises(sume_transport.SumeError, match=r"has ended.* 'expired'") as raised:
        caller.wait(job)
    assert raised.value.job_id == job


# A job that may exist is looked for in the list


@readings(dedupes_all_routes=(False,))
@pytest.mark.parametrize("newer_jobs", [0, 1000])
def test_a_retry_finds_the_job_on_a_route_that_ignores_keys(sandbox, caller, newer_jobs):
    lose_a_submit(sandbox, caller, MUSIC)
    others = sandbox.client()
    for _ in range(newer_jobs):
        others.post(VIDEO)
    assert job_id(caller.submit(MUSIC)) == sandbox.ledger[0].id
    assert sandbox.charges == 1 + newer_jobs


@readings(key_lifetime=(601,))
def test_a_late_retry_finds_the_job_whose_key_sume_has_forgotten(sandbox, caller):
    lose_a_submit(sandbox, caller)
    skip(602)
    caller.submit()
    assert sandbox.charges == 1


@readings(key_scope=("credential",))
def test_an_operation_finds_the_job_that_another_credential_made(sandbox, caller):
    lose_a_submit(sandbox, caller, operation="order-42")
    caller.submit(headers=bearer("rotated"), operation="order-42")
    assert sandbox.charges == 1


def test_the_list_is_not_read_while_sume_is_sure_to_know_the_key(sandbox, caller):
    lose_a_submit(sandbox, caller)
    skip(500)
    caller.submit()
    assert (sandbox.charges, lists_read(sandbox)) == (1, 0)


@pytest.mark.parametrize(("age", "pages"), [(200, 3), (400, 1)])
def test_the_search_goes_back_five_minutes_past_the_key(sandbox, caller, age, pages):
    others = sandbox.client()
    for _ in range(250):
        others.post(VIDEO)
    skip(age)
    sandbox.play(faults.drop_request())
    with pytest.raises(http.TransportError):
        caller.submit(MUSIC)
    caller.submit(MUSIC)
    assert (sandbox.charges, lists_read(sandbox)) == (251, pages)


def test_the_key_is_sent_if_the_list_cannot_be_had(sandbox, caller):
    lose_a_submit(sandbox, caller, MUSIC)
    sandbox.play(faults.error("insufficient_scope"), on="list")
    caller.submit(MUSIC)
    assert (len(set(keys_sent(sandbox))), len(sandbox.submits)) == (1, 2)


def test_a_listed_job_is_not_the_answer_if_another_body_first_had_the_key(sandbox, caller):
    own = {"idempotency-key": "order-42"}
    caller.submit(MUSIC, json={"prompt": "the first"}, headers=own)
    sandbox.play(faults.drop_request())
    with pytest.raises(http.TransportError):
        caller.submit(MUSIC, headers=own)
    assert caller.submit(MUSIC, headers=own).status_code == 409


# Whose key it is


def lose_a_reply_and_get_a_401(sandbox, client, body=FOX, **options):
    sandbox.play(faults.drop_reply(), faults.error("unauthorized"))
    assert client.post(VIDEO, json=body, **options).status_code == 401


def test_another_client_does_not_get_the_key_of_one_that_got_a_401(sandbox, skipping):
    lose_a_reply_and_get_a_401(sandbox, in_process(sandbox, headers=bearer("alice")))
    in_process(sandbox, headers=bearer("bob")).post(VIDEO, json=FOX)
    assert sandbox.charges == 2


def test_nor_does_another_tenant_of_the_same_client(sandbox, skipping):
    client = in_process(sandbox, headers={})
    lose_a_reply_and_get_a_401(sandbox, client, headers=bearer("alice"))
    client.post(VIDEO, json=FOX, headers=bearer("bob"))
    assert sandbox.charges == 2


def test_a_client_that_is_given_a_new_token_keeps_its_key(sandbox, skipping):
    client = in_process(sandbox, headers=bearer("stale"))
    lose_a_reply_and_get_a_401(sandbox, client)
    client.headers.update(bearer("fresh"))
    client.post(VIDEO, json=FOX)
    assert sandbox.charges == 1


def test_another_request_after_a_401_gets_a_key_of_its_own(sandbox, skipping):
    client = in_process(sandbox)
    lose_a_reply_and_get_a_401(sandbox, client)
    assert job_id(client.post(VIDEO, json={"prompt": "a wolf"})) == sandbox.ledger[1].id
    assert job_id(client.post(VIDEO, json=FOX)) == sandbox.ledger[0].id


def test_a_short_recovery_window_passes_over_an_older_key_and_leaves_it(sandbox, caller):
    lose_a_submit(sandbox, caller)
    skip(100)
    assert job_id(caller.submit(recovery_window=10)) == sandbox.ledger[1].id
    assert job_id(caller.submit()) == sandbox.ledger[0].id


def test_a_corrupt_record_costs_no_other_submit(sandbox, caller, journal_path):
    sandbox.job_seconds = math.inf
    damaged = job_id(caller.submit())
    with sqlite3.connect(journal_path) as journal:
        assert journal.execute("UPDATE sume_journal SET record = '{'").rowcount
    journal.close()
    sandbox.finish()
    assert caller.get(f"/v1/jobs/{damaged}").status_code == 200
    lose_a_submit(sandbox, caller)
    caller.submit()
    assert sandbox.charges == 2


def test_a_failure_that_cannot_be_retried_is_delivered_once_to_its_name(sandbox, caller):
    sandbox.fail_next("validation")
    for _ in range(2):
        with operation("order-42"), pytest.raises(JobFailed) as raised:
            caller.run()
    assert (raised.value.action, raised.value.remedy) == ("stop", "fix_input")
    assert len(sandbox.ledger) == 1
