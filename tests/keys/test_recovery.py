"""Getting an earlier key's answer, where Sume or the way to it is at its most awkward."""

import math

import pytest

import sume_transport
from sume_transport import IdempotencyConflict, JobFailed, replay
from sume_transport._calls import listing
from sume_transport.testing import faults, isolated

from ..support import (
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

WOLF = {"prompt": "a wolf"}
ORDER = {"operation": "order-42"}
OWN_KEY = {"headers": {"idempotency-key": "order-42"}}

pytestmark = pytest.mark.parametrize("portal", ["sync"], indirect=True)


def count(sandbox, kind):
    return sum(request.kind == kind for request in sandbox.requests)


# Reading a known job


def test_the_read_is_retried(sandbox, caller):
    first = job_id(caller.submit(**ORDER))
    sandbox.play(faults.drop_reply(), faults.reply(502), on="job")
    assert job_id(caller.submit(**ORDER)) == first


@pytest.mark.parametrize("status", [400, 403, 503])
def test_a_read_that_is_refused_is_the_answer(sandbox, caller, status):
    caller.submit(**ORDER)
    sandbox.play(faults.reply(status), on="job")
    assert caller.submit(max_attempts=1, **ORDER).status_code == status


@pytest.mark.parametrize(("category", "reads"), [("worker_timeout", 2), ("queue", 1)])
def test_only_a_timeout_is_read_twice_before_it_is_replaced(
    sandbox, connect, spans, category, reads
):
    caller = connect(tracer_provider=spans.provider)
    sandbox.fail_next(category, at_once=True)
    caller.submit(raise_on="never")
    sandbox.play(faults.drop_request())
    with pytest.raises(http.TransportError):
        caller.submit(max_attempts=1)

    assert count(sandbox, "job") == reads
    waits = [event for span in spans.get_finished_spans() for event in span.events]
    reasons = [event.attributes.get("sume.wait.reason") for event in waits]
    assert reasons.count("confirm_failure") == reads - 1


@readings(failed_key_reruns=(False,))
def test_a_key_that_brings_back_its_refunded_job_needs_no_further_read(sandbox, caller):
    sandbox.fail_next("queue", at_once=True)
    caller.submit(raise_on="never")
    caller.submit()
    assert (sandbox.charges, count(sandbox, "job")) == (1, 1)


@readings(failed_key_reruns=(False,))
def test_with_no_time_left_that_failure_is_the_answer(sandbox, caller):
    sandbox.fail_next("queue", at_once=True)
    failed = job_id(caller.submit(raise_on="never"))
    assert job_id(caller.submit(raise_on="never", max_wait=0)) == failed
    assert job_id(caller.submit()) == sandbox.ledger[1].id


@readings(failed_key_reruns=BOTH)
def test_a_call_walks_past_earlier_failures_and_then_hears_its_own(sandbox, caller):
    for _ in range(3):
        sandbox.fail_next("queue", at_once=True)
    for jobs in (1, 2):
        with pytest.raises(JobFailed):
            caller.submit(**ORDER)
        assert len(sandbox.ledger) == jobs
    with isolated(), pytest.raises(JobFailed):  # on a machine that has no record of either
        caller.submit(**ORDER)
    assert len(sandbox.ledger) == 3


def test_a_failure_with_the_same_link_is_not_tried_again(sandbox, caller):
    body = {"image_url": sume_transport.upload(caller.client, b"photo")}
    sandbox.fail_next("validation", at_once=True)
    for _ in range(2):
        with pytest.raises(JobFailed):
            caller.submit(json=body, **ORDER)
    assert len(sandbox.ledger) == 1


def test_a_replay_on_a_new_machine_gets_past_a_canceled_job(sandbox, caller):
    sandbox.job_seconds = math.inf
    with isolated(), replay("catalogue"):
        caller.post(f"/v1/jobs/{job_id(caller.submit())}/cancel")
    with replay("catalogue"):
        assert job_id(caller.submit()) == sandbox.ledger[1].id


# Searching the list


@readings(key_lifetime=(601,))
def test_a_call_that_outlasts_its_key_searches_before_it_resends(sandbox, connect):
    sandbox.play(faults.drop_reply(), faults.error("overloaded", retry_after=700))
    assert job_id(connect(max_wait=1000).submit()) == sandbox.ledger[0].id
    assert (sandbox.charges, len(sandbox.submits)) == (1, 2)


def test_a_search_that_finds_nothing_adds_no_attempt(sandbox, connect):
    sandbox.play(faults.drop_request(), *[faults.error("overloaded", retry_after=700)] * 4)
    assert connect(max_wait=9000, max_attempts=3).submit().status_code == 503
    assert (len(sandbox.submits), count(sandbox, "list")) == (3, 1)


@readings(key_lifetime=(601,))
@pytest.mark.parametrize(("earlier_body", "status"), [(FOX, 200), (WOLF, 409)])
def test_such_a_job_goes_only_to_the_body_that_sumes_record_shows(
    sandbox, connect, earlier_body, status
):
    caller = connect(max_wait=1000)
    lose_a_submit(sandbox, caller, fault=faults.drop_request, json=earlier_body, **ORDER)
    sandbox.play(faults.drop_reply(), faults.error("overloaded", retry_after=700))
    assert caller.submit(**ORDER).status_code == 200
    assert caller.submit(json=earlier_body, **ORDER).status_code == status
    assert sandbox.charges == 1


@readings(dedupes_all_routes=(False,))
def test_a_job_that_the_search_finds_belongs_to_the_body_that_was_sent(sandbox, caller):
    lose_a_submit(sandbox, caller, MUSIC, **ORDER)
    assert caller.submit(MUSIC, json=WOLF, **ORDER).status_code == 409
    assert job_id(caller.submit(MUSIC, **ORDER)) == sandbox.ledger[0].id
    assert sandbox.charges == 1


@readings(dedupes_all_routes=(False,))
def test_the_callers_own_key_is_found_too(sandbox, caller):
    lose_a_submit(sandbox, caller, MUSIC, **OWN_KEY)
    assert job_id(caller.submit(MUSIC, **OWN_KEY)) == sandbox.ledger[0].id
    assert sandbox.charges == 1


@readings(dedupes_all_routes=(False,))
def test_a_page_is_retried(sandbox, caller):
    lose_a_submit(sandbox, caller, MUSIC)
    sandbox.play(faults.drop_reply(), on="list")
    caller.submit(MUSIC)
    assert sandbox.charges == 1


def test_the_key_is_sent_if_every_try_at_a_page_is_lost(sandbox, caller):
    lose_a_submit(sandbox, caller, MUSIC, fault=faults.drop_request)
    sandbox.play(faults.drop_reply(), on="list")
    assert caller.submit(MUSIC, max_attempts=1).status_code == 202


@pytest.mark.parametrize(("limit", "pages"), [("jobs", 2), ("age", 2), ("time", 1)])
def test_the_search_ends_at_its_limits(sandbox, caller, monkeypatch, limit, pages):
    others = sandbox.client()
    for number in range(350):
        others.post(VIDEO)
        if limit == "age" and number == 150:  # so that only the second page's last job is old
            skip(400)
    lose_a_submit(sandbox, caller, MUSIC, fault=faults.drop_request)
    if limit == "jobs":
        monkeypatch.setattr(listing, "MOST_LISTED", 200)
    caller.submit(MUSIC, max_wait=0 if limit == "time" else 600)
    assert count(sandbox, "list") == pages


def test_a_key_that_goes_again_for_a_job_that_is_gone_is_not_looked_for(sandbox, caller):
    lose_a_submit(sandbox, caller, MUSIC)
    sandbox.play(faults.reply(404, {"error": {"code": "not_found"}}), on="job")
    sandbox.play(faults.error("overloaded"))
    assert caller.submit(MUSIC).is_success
    assert count(sandbox, "list") == 1


@readings(failed_key_reruns=(True,))
def test_a_death_after_the_key_goes_again_does_not_leave_the_old_job_in_the_journal(
    sandbox, caller
):
    def look_at_the_journal(request):
        if request.method == "POST":
            seen.extend(sume_transport.pending())
        return sandbox.transport(http).handle_request(request)

    sandbox.fail_next("queue", at_once=True)
    caller.submit(raise_on="never")
    seen, base_url = [], caller.client.base_url
    options = {"base_url": base_url, "headers": caller.client.headers}
    client = http.Client(transport=http.MockTransport(look_at_the_journal), **options)
    sume_transport.enable(client, base_url=str(base_url)).post(VIDEO, json=FOX)
    assert [(key.state, key.job_id) for key in seen] == [("sending", None)]


# Conflicts


@pytest.mark.parametrize("name", [{}, ORDER], ids=["inherited", "named"])
def test_a_conflict_that_names_no_job_is_retried_if_the_key_may_be_in_use(sandbox, caller, name):
    if not name:
        lose_a_submit(sandbox, caller)
    sandbox.play(faults.error("idempotency_conflict"))
    assert caller.submit(**name).is_success
    assert (len(set(keys_sent(sandbox))), sandbox.charges) == (1, 1)


def test_but_not_if_the_key_is_new(sandbox, caller):
    sandbox.play(faults.error("idempotency_conflict"))
    assert (caller.submit().status_code, states()) == (409, [])


@pytest.mark.parametrize("read", [faults.ok(), faults.reply(403)], ids=["read", "unreadable"])
def test_sumes_own_conflict_is_passed_on_with_its_request_id(sandbox, caller, read):
    with isolated():  # on another machine
        caller.submit(**ORDER)
    sandbox.play(read, on="job")
    with pytest.raises(IdempotencyConflict, match=sandbox.ledger[0].id) as raised:
        caller.submit(json=WOLF, **ORDER).raise_for_status()
    assert raised.value.request_id.startswith("req_")


def test_a_job_in_any_other_error_is_not_taken_for_the_keys(sandbox, caller):
    other = job_id(caller.submit(json=WOLF))
    sandbox.play(faults.error("invalid_request", details={"job_id": other}))
    assert caller.submit(**ORDER).status_code == 400
    assert job_id(caller.submit(**ORDER)) == sandbox.ledger[1].id


def test_a_conflict_with_a_refunded_failure_moves_on_to_the_next_key(sandbox, caller):
    sandbox.fail_next("validation", at_once=True)
    with isolated():  # on another machine
        caller.submit(raise_on="never", **ORDER)
    assert job_id(caller.submit(json=WOLF, **ORDER)) == sandbox.ledger[1].id


def test_with_no_time_left_a_conflict_with_nothing_to_read_is_the_answer(sandbox, caller):
    lose_a_submit(sandbox, caller, fault=faults.drop_request)
    sandbox.play(faults.error("idempotency_conflict", details={"job_id": "job_gone"}))
    assert [caller.submit(max_wait=0).status_code for _ in range(2)] == [409, 202]
    assert len(set(keys_sent(sandbox))) == 2


def test_a_job_that_a_submit_named_is_kept_if_the_next_read_is_interrupted(sandbox, connect):
    def interrupt_reads(request):
        if request.method == "GET":
            raise KeyboardInterrupt
        return sandbox.transport(http).handle_request(request)

    caller = connect({"transport": http.MockTransport(interrupt_reads)})
    sandbox.fail_next("queue", at_once=True)
    lose_a_submit(sandbox, caller)
    with pytest.raises(KeyboardInterrupt):
        caller.submit()
    assert [key.job_id for key in sume_transport.pending()] == [sandbox.ledger[0].id]


def test_a_request_that_was_refused_is_not_taken_for_the_maker_of_a_later_job(sandbox, caller):
    sandbox.play(faults.error("invalid_request"))
    caller.submit(**ORDER)
    with isolated():  # on another machine
        caller.submit(json=WOLF, **ORDER)
    assert caller.submit(**ORDER).status_code == 409
