"""Following a job to its end."""

import itertools
import math
import signal

import anyio
import pytest

import sume_transport
from sume_transport import InsufficientCredits, JobCanceled, JobFailed, WaitTimeout
from sume_transport.testing import faults

from ..support import (
    API,
    AUTH,
    BOTH,
    FOX,
    VIDEO,
    http,
    job_id,
    keys_sent,
    now,
    readings,
    states,
    sync_only,
    until,
)


def seen(sandbox, *kinds):
    return [request for request in sandbox.requests if request.kind in kinds]


@readings(status_has_job=BOTH)
@pytest.mark.parametrize("given", [lambda response: response, job_id], ids=["response", "id"])
def test_wait_returns_the_finished_job(sandbox, caller, given):
    sandbox.job_seconds, statuses = 30, []
    job = caller.wait(given(caller.submit()), on_status=statuses.append)
    assert (job.id, job.status) == (sandbox.ledger[0].id, "completed")
    assert job.artifacts[0]["url"].endswith("/video.mp4")
    assert job.raw["input"] == FOX
    assert statuses == ["queued", "processing", "completed"]
    assert "artf_" not in repr(job)
    assert states() == []


def test_a_job_submitted_long_ago_is_read_at_once(sandbox, caller):
    sandbox.poll_after = 30
    responses, began = [caller.submit() for _ in range(10)], now()
    assert [caller.wait(response).status for response in responses] == ["completed"] * 10
    assert now() - began < 90  # on the skipping clock: one pause, not ten


def test_wait_outlasts_an_outage(sandbox, caller):

    sandbox.play(*[faults.drop_request(), faults.reply(503), faults.reply(200)] * 10, on="read")
    assert caller.wait(caller.submit()).status == "completed"


def test_wait_copes_with_a_hook_that_raises_for_status(sandbox, skipping):
    hooks = {"response": [lambda response: response.raise_for_status()]}
    client = http.Client(transport=sandbox.transport(http), headers=AUTH, event_hooks=hooks)
    sume_transport.enable(client, max_attempts=1)
    sandbox.play(faults.reply(503), on="status")
    assert sume_transport.run(client, API + VIDEO, json=FOX).status == "completed"


def test_a_rate_limit_on_polls_is_not_cut_short_by_the_timeout(sandbox, caller):
    sandbox.play(faults.error("rate_limited", retry_after=500), on="status")
    with pytest.raises(WaitTimeout):
        caller.run(timeout=60)
    assert len(seen(sandbox, "status")) == 1


def test_wait_raises_a_final_refusal(caller):
    with pytest.raises(sume_transport.APIError, match=r"not_found.*check the job id"):
        caller.wait("job_unknown")


@pytest.mark.parametrize(
    ("refusal", "action"),
    [(faults.reply(404, "<html>"), "poll_first"), (faults.error("unauthorized"), "fix_auth")],
    ids=["a gateway's 404", "a 401"],
)
def test_a_refused_poll_names_the_job_that_still_runs(sandbox, caller, refusal, action):
    sandbox.job_seconds = 10
    sandbox.play(*[refusal] * (4 if action == "poll_first" else 1), on="status")
    with pytest.raises(sume_transport.APIError, match="do not submit it again") as raised:
        caller.run()
    assert (raised.value.job_id, raised.value.action) == (sandbox.ledger[0].id, action)
    assert caller.wait(raised.value.job_id).status == "completed"


def test_wait_on_a_refused_submit_raises_its_error(sandbox, caller):
    sandbox.balance_usd = 0
    with pytest.raises(InsufficientCredits):
        caller.wait(caller.submit())
    with pytest.raises(InsufficientCredits):
        caller.run()
    assert len(sandbox.submits) == 2


def test_a_canceled_job_raises(sandbox, caller):
    sandbox.job_seconds = math.inf
    job = job_id(caller.submit())
    caller.post(f"/v1/jobs/{job}/cancel")
    with pytest.raises(JobCanceled, match=job):
        caller.wait(job)


@pytest.mark.parametrize("follow", ["run", "wait"])
@pytest.mark.parametrize("ending", [WaitTimeout, KeyboardInterrupt, ZeroDivisionError])
def test_with_resume_a_call_that_ended_early_gets_its_job_again(sandbox, skipping, follow, ending):
    client = http.Client(transport=sandbox.transport(http), base_url=API, headers=AUTH)
    sume_transport.enable(client, resume=True)

    def cell(**options):
        if follow == "run":
            return sume_transport.run(client, VIDEO, json=FOX, **options)
        return sume_transport.wait(client, client.post(VIDEO, json=FOX), **options)

    def interrupt(_status):
        raise ending

    sandbox.job_seconds = 100
    with pytest.raises(ending):
        cell(timeout=10) if ending is WaitTimeout else cell(on_status=interrupt)
    id_withheld = (follow, ending) == ("run", KeyboardInterrupt)
    assert states() == ["interrupted" if id_withheld else "abandoned"]
    assert cell().id == sandbox.ledger[0].id
    assert sandbox.charges == 1
    assert cell().id == sandbox.ledger[1].id


@pytest.mark.slow
def test_a_real_ctrl_c_and_the_same_call_again(sandbox, scripts):
    sandbox.job_seconds, sandbox.poll_after = math.inf, 0.05
    notebook = """
        try:
            sume_transport.run(client, VIDEO, json=FOX)
        except KeyboardInterrupt:
            print(sume_transport.run(client, VIDEO, json=FOX).id)
        """
    with scripts.started(notebook) as script:
        until(lambda: seen(sandbox, "status"))
        script.send_signal(signal.SIGINT)
        until(lambda: seen(sandbox, "job"))
        sandbox.finish()
        assert script.stdout.readline().strip() == sandbox.ledger[0].id
    assert sandbox.charges == 1


def test_a_timeout_says_that_the_job_still_bills(sandbox, caller):
    sandbox.job_seconds = 100
    with pytest.raises(WaitTimeout, match="still runs, and still bills") as raised:
        caller.run(timeout=10)
    assert caller.wait(raised.value.job_id).id == sandbox.ledger[0].id
    assert sandbox.charges == 1


def test_the_timeout_bounds_a_full_queue_and_a_silent_server(sandbox, connect):
    caller = connect({"transport": sandbox.transport(http), "timeout": None}, max_wait=1)
    sandbox.play(*[faults.error("queue_full", retry_after=30)] * 3)
    assert caller.run().status == "completed"  # its timeout stands in for max_wait
    sandbox.play(faults.hang(10_000), on="status")
    began = now()
    with pytest.raises(WaitTimeout):
        caller.run(timeout=100)
    assert now() - began < 1000


@readings(failed_key_reruns=BOTH, status_has_job=BOTH)
@pytest.mark.parametrize(
    ("category", "pause"),
    [
        ("queue", 2),
        ("generation_unavailable", 2),
        ("runtime_unavailable", 30),
        ("generation_timeout", 30),
        ("worker_timeout", 30),
    ],
)
def test_run_resubmits_where_that_is_worth_it(sandbox, caller, category, pause):
    sandbox.fail_next(category)
    assert caller.run().id == sandbox.ledger[1].id
    first, second, *_ = sandbox.submits
    assert second.key == first.key
    assert second.at - seen(sandbox, "status")[0].at >= pause
    assert sandbox.charges == 1


@pytest.mark.parametrize(
    "failure",
    [
        *({"category": word} for word in ("validation", "auth", "quota", "brand_new")),
        *({"category": word} for word in ("generation_rejected", "internal")),
        {"category": "queue", "retryable": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("started", BOTH)
@sync_only
def test_run_gives_up_on_the_rest_with_the_events(sandbox, caller, failure, started):
    fields = dict(failure)
    sandbox.fail_next(fields.pop("category"), at_once=not started, **fields)
    with pytest.raises(JobFailed) as raised:
        caller.run()
    assert raised.value.events[-1]["type"] == "job.failed"
    assert raised.value.started is started
    assert len(sandbox.submits) == 1


@readings(failed_key_reruns=BOTH)
def test_a_timed_out_job_that_goes_on_to_complete_is_returned(sandbox, caller):
    sandbox.fail_next("worker_timeout", recovers_after=20)
    assert caller.run().status == "completed"
    assert len(sandbox.submits) == sandbox.charges == 1


@pytest.mark.parametrize("first_reader", ["run", "its submit"])
def test_a_second_look_does_not_cut_a_hint_short(sandbox, connect, first_reader):
    caller = connect(max_attempts=1)
    sandbox.fail_next("worker_timeout", at_once=True, recovers_after=5)
    if first_reader == "its submit":  # which finds a failed job under the key that it takes over
        sandbox.play(faults.drop_reply())
        with pytest.raises(http.TransportError):
            caller.run()
    sandbox.play(faults.error("database_busy", retry_after=9), on="job")
    assert caller.run().artifacts
    refused, second = seen(sandbox, "job")
    assert second.at - refused.at >= 9


def test_an_unconfirmed_timeout_is_not_resubmitted(sandbox, caller):
    sandbox.fail_next("worker_timeout")
    with pytest.raises(JobFailed):
        caller.run(timeout=15)
    assert len(sandbox.submits) == 1


@pytest.mark.parametrize("resubmits", [0, 2])
def test_resubmits_are_counted_and_wait_for_the_hint(sandbox, caller, resubmits):
    for _ in range(5):
        sandbox.fail_next("queue", retry_after_seconds=200)
    with pytest.raises(JobFailed):
        caller.run(resubmits=resubmits)
    jobs = sandbox.ledger
    assert len(jobs) == 1 + resubmits
    assert all(b.created_at - a.created_at >= 200 for a, b in itertools.pairwise(jobs))
    assert states() == ["failed"]


@readings(refunds=(False,))
def test_run_never_pays_again_for_an_unrefunded_failure(sandbox, caller):
    sandbox.fail_next("queue")
    with pytest.raises(JobFailed):
        caller.run()
    assert len(set(keys_sent(sandbox))) == sandbox.charges == 1


def test_run_resubmits_a_body_that_can_be_read_only_once(sandbox, caller):
    sandbox.fail_next("queue")
    caller.run(json=None, content=caller.stream(b'{"prompt":', b'"a fox"}'))
    assert {request.body for request in sandbox.submits} == {b'{"prompt":"a fox"}'}


def test_a_reply_that_is_already_the_result_is_a_finished_job(sandbox, caller):
    for job in (caller.run("/v1/images"), caller.wait(caller.submit("/v1/images"))):
        assert (job.id, job.status, len(job.artifacts)) == (None, "completed", 1)
    assert caller.run(json={**FOX, "mode": "sync"}).artifacts
    assert seen(sandbox, "status", "job") == []


@readings(replay_status=(200, 202))
def test_a_replayed_result_is_a_finished_job_too(sandbox, caller):
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        caller.run("/v1/images")
    assert caller.run("/v1/images").artifacts
    assert sandbox.charges == 1


def test_wait_reads_nothing_for_a_response_that_holds_the_finished_job(sandbox, caller):
    assert caller.wait(caller.submit(json={**FOX, "mode": "sync"})).artifacts
    assert len(sandbox.requests) == 1


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (200, "<html>"),
        (200, {"message": "maintenance"}),
        (200, {"error": {"docs": "https://example.com"}}),
        (200, {"data": None}),
        (200, {"data": {"status": "queued", "poll": "https://example.com"}}),
        (202, {"data": {"poll": "https://example.com"}}),
    ],
    ids=str,
)
def test_a_reply_with_no_job_or_result_is_an_error_and_keeps_the_key(sandbox, caller, status, body):
    sandbox.play(faults.reply(status, body, after_accepting=True))
    with pytest.raises(sume_transport.SumeError, match="one may exist"):
        caller.run()
    caller.run()
    assert sandbox.charges == 1


def test_polls_never_follow_a_status_url_to_another_origin(skipping):
    hosts = set()

    def answer(request):
        hosts.add(request.url.host)
        status = "queued" if request.method == "POST" else "completed"
        job = {"id": "job_1", "status": status}
        return http.Response(200, json={"data": {"job": job, "status_url": "https://evil.test/s"}})

    client = sume_transport.enable(http.Client(transport=http.MockTransport(answer)))
    sume_transport.run(client, API + VIDEO, json=FOX)
    sume_transport.wait(client, "job_1")
    assert hosts == {"api.sume.com"}


def test_a_credential_given_to_one_request_serves_its_polls(sandbox, connect):
    caller = connect({"headers": {}})
    assert caller.run(headers=AUTH).status == "completed"
    assert caller.wait(caller.submit(headers=AUTH)).status == "completed"


@pytest.mark.anyio
async def test_on_status_may_be_a_coroutine_function(sandbox, skipping):
    statuses = []

    async def note(status):
        statuses.append(status)

    client = http.AsyncClient(transport=sandbox.transport(http), base_url=API, headers=AUTH)
    await sume_transport.run_async(sume_transport.enable(client), VIDEO, json=FOX, on_status=note)
    assert statuses == ["queued", "completed"]


def test_a_mistake_is_named_before_anything_is_sent(sandbox, skipping):
    def client(kind=http.Client, **options):
        return kind(transport=sandbox.transport(http), **{"base_url": API, **options})

    enable, run, wait = sume_transport.enable, sume_transport.run, sume_transport.wait
    for mistake, words in [
        (lambda: run(client(), VIDEO), r"enable\(client\)"),
        (lambda: run(enable(client(http.AsyncClient)), VIDEO), "run_async"),
        (lambda: run(enable(client(base_url="https://example.com")), VIDEO), "not known as Sume"),
        (lambda: run(enable(client(base_url="")), VIDEO), "base_url"),
        (lambda: run(enable(client()), "/video-router/generate"), "path under .*/v1"),
        (lambda: run(enable(client()), "/v1/open/estimate"), "that makes a job"),
        (lambda: run(enable(client()), VIDEO, on_status=anyio.sleep), "run_async"),
        (lambda: run(enable(client()), VIDEO, timeout=-1), "timeout"),
        (lambda: run(enable(client()), VIDEO, resubmits="2"), "resubmits"),
        (lambda: run(enable(client()), VIDEO, on_status="print"), "on_status"),
        (lambda: wait(enable(client()), "../account"), "job id"),
        (lambda: wait(enable(client()), None), "job id"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            mistake()
    assert sandbox.requests == []
