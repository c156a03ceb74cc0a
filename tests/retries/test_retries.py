"""The retry table, row by row."""

import itertools
import math
from email.utils import formatdate

import pytest

import sume_transport
from sume_transport.testing import faults

from ..support import API, FOX, MUSIC, VIDEO, http, job_id, keys_sent, now, states


def gaps(requests):
    return [later.at - earlier.at for earlier, later in itertools.pairwise(requests)]


@pytest.mark.parametrize(
    "fault",
    [
        *map(faults.error, ["rate_limited", "provider_capacity_exceeded", "internal_error"]),
        *map(faults.error, ["database_busy", "deploy_draining", "overloaded"]),
        *map(faults.reply, [408, 429, 500, 502, 503, 504]),
        faults.error("provider_submission_failed", retryable=True),
        faults.reply(409, {"error": {"code": "brand_new", "retryable": True}}),
        faults.drop_request(),
    ],
)
def test_a_passing_fault_is_retried_with_the_same_key_and_bytes(sandbox, caller, fault):
    sandbox.play(fault, fault)
    assert caller.submit().extensions["sume"].attempts == 3
    assert len({(request.key, request.body) for request in sandbox.submits}) == 1
    assert sandbox.charges == 1


@pytest.mark.parametrize(
    "fault",
    [
        *map(faults.error, ["insufficient_credits", "insufficient_funds", "invalid_request"]),
        *map(faults.error, ["unauthorized", "api_key_spend_limit_exceeded", "model_not_found"]),
        faults.error("insufficient_credits", retryable=True, retry_after=1),
        faults.error("provider_not_configured"),
        faults.error("provider_not_configured", retryable=None),
        faults.error("provider_submission_failed", retryable=False),
        faults.error("provider_submission_failed", retryable=None),
        faults.error("overloaded", retryable=False),
        faults.reply(501),
    ],
)
def test_a_final_answer_is_asked_for_once(sandbox, caller, fault):
    sandbox.play(fault)
    assert caller.submit().status_code == fault.answer.status
    assert (len(sandbox.submits), sandbox.charges) == (1, 0)


def test_backoff_doubles_and_ends_at_max_attempts(sandbox, connect):
    sandbox.outage(faults.error("provider_capacity_exceeded"))
    assert connect(max_attempts=5).submit().status_code == 503
    waits = gaps(sandbox.submits)
    assert len(waits) == 4
    assert all(wait >= 0.25 * 2**n for n, wait in enumerate(waits))
    assert states() == ["unanswered"]


@pytest.mark.parametrize(
    ("fault", "floor"),
    [
        (faults.error("rate_limited", retry_after=42), 42),
        (faults.error("rate_limited", retry_after=0.493), 0.493),
        (faults.error("rate_limited", retry_after_seconds=17), 17),
        (faults.error("provider_capacity_exceeded", retry_after=90), 90),
        (
            faults.reply(
                429, headers={"date": formatdate(0, usegmt=True), "retry-after": formatdate(120)}
            ),
            120,
        ),
    ],
)
def test_retry_after_is_a_floor(sandbox, caller, fault, floor):
    sandbox.play(fault)
    assert caller.submit().status_code == 202
    assert gaps(sandbox.submits)[0] >= floor


@pytest.mark.parametrize("hint", ["601", "9999999999", "Fri, 01 Jan 99999 00:00:00 GMT"])
@pytest.mark.parametrize("status", [429, 503])
def test_a_hint_past_max_wait_gives_up_at_once(sandbox, caller, status, hint):
    sandbox.play(faults.reply(status, headers={"retry-after": hint}))
    began = now()
    assert caller.submit().status_code == status
    assert len(sandbox.submits) == 1
    assert now() - began < 300  # on the skipping clock: it did not sleep first


@pytest.mark.parametrize("hint", ["NaN", "-1", "inf", "soon", ""])
def test_a_senseless_hint_is_no_hint(sandbox, caller, hint):
    sandbox.play(faults.reply(429, headers={"retry-after": hint}))
    assert caller.submit().status_code == 202


@pytest.mark.parametrize("code", ["queue_full", "concurrency_limit_reached"])
def test_a_full_queue_is_waited_out_and_uses_no_attempts(sandbox, connect, code):
    sandbox.play(*[faults.error(code, retry_after=30)] * 10)
    assert connect(max_attempts=1).submit(MUSIC).status_code == 202
    assert min(gaps(sandbox.submits)) >= 30
    assert len(set(keys_sent(sandbox))) == sandbox.charges == 1


def test_no_attempt_starts_after_max_wait(sandbox, caller):
    sandbox.outage(faults.error("queue_full", retry_after=30))
    assert caller.submit(max_wait=100).status_code == 429
    assert len(sandbox.submits) == 4


def test_max_wait_zero_still_sends_once(sandbox, caller):
    sandbox.play(faults.error("overloaded"))
    assert [caller.submit(max_wait=0).status_code for _ in range(2)] == [503, 202]


def test_a_result_asked_for_too_early_is_handed_back(sandbox, caller):
    sandbox.job_seconds = math.inf
    response = caller.get(f"/v1/jobs/{job_id(caller.submit())}/result")
    assert (response.status_code, response.extensions["sume"].attempts) == (409, 1)


@pytest.mark.parametrize(
    ("method", "path", "attempts"),
    [
        ("GET", "/v1/jobs", 2),
        ("GET", "/v1/open/catalog/veo", 2),
        ("POST", "/v1/open/estimate", 2),
        ("POST", "/v1/files/generate-upload-url", 2),
        ("POST", "/v1/files/upload", 1),
        ("POST", "/v1/webhooks/test", 1),
        ("DELETE", "/v1/assets/a", 1),
    ],
)
def test_a_call_that_buys_nothing_is_resent_only_if_that_is_safe(
    sandbox, caller, method, path, attempts
):
    sandbox.play(faults.reply(502), on="any")
    assert caller.request(method, path).extensions["sume"].attempts == attempts
    assert [request.key for request in sandbox.requests] == [None] * attempts


@pytest.mark.parametrize("path", ["/oauth/token", "/mcp"])
def test_a_route_outside_v1_is_left_alone(sandbox, caller, path):
    sandbox.outage(faults.reply(503))
    assert "sume" not in caller.post(path, json=FOX).extensions
    assert [request.key for request in sandbox.requests] == [None]


@pytest.mark.parametrize("path", ["/v1/brand/new", VIDEO + "/", "/v1//video-router/generate"])
def test_any_other_post_is_taken_to_cost_money(sandbox, caller, path):
    assert caller.submit(path).extensions["sume"].idempotency_key == sandbox.requests[0].key


def test_a_pool_of_one_survives_retries_and_failures(sandbox, connect):
    caller = connect({"limits": http.Limits(max_connections=1), "timeout": http.Timeout(9, pool=1)})
    sandbox.play(*[faults.error("overloaded")] * 3, faults.cut_reply())
    sandbox.fail_next("internal")
    with pytest.raises(sume_transport.JobFailed):
        caller.get(f"/v1/jobs/{job_id(caller.submit(raise_on='never'))}/status")
    assert caller.submit().status_code == 202


@pytest.mark.parametrize(
    ("options", "path", "read_timeout"),
    [({}, VIDEO, 60), ({"timeout": 9}, VIDEO, 9), ({}, "/v1/open/estimate", 5)],
)
def test_a_submit_on_the_default_timeout_gets_a_minute_to_read(
    skipping, options, path, read_timeout
):
    echo = http.MockTransport(
        lambda request: http.Response(200, json=request.extensions["timeout"])
    )
    client = sume_transport.enable(http.Client(transport=echo, **options))
    assert client.post(API + path).json()["read"] == read_timeout
