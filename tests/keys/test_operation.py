"""One name, one job."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import sume_transport
from sume_transport import (
    IdempotencyConflict,
    InsufficientCredits,
    JobCanceled,
    JobFailed,
    operation,
)
from sume_transport.testing import faults, isolated

from ..support import (
    BOTH,
    FOX,
    MUSIC,
    VIDEO,
    http,
    job_id,
    keys_sent,
    readings,
    skip,
    sync_only,
    until,
)

WOLF = {"prompt": "a wolf"}


def order(caller, name="order-42", any_body=False, **options):
    with operation(name, any_body=any_body):
        return caller.submit(**options)


@pytest.mark.parametrize("portal", ["asyncio", "trio"], indirect=True)
def test_a_task_waits_for_another_that_is_sending_its_name(sandbox, connect_in_real_time):
    caller = connect_in_real_time()
    sandbox.latency = 0.05
    with ThreadPoolExecutor(2) as pool:
        jobs = set(pool.map(lambda _: job_id(order(caller)), range(2)))
    assert len(jobs) == len(sandbox.submits) == 1


def test_run_twice_with_no_shared_journal_is_one_charge(sandbox, caller):
    jobs = set()
    for _machine in range(2):
        with isolated(), operation("order-42"):
            jobs.add(caller.run().id)
    assert len(jobs) == sandbox.charges == 1


def test_the_key_comes_from_name_origin_and_path_alone(skipping):
    """Sume remembers these keys, so a change to this value would buy every rerun's job again."""

    echo = http.MockTransport(lambda request: http.Response(400))
    client = sume_transport.enable(http.Client(transport=echo))
    for body, secret in ((FOX, "one"), (WOLF, "two")):
        with operation("order-42"):
            url, headers = f"https://api.sume.com{VIDEO}", {"x-api-key": secret}
            info = client.post(url, json=body, headers=headers).extensions["sume"]
        assert info.idempotency_key == "op-fe55801374a08e5cfa62c7bb21e1c5d9-0"


def test_other_names_nested_names_and_other_routes_are_other_jobs(sandbox, caller):
    for _rerun in range(2):
        for name in ("b", 42, uuid.UUID(int=1), "ünï\ncode"):
            order(caller, name)
        with operation("a"):
            order(caller, "b")
            caller.submit()
            caller.submit("/v1/image-router/generate")
    assert sandbox.charges == 7


def test_both_spellings_of_a_name_are_one_job(sandbox, caller):
    with operation("a"):
        nested = job_id(order(caller, "b"))
    assert job_id(order(caller, "a/b")) == nested
    assert sandbox.charges == 1


def test_a_name_ends_with_its_block(sandbox, caller):
    with pytest.raises(ZeroDivisionError), operation("a"):
        caller.submit()
        raise ZeroDivisionError
    caller.submit()
    assert sandbox.charges == 2


@pytest.mark.parametrize("name", ["", " ", None, 1.5, True, object()])
def test_a_name_that_could_differ_between_runs_is_refused(name):
    with pytest.raises((TypeError, ValueError), match="operation's name"):
        operation(name)


@readings(remembers_402=BOTH)
@pytest.mark.parametrize("refusals", [1, 3])
def test_after_a_402_and_a_top_up_there_is_one_charge(sandbox, caller, refusals):
    sandbox.balance_usd = 0
    for _ in range(refusals):
        with pytest.raises(InsufficientCredits, match="add funds"):
            order(caller).raise_for_status()
    sandbox.top_up(5)
    assert job_id(order(caller)) == job_id(order(caller))
    assert sandbox.charges == 1


@sync_only
@readings(failed_key_reruns=BOTH, overlap=("replay", "conflict", "duplicate"))
def test_eight_retries_at_once_of_a_failed_job_make_one_new_job(sandbox, connect_in_real_time):
    caller = connect_in_real_time()
    sandbox.fail_next("queue", at_once=True)
    with pytest.raises(JobFailed):
        order(caller)
    sandbox.latency = 0.05
    with ThreadPoolExecutor(8) as pool:
        jobs = set(pool.map(lambda _: job_id(order(caller)), range(8)))
    assert jobs == {sandbox.ledger[1].id}
    assert (len(sandbox.ledger), sandbox.charges) == (2, 1)


def test_a_machine_with_no_record_finds_the_second_generation(sandbox, caller):
    sandbox.fail_next("queue")
    with operation("order-42"):
        retried = caller.run()
    with isolated():
        assert job_id(order(caller)) == retried.id
    assert sandbox.charges == 1


@readings(dedupes_all_routes=(False,))
@pytest.mark.parametrize("path", [VIDEO, MUSIC])
def test_a_changed_body_is_a_conflict_that_names_the_job_and_the_remedies(sandbox, caller, path):
    first = job_id(order(caller, path=path))
    for _ in range(2):
        response = order(caller, path=path, json=WOLF)
        with pytest.raises(
            IdempotencyConflict, match=f"{first}.*'order-42'.*step.*new name.*any_body=True"
        ) as raised:
            response.raise_for_status()
        assert raised.value.job_id == first
    assert job_id(order(caller, path=path)) == first
    assert sandbox.charges == 1


@pytest.mark.parametrize("shared_journal", BOTH)
def test_any_body_gets_the_earlier_job_back(sandbox, caller, journal_path, shared_journal):
    first = job_id(order(caller))
    with isolated(journal_path if shared_journal else None):
        response = order(caller, json=WOLF, any_body=True)
    assert response.json()["data"]["job"]["id"] == first
    assert response.extensions["sume"].replayed
    assert sandbox.charges == 1


def test_a_second_body_never_passes_for_the_one_that_made_the_job(sandbox, caller):
    sandbox.play(faults.drop_reply())
    for body in (FOX, WOLF):
        with suppress(http.TransportError):
            order(caller, json=body, any_body=True, max_attempts=1)
    assert order(caller, json=WOLF).status_code == 409
    assert job_id(order(caller)) == sandbox.ledger[0].id


def test_if_either_of_two_bodies_may_have_made_the_job_sumes_record_decides(sandbox, caller):
    sandbox.play(faults.drop_reply(), faults.drop_request())
    for body in (FOX, WOLF):
        with suppress(http.TransportError):
            order(caller, json=body, max_attempts=1)
    (job,) = sandbox.ledger

    for _ in range(2):
        with pytest.raises(IdempotencyConflict, match=job.id):
            order(caller, json=WOLF).raise_for_status()
        assert job_id(order(caller, json=FOX)) == job.id
    assert sandbox.charges == 1


def test_a_rerun_beside_a_living_call_is_no_takeover(sandbox, caller, caplog):
    with operation("earlier"):
        caller.run()  # so the process is waiting
    order(caller)
    order(caller)
    assert "Taking over" not in caplog.text


@readings(compares_bytes=(True,))
def test_the_order_of_json_keys_is_no_change(sandbox, caller):
    assert job_id(order(caller)) == job_id(order(caller, json=dict(reversed(FOX.items()))))


def test_a_failure_that_a_retry_cannot_mend_comes_back_until_the_body_changes(sandbox, caller):
    sandbox.fail_next("validation", at_once=True)
    for _ in range(2):
        with pytest.raises(JobFailed):
            order(caller)
    assert job_id(order(caller, json=WOLF)) == job_id(order(caller, json=WOLF))
    assert (len(sandbox.ledger), sandbox.charges) == (2, 1)


@readings(failed_key_reruns=BOTH)
@pytest.mark.parametrize("category", ["quota", "auth"])
@pytest.mark.parametrize("retryable", [None, False])
def test_a_failure_that_is_mended_on_the_account_does_not_stick(
    sandbox, caller, category, retryable
):
    sandbox.fail_next(category, retryable=retryable)
    with operation("order-42"):
        with pytest.raises(JobFailed):
            caller.run()
        assert caller.run().id == caller.run().id == sandbox.ledger[1].id
    assert sandbox.charges == 1


def test_an_end_that_sticks_says_how_to_get_past_it(sandbox, caller):
    sandbox.fail_next("internal", at_once=True)
    for call in (caller.submit, caller.run):
        with operation("failed"), pytest.raises(JobFailed, match="request changes or you redo"):
            call()
    sandbox.job_seconds = 100
    caller.post(f"/v1/jobs/{job_id(order(caller))}/cancel")
    with operation("order-42"), pytest.raises(JobCanceled, match=r"redo.*new name"):
        caller.run()
    assert len(sandbox.ledger) == 2


def test_a_refused_body_can_be_corrected(sandbox, caller):
    sandbox.play(faults.error("invalid_request"))
    assert [order(caller, json=body).status_code for body in (FOX, WOLF)] == [400, 202]


@readings(key_lifetime=(86400,), key_scope=("credential",))
@pytest.mark.parametrize(("days", "secret"), [(29, "first"), (0, "rotated")])
def test_the_journal_remembers_a_job_that_sume_would_not_replay(sandbox, caller, days, secret):
    first = job_id(order(caller, headers={"authorization": "Bearer first"}))
    skip(days * 86400)
    assert job_id(order(caller, headers={"authorization": f"Bearer {secret}"})) == first
    assert sandbox.charges == 1


@readings(key_lifetime=(86400,))
def test_a_job_that_only_a_conflict_has_named_is_remembered_too(sandbox, caller):
    with isolated():  # on another machine
        first = job_id(order(caller))
    assert order(caller, json=WOLF).status_code == 409
    skip(2 * 86400)
    assert job_id(order(caller, json=WOLF, any_body=True)) == first
    assert sandbox.charges == 1


@pytest.mark.slow
def test_a_second_call_that_runs_out_of_time_sends_nothing(sandbox, connect_in_real_time):
    caller = connect_in_real_time()
    sandbox.play(faults.hang(1))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(order, caller)
        until(lambda: sandbox.ledger)
        with pytest.raises(IdempotencyConflict, match="still sending") as raised:
            order(caller, max_wait=0)
    assert raised.value.action == "retry_later"
    assert len(sandbox.submits) == 1


def test_fresh_steps_outside_the_name(sandbox, caller):
    order(caller)
    order(caller, fresh=True)
    assert sandbox.charges == 2


def test_a_callers_key_wins_over_the_name_with_a_warning(sandbox, caller, caplog):
    order(caller, headers={"idempotency-key": "mine"})
    assert keys_sent(sandbox) == ["mine"]
    assert "the name does not protect it" in caplog.text
