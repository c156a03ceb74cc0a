"""Every failure says what to do next, with the request id."""

import math
import pickle

import pytest
from opentelemetry.trace import StatusCode

import sume_transport
from sume_transport import APIError, JobFailed, SumeError, next_step
from sume_transport.testing import Sandbox, faults

from ..support import BOTH, http, job_id, readings, sync_only

ACTIONS = {
    "validation": "fix_input",
    "auth": "fix_auth",
    "quota": "top_up",
    "queue": "retry_later",
    "generation_unavailable": "retry_later",
    "generation_rejected": "read_events",
    "generation_timeout": "poll_first",
    "runtime_unavailable": "retry_slowly",
    "worker_timeout": "poll_first",
    "internal": "support",
    "brand_new": "support",
}


@pytest.mark.parametrize(
    ("error", "action"),
    [
        *(({"category": category}, action) for category, action in ACTIONS.items()),
        ({"category": "queue", "retryable": False, "next_action": "retry_later"}, "stop"),
        ({"category": "internal", "next_action": "retry_later"}, "retry_later"),
        ({"category": "runtime_unavailable", "next_action": "retry_later"}, "retry_slowly"),
        ({"category": "worker_timeout", "next_action": "retry_later"}, "poll_first"),
        ({"category": "queue", "next_action": "authenticate"}, "fix_auth"),
        ({"category": "queue", "next_action": "add_funds"}, "top_up"),
        ({"category": "queue", "next_action": "poll_status"}, "poll_first"),
        ({"category": "queue", "next_action": "inspect_events"}, "read_events"),
        ({"category": "queue", "next_action": "contact_support"}, "support"),
        ({"category": "queue", "next_action": "dance"}, "retry_later"),
        ({"category": ["queue"], "next_action": {}}, "support"),
        ({}, "support"),
        (None, "support"),
    ],
)
def test_next_step(error, action):
    assert next_step(error) == action


@readings(status_has_job=BOTH)
@pytest.mark.parametrize("place", ["submit", "", "/status", "/result"])
@sync_only
def test_each_category_raises_wherever_it_shows(sandbox, connect, spans, place):
    caller = connect(tracer_provider=spans.provider)
    for category, remedy in ACTIONS.items():
        sandbox.fail_next(category, at_once=place == "submit")
        with pytest.raises(JobFailed) as raised:
            submitted = caller.submit(json={"prompt": category})
            caller.get(f"/v1/jobs/{job_id(submitted)}{place}")
        error, job = raised.value, sandbox.ledger[-1]
        assert (error.category, error.remedy) == (category, remedy)
        action = "stop" if error.retryable is False else remedy
        assert error.action == action
        assert (error.job_id, error.idempotency_key) == (job.id, job.key)
        assert error.request_id == error.response.headers["x-sume-request-id"]
        assert error.submit_request_id.startswith("req_")
        assert all(fact in str(error) for fact in (category, job.id, error.request_id, action))

        span = spans.get_finished_spans()[-1]
        assert span.status.status_code is StatusCode.ERROR
        assert span.attributes["sume.error.category"] == category
        assert span.attributes["sume.error.action"] == action
        assert span.attributes["sume.request_id"] == error.request_id
        assert [event.name for event in span.events] == ["exception"]


def test_a_failure_that_is_not_retryable_still_names_its_remedy(sandbox, caller):
    sandbox.fail_next("quota", at_once=True, retryable=False)
    with pytest.raises(JobFailed, match="stop: it cannot succeed as things are, so add funds"):
        caller.submit()


def test_a_poll_loop_cannot_swallow_a_failed_job():
    assert not issubclass(JobFailed, http.HTTPError)


def test_the_list_the_events_and_cancel_do_not_raise(sandbox, caller):
    sandbox.fail_next("internal")
    job = job_id(caller.submit())
    assert caller.get("/v1/jobs").json()["data"]["jobs"][0]["status"] == "failed"
    assert caller.get(f"/v1/jobs/{job}/events").status_code == 200
    assert caller.post(f"/v1/jobs/{job}/cancel").status_code == 409


def test_a_canceled_job_is_no_failure_whatever_its_error_says(sandbox, caller):
    job = {"id": "job_1", "status": "canceled", "error": {"category": "internal"}}
    sandbox.play(faults.reply(200, {"data": {"job": job}}), on="job")
    assert caller.get("/v1/jobs/job_1").status_code == 200


@pytest.mark.parametrize("trouble", [faults.drop_request(), faults.reply(200, "<html>")])
@readings(status_has_job=(False,))
def test_a_failure_raises_even_if_its_reason_cannot_be_fetched(sandbox, caller, trouble):
    sandbox.fail_next("quota")
    sandbox.play(trouble, on="job")
    with pytest.raises(JobFailed) as raised:
        caller.get(f"/v1/jobs/{job_id(caller.submit())}/status")
    assert (raised.value.category, raised.value.action) == (None, "support")


@readings(status_has_job=(False,))
def test_the_read_for_a_failures_reason_has_the_query_of_its_poll(sandbox, caller):
    sandbox.fail_next("quota")
    with pytest.raises(JobFailed, match="quota"):
        caller.get(f"/v1/jobs/{job_id(caller.submit())}/status?code=sesame")
    assert [read.query for read in sandbox.requests if read.kind == "job"] == [{"code": "sesame"}]


def test_not_completed_with_a_failed_status_is_a_failure(sandbox, caller):
    sandbox.fail_next("quota")
    sandbox.play(faults.error("job_not_completed", details={"status": "failed"}), on="result")
    with pytest.raises(JobFailed, match="quota"):
        caller.get(f"/v1/jobs/{job_id(caller.submit())}/result")


def test_a_final_502_that_holds_a_failed_job_raises(sandbox, caller):
    job = {"id": "job_1", "status": "failed", "error": {"category": "generation_rejected"}}
    sandbox.play(faults.error("provider_submission_failed", retryable=False, details={"job": job}))
    with pytest.raises(JobFailed) as raised:
        caller.submit()
    assert (raised.value.action, raised.value.response.status_code) == ("read_events", 502)


def test_a_402_that_holds_a_failed_job_stays_a_402(sandbox, caller):
    job = {"id": "job_1", "status": "failed"}
    sandbox.play(faults.error("insufficient_funds", details={"job": job}))
    assert caller.submit().status_code == 402


@pytest.mark.parametrize(
    ("code", "kind", "action"),
    [
        ("insufficient_credits", sume_transport.InsufficientCredits, "top_up"),
        ("api_key_spend_limit_exceeded", sume_transport.InsufficientCredits, "top_up"),
        ("rate_limited", sume_transport.RateLimited, "retry_later"),
        ("queue_full", sume_transport.QueueFull, "retry_later"),
        ("concurrency_limit_reached", sume_transport.QueueFull, "retry_later"),
        ("provider_capacity_exceeded", sume_transport.ProviderCapacityExceeded, "retry_later"),
        ("unauthorized", APIError, "fix_auth"),
        ("invalid_request", APIError, "fix_input"),
        ("provider_not_configured", APIError, "stop"),
    ],
)
def test_an_http_error_stays_a_response_until_raise_for_status(sandbox, caller, code, kind, action):
    sandbox.play(faults.error(code, retry_after=7))
    response = caller.submit(max_wait=0)
    with pytest.raises(http.HTTPStatusError) as raised:
        response.raise_for_status()
    error = raised.value
    assert isinstance(error, kind) and type(error).__name__ == kind.__name__
    assert (error.code, error.action, error.retry_after) == (code, action, 7)
    assert error.request_id == response.json()["error"]["request_id"]
    assert error.response is response and error.request is response.request
    assert error.request_id in str(error)


def test_raise_on_any_raises_http_errors_too(sandbox, connect):
    sandbox.balance_usd = 0
    with pytest.raises(sume_transport.InsufficientCredits) as raised:
        connect(raise_on="any").submit()
    assert raised.value.response.json()["error"]["details"]["required_usd"] == "0.99"


def test_raise_on_never_returns_a_failed_job(sandbox, connect):
    sandbox.fail_next("quota", at_once=True)
    assert connect(raise_on="never").submit().json()["data"]["job"]["status"] == "failed"


def test_text_from_sume_cannot_forge_a_line_or_drive_a_terminal(sandbox, caller):
    sandbox.fail_next("x\ny", at_once=True, public_reason="\x1b[2J\nERROR forged" + "!" * 9999)
    with pytest.raises(JobFailed) as raised:
        caller.submit()
    assert str(raised.value).isprintable() and len(str(raised.value)) < 1000
    assert "category: x y" in raised.value.report().splitlines()


def test_a_report_has_the_ids_and_the_timeline_and_no_free_text(sandbox, caller):
    sandbox.fail_next("generation_rejected", public_reason="cannot draw a fox")
    with pytest.raises(JobFailed) as raised:
        caller.run()
    error, report = raised.value, raised.value.report()
    for fact in (error.job_id, error.request_id, error.submit_request_id, "generation_rejected"):
        assert fact in report
    assert "job.started" in report and "started: True" in report
    assert "fox" not in report


def each_error(sandbox, caller):
    def raised(call):
        with pytest.raises((SumeError, http.HTTPError)) as caught:
            call()
        return caught.value

    sandbox.fail_next("quota")
    yield raised(caller.run)
    sandbox.play(faults.error("insufficient_credits"))
    yield raised(lambda: caller.submit().raise_for_status())
    sandbox.play(faults.drop_request())
    yield raised(lambda: caller.submit(max_attempts=1))
    sandbox.job_seconds = math.inf
    yield raised(lambda: caller.run(timeout=1))
    caller.post(f"/v1/jobs/{sandbox.ledger[-1].id}/cancel")
    yield raised(lambda: caller.wait(sandbox.ledger[-1].id))


def test_errors_pickle_whole_and_without_the_credential(sandbox, caller):
    names = []
    for error in each_error(sandbox, caller):
        pickled = pickle.dumps(error)
        copy = pickle.loads(pickled)
        assert Sandbox.API_KEY.encode() not in pickled
        assert (type(copy), str(copy)) == (type(error), str(error))
        for fact in ("job_id", "request_id", "action", "events", "__notes__"):
            assert getattr(copy, fact, None) == getattr(error, fact, None)
        if response := getattr(error, "response", None):
            assert copy.response.status_code == response.status_code
        assert str(pickle.loads(pickle.dumps(copy))) == str(error)
        names.append(type(error).__name__)
    expected = "JobFailed InsufficientCredits RemoteProtocolError WaitTimeout JobCanceled"
    assert names == expected.split()
