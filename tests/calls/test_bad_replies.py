"""Whatever a server sends is handed on, and never crashes us."""

import contextlib
import json
import math
import os
from datetime import UTC, datetime
from email.utils import format_datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sume_transport
from sume_transport._sume.replies import parse_retry_after
from sume_transport.testing import faults, isolated

from ..support import API, FOX, VIDEO, http, job_id, states

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("SUME_TEST_EXAMPLES", 100)),
)

FIELDS = """data error job jobs id status sume_status request_id job_id code message details
    category stage retryable retry_after_seconds public_reason next_action usage usd
    usage_summary final captured_usd_cents result artifacts events type created_at errors
    path upload upload_url url idempotency_hit generation_limits queue_capacity_remaining
    accepted_generation_jobs_limit next_poll_after_seconds started_at not_sent""".split()
WORDS = """job_1 failed completed queued canceled job.failed job.started queue worker_timeout
    rate_limited queue_full idempotency_conflict job_failed job_not_completed retry_later
    1e400 NaN provider_submission_failed 1_0""".split()

values = st.recursive(
    st.sampled_from([*WORDS, None, True, False, 0, 1, 10**400, "\ud800"]) | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner),
    max_leaves=6,
)


def shaped(**known):
    """Objects that have Sume's shape often enough to get past the first check."""
    others = st.dictionaries(st.sampled_from(FIELDS), values, max_size=3)
    return st.builds(lambda a, b: a | b, st.fixed_dictionaries(known), others)


words = st.sampled_from(WORDS)
jobs = shaped(id=st.just("job_1"), status=st.sampled_from(WORDS[1:5]), error=shaped(category=words))
bodies = (
    values
    | shaped(data=shaped(job=jobs))
    | shaped(error=shaped(code=words, details=shaped(job=jobs, job_id=words)))
)
HEADERS = "retry-after date ratelimit-limit ratelimit-remaining ratelimit-reset x-sume-poll-after"
header_values = st.sampled_from(["0", "1", "1e400", "-1", "nan", "9" * 400, "²"]) | st.text(
    max_size=9
)
replies = st.tuples(
    st.sampled_from([200, 200, 202, 204, 301, 400, 402, 409, 429, 502, 503]),
    st.dictionaries(st.sampled_from([*HEADERS.split(), "x-sume-request-id"]), header_values),
    bodies,
)


def client_that_hears(script):
    def answer(_request):
        status, headers, body = script[len(heard) % len(script)]
        heard.append(status)
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        return http.Response(status, headers=raw, content=json.dumps(body).encode())

    heard = []
    client = http.Client(transport=http.MockTransport(answer), base_url=API)
    return sume_transport.enable(client, max_wait=60, max_attempts=2)


@pytest.mark.slow
@seeded
@given(st.lists(replies, min_size=1, max_size=3))
def test_any_reply_gives_a_response_or_one_of_our_errors(script):
    client = client_that_hears(script)
    reads = ["/v1/jobs", *(f"/v1/jobs/job_1{end}" for end in ("", "/status", "/result", "/events"))]
    calls = [
        *[lambda: client.post(VIDEO, json=FOX).raise_for_status()] * 2,
        *(lambda path=path: client.get(path).raise_for_status() for path in reads),
        lambda: sume_transport.run(client, VIDEO, json=FOX, timeout=5).artifacts,
    ]
    for name in (contextlib.nullcontext(), sume_transport.operation("a", any_body=True)):
        with isolated(), name:
            for call in calls:
                try:
                    call()
                except sume_transport.SumeError as error:
                    assert str(error).isprintable()
                    assert error.report().encode()


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        pytest.param(b"<html>Please sign in</html>", {}, id="html"),
        pytest.param(b"", {}, id="empty"),
        pytest.param(b"[" * 200_000 + b"]" * 200_000, {}, id="nested"),
        pytest.param(b'{"data":' + b"9" * 100_000 + b"}", {}, id="long number"),
        pytest.param(b"\xff\xfe\x00", {"content-type": "application/json"}, id="not text"),
        pytest.param(b'"accepted"', {}, id="a string"),
    ],
)
@pytest.mark.parametrize("status", [202, 400])
def test_an_unreadable_reply_is_handed_on(sandbox, caller, status, body, headers):
    sandbox.play(faults.reply(status, body, headers, after_accepting=status == 202))
    response = caller.submit()
    assert (response.status_code, response.content) == (status, body)
    assert states() == ["unanswered"] * (status == 202)  # the caller has no job id yet
    caller.submit()
    assert sandbox.charges == 1


def test_a_reply_that_is_never_the_gzip_it_claims_fails_as_it_does_in_httpx(sandbox, caller):
    damaged = faults.reply(202, b"plain", {"content-encoding": "gzip"}, after_accepting=True)
    sandbox.play(damaged, damaged)
    with pytest.raises(http.DecodingError):
        caller.submit(max_attempts=2)
    caller.submit()
    assert sandbox.charges == 1


POLL, PICTURE = f"{API}/v1/videos/vid_1", "https://a.example/1.png"


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (200, {"id": "vid_1", "polling_url": "https://a.example/vid_1"}),
        (200, {"data": {"url": POLL}}),
        (201, {"data": {"urls": {"get": POLL}}}),
        (200, {"data": {"status_url": "/videos/vid_1", "input": {"image_url": PICTURE}}}),
        (200, {"status": "ok", "data": {"status_url": POLL, "prompt": "a fox " * 200}}),
        (200, {"status": "completed", "polling_url": POLL}),
        (200, {"status": "pending", "image_url": PICTURE}),
        (200, {"status": "IN_PROGRESS", "data": [{"url": PICTURE}]}),
        (200, {"status": "failed", "image_url": PICTURE}),
        (200, {"data": {"terminal": False, "image_url": PICTURE}}),
        (202, {"id": "vid_1", "status": "pending", "polling_url": POLL}),
    ],
)
def test_unfinished_work_in_a_shape_of_its_own_is_never_completed(sandbox, skipping, status, body):
    client = sume_transport.enable(sandbox.client())
    sandbox.play(*[faults.reply(status, body)] * 2)
    for follow in (
        lambda: sume_transport.run(client, "/v1/videos", json=FOX),
        lambda: sume_transport.wait(client, client.post("/v1/videos", json={})),
    ):
        with pytest.raises(sume_transport.SumeError, match="not know this route's repl") as raised:
            follow()
        assert "support" not in str(raised.value)
    assert len(sandbox.requests) == 2


@pytest.mark.parametrize(
    "body",
    [
        {"created": 1, "data": [{"url": "https://a.example/no-extension"}]},
        {"data": [{"b64_json": "A" * 2000}]},
        {"status": "success", "data": {"url": "https://a.example/v1/files/1.png"}},
        {"status": "COMPLETED", "polling_url": POLL, "image_url": PICTURE},
    ],
)
def test_finished_media_in_a_shape_of_its_own_is_completed(sandbox, skipping, body):
    sandbox.play(faults.reply(200, body))
    job = sume_transport.run(sume_transport.enable(sandbox.client()), "/v1/images", json=FOX)
    assert (job.id, job.status) == (None, "completed")


@pytest.mark.parametrize("missing", [faults.error("not_found"), faults.reply(404, "<html>")])
def test_a_new_job_that_is_not_found_at_first_is_waited_for(sandbox, caller, missing):
    sandbox.job_seconds = 10
    for follow in (
        caller.run,
        lambda: caller.wait(caller.submit()),
        lambda: caller.wait(job_id(caller.submit())),
    ):
        sandbox.play(missing, on="status")
        assert follow().status == "completed"
    assert sandbox.charges == 3


def test_a_job_that_stays_missing_is_given_up_and_a_mistyped_id_at_once(sandbox, caller):
    sandbox.job_seconds = 10
    gone = job_id(caller.submit())
    sandbox.forget_job(gone)
    for wanted, polls in ((gone, 4), ("job_mistyped", 1), ("job_mistyped", 1)):
        sandbox.requests.clear()
        with pytest.raises(sume_transport.APIError, match="check the job id"):
            caller.wait(wanted)
        assert len(sandbox.requests) == polls


@pytest.mark.parametrize(("path", "once_ended"), [(VIDEO, 200), ("/v1/images", 202)])
def test_a_recovered_job_answers_202_while_it_runs(sandbox, caller, path, once_ended):
    sandbox.job_seconds = math.inf
    order = {"json": {**FOX, "mode": "async"}, "operation": "order-1"}
    caller.submit(path, **order)

    assert caller.submit(path, **order).status_code == 202
    sandbox.finish()
    assert caller.submit(path, **order).status_code == once_ended
    assert len(sandbox.submits) == sandbox.charges == 1


def test_a_deeply_nested_request_is_sent(sandbox, caller):
    assert caller.post(VIDEO, content=b"[" * 200_000 + b"]" * 200_000).status_code == 202


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("30", 30),
        ("0.493", 0.493),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 37),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 37),
        ("Sun Nov  6 08:49:37 1994", 37),
        ("Sun, 06 Nov 1994 08:48:00 GMT", 0),
        *((senseless, None) for senseless in ("NaN", "-1", "inf", "", "soon", "²")),
    ],
)
def test_retry_after_counts_from_the_date_header(value, seconds):
    assert parse_retry_after(value, "Sun, 06 Nov 1994 08:49:00 GMT", now=2e9) == seconds


date_like = st.lists(
    st.sampled_from(
        ["Sun,", "06", "Nov", "1994", "99999", "0", "08:49:37", "25:61", "GMT", "+9999"]
    )
    | st.text(max_size=3),
    max_size=7,
).map(" ".join)


@pytest.mark.slow
@seeded
@given(st.text() | date_like | st.floats().map(str), st.none() | date_like)
def test_retry_after_never_raises_and_is_never_negative(value, date):
    seconds = parse_retry_after(value, date, now=2e9)
    assert seconds is None or 0 <= seconds < math.inf


@seeded
@given(st.integers(0, 4 * 10**9), st.integers(0, 10**8))
def test_retry_after_reads_any_true_date_exactly(sent, seconds):
    date, until = (
        format_datetime(datetime.fromtimestamp(t, UTC), True) for t in (sent, sent + seconds)
    )
    assert parse_retry_after(until, date, now=0) == parse_retry_after(until, None, sent) == seconds
