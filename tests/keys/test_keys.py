"""Which key a submit gets, within one process."""

import asyncio
import json
import math
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import anyio
import pytest

import sume_transport
from sume_transport import JobFailed
from sume_transport._io import Clock
from sume_transport.testing import faults

from ..own_store import OwnStore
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
    sync_only,
    until,
)

LOST_ANSWERS = {
    "dropped": faults.drop_reply(),
    "cut short": faults.cut_reply(),
    "gateway": faults.reply(502, "<h1>Bad Gateway</h1>", after_accepting=True),
}


def test_a_submit_says_what_it_came_to(sandbox, caller):
    response = caller.submit()
    info, (job,) = response.extensions["sume"], sandbox.ledger
    assert (info.job_id, info.idempotency_key) == (job.id, job.key)
    assert info.request_id == response.headers["x-sume-request-id"]
    assert (info.attempts, info.replayed, info.usd) == (1, False, Decimal("0.99"))
    assert "idempotency-key" not in response.request.headers


def test_the_key_is_in_the_journal_before_the_first_byte(skipping):
    def answer(request):
        (written,) = sume_transport.pending()
        assert (written.key, written.state) == (request.headers["idempotency-key"], "sending")
        return http.Response(400)

    client = sume_transport.enable(http.Client(transport=http.MockTransport(answer)))
    assert client.post(API + VIDEO, json=FOX).status_code == 400
    assert sume_transport.pending() == []


@readings(replay_status=(200, 202), compares_bytes=BOTH)
@pytest.mark.parametrize("fault", LOST_ANSWERS.values(), ids=LOST_ANSWERS)
def test_a_lost_answer_is_asked_for_again(sandbox, caller, fault):
    sandbox.play(fault)
    info = caller.submit().extensions["sume"]
    first, second = sandbox.submits
    assert (first.key, first.body) == (second.key, second.body)
    assert (info.attempts, info.replayed, info.job_id) == (2, True, sandbox.ledger[0].id)
    assert sandbox.charges == 1


@readings(overlap=("replay", "conflict"))
def test_a_resend_that_overlaps_its_first_attempt_gets_the_same_job(sandbox, connect):
    sandbox.latency = 3
    caller = connect({"transport": sandbox.transport(http), "timeout": 1})
    assert job_id(caller.submit()) == sandbox.ledger[0].id
    assert sandbox.charges == 1


@readings(compares_bytes=BOTH, key_scope=("account", "credential", "route"))
def test_the_application_retries_after_an_outage(sandbox, caller, caplog):
    sandbox.play(faults.drop_reply(), *[faults.drop_request()] * 5)
    with pytest.raises(http.TransportError) as lost:
        caller.submit()
    (key,) = set(keys_sent(sandbox))
    assert f"The job may exist (Idempotency-Key {key})" in lost.value.__notes__[0]

    reordered = dict(reversed(FOX.items()))
    response = caller.submit(json=reordered)
    assert response.json()["data"]["job"]["id"] == sandbox.ledger[0].id
    assert response.extensions["sume"].replayed
    assert f"Taking over Idempotency-Key {key}" in caplog.text
    assert sandbox.charges == 1


def test_a_refused_connection_says_that_no_job_was_made(sandbox, connect):
    caller = connect({"transport": sandbox.transport(http)})
    sandbox.outage(faults.refuse_connection())
    with pytest.raises(http.ConnectError) as lost:
        caller.submit(MUSIC)
    assert "Sume made no job" in lost.value.__notes__[0]
    assert len(sandbox.submits) == 6


@readings(dedupes_all_routes=BOTH)
def test_an_unknown_outcome_is_not_resent_where_the_key_may_be_ignored(sandbox, caller):
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError) as lost:
        caller.submit(MUSIC)
    assert "not known to honour the key" in lost.value.__notes__[0]
    assert keys_sent(sandbox) == [sandbox.ledger[0].key]
    assert sandbox.charges == 1


def test_the_error_there_does_not_advise_a_blind_retry(sandbox, caller):
    sandbox.play(faults.reply(504, after_accepting=True))
    with pytest.raises(sume_transport.APIError, match=r"poll_first: .* first looks for the job"):
        caller.submit(MUSIC).raise_for_status()


def test_submit_paths_names_more_routes_that_honour_the_key(sandbox, connect):
    sandbox.play(faults.drop_reply())
    assert connect(submit_paths=[MUSIC]).submit(MUSIC).extensions["sume"].attempts == 2
    assert sandbox.charges == 1


@pytest.mark.parametrize(
    "other",
    [
        {"json": {**FOX, "duration": 6}},
        {"path": "/v1/image-router/generate"},
        {"path": VIDEO + "?draft=1"},
        {"headers": {"authorization": "Bearer someone-else"}},
        {"fresh": True},
    ],
    ids=lambda other: next(iter(other)),
)
def test_only_an_identical_submit_takes_a_key_over(sandbox, caller, other):
    lose_a_submit(sandbox, caller)
    caller.submit(**other)
    assert sandbox.charges == 2
    assert job_id(caller.submit()) == sandbox.ledger[0].id


@readings(compares_bytes=BOTH)
def test_a_multipart_boundary_does_not_count(sandbox, caller):
    upload = {"files": {"image": b"pixels"}, "data": {"prompt": "a fox"}}
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        caller.post(VIDEO, **upload, extensions={"sume": {"max_attempts": 1}})
    assert caller.post(VIDEO, **upload).extensions["sume"].replayed
    assert sandbox.submits[0].body != sandbox.submits[1].body
    assert sandbox.charges == 1


def test_one_prompt_four_times_in_a_row_is_four_jobs(sandbox, caller):
    sandbox.job_seconds = math.inf
    first = job_id(caller.submit())
    for _ in range(3):
        caller.get(f"/v1/jobs/{first}/status")
        caller.submit()
    assert sandbox.charges == 4


def test_one_prompt_four_times_at_once_is_four_jobs(sandbox, connect_in_real_time):
    sandbox.latency = 0.1
    caller = connect_in_real_time()
    with ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(lambda _: job_id(caller.submit()), range(4)))
    assert len(ids) == sandbox.charges == 4


def test_five_lost_answers_serve_five_submits_one_each(sandbox, connect_in_real_time):
    caller = connect_in_real_time()
    sandbox.play(*[faults.hang()] * 5)
    options = {"json": FOX, "timeout": 0.5, "extensions": {"sume": {"max_attempts": 1}}}
    with ThreadPoolExecutor(5) as pool:
        lost = [pool.submit(caller.post, VIDEO, **options) for _ in range(5)]
        assert all(isinstance(call.exception(), http.ReadTimeout) for call in lost)
        ids = set(pool.map(lambda _: job_id(caller.submit()), range(5)))
    assert len(ids) == sandbox.charges == 5


@pytest.mark.parametrize("refusal", ["invalid_request", "unauthorized", "insufficient_credits"])
def test_no_refusal_closes_a_key_after_an_unknown_outcome(sandbox, caller, refusal):
    sandbox.play(faults.drop_reply(), faults.error(refusal))
    with pytest.raises(sume_transport.APIError) as refused:
        caller.submit().raise_for_status()
    assert "The job may exist" in refused.value.__notes__[0]
    assert caller.submit().extensions["sume"].replayed
    assert sandbox.charges == 1


def test_no_refusal_closes_an_inherited_key(sandbox, caller):
    lose_a_submit(sandbox, caller)
    sandbox.play(faults.error("invalid_request"))
    assert caller.submit().status_code == 400
    assert caller.submit().extensions["sume"].replayed
    assert sandbox.charges == 1


def test_a_refusal_at_the_first_attempt_frees_the_key(sandbox, caller):
    sandbox.play(faults.error("invalid_request"))
    assert [caller.submit().status_code for _ in range(2)] == [400, 202]
    assert len(set(keys_sent(sandbox))) == 2


@pytest.mark.parametrize("new_request", BOTH)
@pytest.mark.parametrize("lost_first", BOTH)
def test_an_auth_flow_keeps_the_key(sandbox, connect, new_request, lost_first):
    class Refreshing(http.Auth):
        def auth_flow(self, request):
            request.headers["authorization"] = "Bearer stale"
            if (yield request).status_code == 401:
                if new_request:
                    request = http.Request("POST", request.url, content=request.content)
                request.headers["authorization"] = "Bearer fresh"
                yield request

    sandbox.play(*[faults.drop_reply()] * lost_first, faults.error("unauthorized"))
    assert connect({"auth": Refreshing()}).submit().is_success
    assert len(set(keys_sent(sandbox))) == 1
    assert sandbox.charges == 1


@readings(remembers_402=BOTH)
@pytest.mark.parametrize("key_was_open", BOTH)
def test_the_same_request_succeeds_after_a_top_up(sandbox, caller, key_was_open):
    sandbox.balance_usd = 0
    sandbox.play(*[faults.drop_reply()] * key_was_open)  # the 402 itself is lost
    assert caller.submit().status_code == 402
    assert len(sandbox.submits) == 1 + key_was_open
    sandbox.top_up(5)
    assert caller.submit().status_code == 202
    assert sandbox.charges == 1


@readings(failed_key_reruns=BOTH, status_has_job=BOTH)
@pytest.mark.parametrize("category", ["queue", "runtime_unavailable", "worker_timeout"])
@sync_only
def test_a_job_worth_a_retry_is_bought_again_once(sandbox, caller, category):
    sandbox.fail_next(category)
    with pytest.raises(JobFailed):
        caller.get(f"/v1/jobs/{job_id(caller.submit())}/status")
    second = caller.get(f"/v1/jobs/{job_id(caller.submit())}")
    assert second.json()["data"]["job"]["status"] == "completed"
    assert keys_sent(sandbox)[0] == keys_sent(sandbox)[1]
    assert sandbox.charges == 1


@readings(refunds=(False,), failed_key_reruns=BOTH)
def test_a_key_does_not_change_while_its_failed_job_is_unrefunded(sandbox, caller):
    sandbox.fail_next("queue", at_once=True)
    for _ in range(3):
        with pytest.raises(JobFailed) as raised:
            caller.submit()
    assert "kept the charge" in str(raised.value) and '"fresh": True' in str(raised.value)
    assert len(set(keys_sent(sandbox))) == sandbox.charges == 1


@readings(failed_key_reruns=BOTH)
def test_a_timed_out_job_that_recovers_is_not_bought_again(sandbox, caller):
    sandbox.fail_next("worker_timeout", at_once=True, recovers_after=20)
    for _ in range(2):
        with pytest.raises(JobFailed):
            caller.submit()
    skip(20)
    assert caller.submit().json()["data"]["job"]["status"] == "completed"
    assert sandbox.charges == 1


@readings(failed_key_reruns=BOTH)
def test_a_job_that_timed_out_unseen_is_not_bought_again(sandbox, connect):
    caller = connect(resume=True)
    sandbox.job_seconds = 10
    sandbox.fail_next("worker_timeout", recovers_after=20)
    with pytest.raises(sume_transport.WaitTimeout):
        caller.run(timeout=1)
    skip(10)
    assert caller.run().id == sandbox.ledger[0].id
    assert sandbox.charges == 1


@readings(failed_key_reruns=(True,))
def test_a_rerun_job_whose_reply_was_lost_is_found_much_later(sandbox, caller):
    sandbox.fail_next("queue", at_once=True)
    caller.submit(raise_on="never")
    lose_a_submit(sandbox, caller)
    skip(3600)
    assert job_id(caller.submit()) == sandbox.ledger[1].id
    assert sandbox.charges == 1


@pytest.mark.parametrize("spent_by", ["402", "failure"])
def test_with_no_time_left_a_spent_key_is_replaced_by_the_next_call(sandbox, caller, spent_by):
    sandbox.fail_next("queue", at_once=True)
    sandbox.balance_usd = 0 if spent_by == "402" else 5
    lose_a_submit(sandbox, caller)
    caller.submit(max_wait=0, raise_on="never")
    assert len(sandbox.submits) == 2
    sandbox.top_up(5)
    assert caller.submit(max_wait=0, raise_on="never").is_success
    assert len(set(keys_sent(sandbox))) == 2


def test_a_job_that_fails_for_good_frees_its_key(sandbox, caller):
    sandbox.fail_next("validation", at_once=True)
    with pytest.raises(JobFailed):
        caller.submit()
    assert caller.submit().status_code == 202
    assert len(set(keys_sent(sandbox))) == 2


@readings(key_lifetime=(900,), dedupes_all_routes=(False,))
@pytest.mark.parametrize(("path", "later"), [(VIDEO, 1000), (MUSIC, 0)])
def test_a_known_job_is_read_where_sume_may_not_know_its_key(sandbox, caller, path, later):
    sandbox.job_seconds = math.inf
    with pytest.raises(sume_transport.WaitTimeout):
        caller.run(path, timeout=1)
    skip(later)
    response = caller.submit(path, resume=True)
    assert response.json()["data"]["status_url"].endswith(f"{sandbox.ledger[0].id}/status")
    assert response.elapsed.total_seconds() >= 0
    assert len(sandbox.submits) == sandbox.charges == 1


@pytest.mark.parametrize(
    "trouble", [faults.error("overloaded"), *(faults.reply(s, "<html>") for s in (200, 404))]
)
def test_a_known_job_that_cannot_be_read_keeps_its_key(sandbox, connect, trouble):
    sandbox.job_seconds = math.inf
    caller = connect(raise_on="never", resume=True)
    with pytest.raises(sume_transport.WaitTimeout):
        caller.run(MUSIC, timeout=1)
    sandbox.outage(trouble)
    assert caller.submit(MUSIC).status_code >= 500
    sandbox.outage(None)
    assert job_id(caller.submit(MUSIC)) == sandbox.ledger[0].id
    assert len(sandbox.submits) == 1


def test_a_key_is_not_taken_over_after_the_recovery_window(sandbox, connect):
    caller = connect(recovery_window=60)
    lose_a_submit(sandbox, caller)
    skip(61)
    assert states() == []
    caller.submit()
    assert sandbox.charges == 2


def test_the_callers_own_key_is_sent_unchanged_and_journaled(sandbox, caller, caplog):
    lose_a_submit(sandbox, caller, headers={"Idempotency-Key": "mine"})
    assert [key.key for key in sume_transport.pending()] == ["mine"]
    caller.submit(headers={"Idempotency-Key": "mine"})
    assert keys_sent(sandbox) == ["mine", "mine"]
    assert "caller_keys" not in caplog.text
    assert sandbox.charges == 1


@readings(key_lifetime=(900,), dedupes_all_routes=(False,))
@pytest.mark.parametrize(("path", "later"), [(VIDEO, 1000), (MUSIC, 0)])
def test_the_callers_own_key_is_not_sent_where_sume_may_not_know_it(sandbox, caller, path, later):
    sandbox.job_seconds, own = math.inf, {"idempotency-key": "order-42"}
    with pytest.raises(sume_transport.WaitTimeout):
        caller.run(path, timeout=1, headers=own)
    skip(later)
    assert job_id(caller.submit(path, headers=own)) == sandbox.ledger[0].id
    assert keys_sent(sandbox) == ["order-42"]


def test_a_full_queue_does_not_hold_the_callers_key_of_a_known_job(sandbox, caller):
    sandbox.job_seconds, sandbox.queue_places = math.inf, 1
    own = {"idempotency-key": "order-42"}
    first = job_id(caller.submit(headers=own))
    assert caller.submit(json={"prompt": "an owl"}, max_wait=10).status_code == 429
    assert job_id(caller.submit(headers=own, max_wait=0)) == first


def test_throwaway_keys_get_one_warning_that_names_the_setting(sandbox, caller, caplog):
    lose_a_submit(sandbox, caller, headers={"Idempotency-Key": "a"})
    for key in "bc":
        caller.submit(headers={"Idempotency-Key": key})
    assert keys_sent(sandbox) == ["a", "b", "c"]
    assert caplog.text.count('caller_keys="replace"') == 1


def test_throwaway_keys_can_be_replaced(sandbox, connect):
    caller = connect(caller_keys="replace")
    lose_a_submit(sandbox, caller, headers={"Idempotency-Key": "a"})
    caller.submit(headers={"Idempotency-Key": "b"})
    assert sandbox.charges == 1


def test_one_request_object_sent_twice_is_two_jobs(sandbox, skipping):
    client = sume_transport.enable(http.Client(transport=sandbox.transport(http), headers=AUTH))
    request = client.build_request("POST", API + VIDEO, content=json.dumps(FOX))
    client.send(request)
    client.send(request)
    assert sandbox.charges == 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_exception_during_a_send_is_not_retried_and_keeps_the_key(sandbox, skipping, error):
    class Interrupted(http.BaseTransport):
        def handle_request(self, request):
            response = sandbox.transport(http).handle_request(request)
            if len(sandbox.submits) == 1:
                raise error
            return response

    client = sume_transport.enable(http.Client(transport=Interrupted(), headers=AUTH))
    with pytest.raises(error):
        client.post(API + VIDEO, json=FOX)
    assert (len(sandbox.submits), states()) == (1, ["unanswered"])
    client.post(API + VIDEO, json=FOX)
    assert sandbox.charges == 1


@pytest.mark.anyio
@readings(replay_status=(200, 202))
async def test_a_cancelled_task_leaves_its_key_for_the_next(sandbox, url):
    sandbox.clock = Clock()
    sandbox.play(faults.hang())
    async with http.AsyncClient(base_url=url, headers=AUTH, verify=False) as client:
        sume_transport.enable(client, base_url=url)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: client.post(VIDEO, json=FOX))
            await anyio.to_thread.run_sync(until, lambda: sandbox.ledger)
            tasks.cancel_scope.cancel()
        assert states() == ["unanswered"]
        assert (await client.post(VIDEO, json=FOX)).extensions["sume"].replayed
    assert sandbox.charges == 1


@pytest.mark.parametrize("write", [3, 4, 5], ids=["claim", "accept", "close"])
def test_asyncio_may_cancel_in_the_middle_of_any_journal_write(sandbox, write):
    """asyncio's own cancel() goes through every shield, and leaves the write running."""

    class Cancelling(OwnStore):
        writes = 0

        def swap(self, old, new):
            self.writes += 1
            if self.writes == write:
                self.task.get_loop().call_soon_threadsafe(self.task.cancel)
                until(self.task.cancelling)
            return super().swap(old, new)

    async def story():
        journal = Cancelling()
        client = http.AsyncClient(transport=sandbox.transport(http), base_url=API, headers=AUTH)
        sume_transport.enable(client, journal=journal, max_attempts=1)
        sandbox.poll_after = 0
        sandbox.play(faults.drop_reply())
        with pytest.raises(http.TransportError):
            await sume_transport.run_async(client, VIDEO, json=FOX)
        journal.task = asyncio.create_task(sume_transport.run_async(client, VIDEO, json=FOX))
        with pytest.raises(asyncio.CancelledError):
            await journal.task
        return await sume_transport.run_async(client, VIDEO, json=FOX)

    assert asyncio.run(story()).id == sandbox.ledger[0].id
    assert sandbox.charges == 1


@readings(refunds=(False,))
@pytest.mark.parametrize("write_raises", BOTH)
def test_a_failure_that_the_caller_never_heard_keeps_its_key(sandbox, write_raises):
    class Interrupting(OwnStore):
        task = None

        def swap(self, old, new):
            done = super().swap(old, new)
            if new.state == "closed" and new.job_id and (task := self.task):
                self.task = None
                task.get_loop().call_soon_threadsafe(task.cancel)
                until(task.cancelling)
                if write_raises:
                    raise TimeoutError
            return done

    async def story():
        client = http.AsyncClient(transport=sandbox.transport(http), base_url=API, headers=AUTH)
        sume_transport.enable(client, journal=(journal := Interrupting()))
        sandbox.fail_next("validation", at_once=True)
        journal.task = asyncio.create_task(sume_transport.run_async(client, VIDEO, json=FOX))
        with pytest.raises(asyncio.CancelledError):
            await journal.task
        until(lambda: journal.records()[0].state != "closed")
        with pytest.raises(JobFailed):
            await sume_transport.run_async(client, VIDEO, json=FOX)

    asyncio.run(story())
    assert sandbox.charges == 1
