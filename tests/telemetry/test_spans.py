"""The spans of a call, and what a search finds them by."""

import math
from collections import Counter

import httpx
import pytest
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.trace import SpanKind, StatusCode

import sume_transport
from sume_transport.testing import faults, isolated

from ..support import AUTH, FOX, MUSIC, VIDEO, http, job_id


@pytest.fixture
def instrumentor():
    instrumentor = HTTPXClientInstrumentor()
    yield instrumentor
    if instrumentor.is_instrumented_by_opentelemetry:
        instrumentor.uninstrument()


def named(spans, name):
    return [span for span in spans.get_finished_spans() if span.name == name]


def events(span, name):
    return [dict(event.attributes) for event in span.events if event.name == name]


def test_one_span_a_call_and_one_for_each_attempt(sandbox, url, caller, spans):
    sandbox.play(faults.drop_reply(), faults.error("rate_limited", retry_after=7))
    info = caller.submit().extensions["sume"]
    *attempts, call = spans.get_finished_spans()

    assert (call.name, call.kind) == ("sume.submit", SpanKind.INTERNAL)
    assert call.status.status_code is StatusCode.UNSET
    for fact in ("request_id", "job_id", "idempotency_key", "attempts", "replayed"):
        assert call.attributes[f"sume.{fact}"] == getattr(info, fact)
    first, second = events(call, "sume.wait")
    assert first["sume.wait.reason"] == "RemoteProtocolError"
    assert (second["sume.wait.reason"], second["sume.wait.seconds"] >= 6.9) == (
        "rate_limited",
        True,
    )

    def each(attribute):
        return [attempt.attributes.get(attribute) for attempt in attempts]

    assert each("error.type") == ["RemoteProtocolError", "429", None]
    assert each("http.response.status_code") == [None, 429, 200]
    assert each("http.request.resend_count") == [None, 1, 2]
    assert each("url.full") == [url + VIDEO] * 3
    assert each("server.port") == [http.URL(url).port] * 3
    for attempt, request in zip(attempts, sandbox.submits, strict=True):
        assert (attempt.name, attempt.kind) == ("POST", SpanKind.CLIENT)
        assert attempt.parent.span_id == call.context.span_id
        assert f"{attempt.context.span_id:016x}" in request.headers["traceparent"]


@pytest.mark.parametrize("raise_on", ["job", "any", "never"])
@pytest.mark.parametrize("failure", ["402", "job", "network"])
def test_a_failure_is_one_exception_event_raised_or_not(sandbox, caller, spans, raise_on, failure):
    sandbox.fail_next("quota", at_once=True)
    sandbox.balance_usd = 0 if failure == "402" else None
    sandbox.outage(faults.drop_request() if failure == "network" else None)
    try:
        caller.submit(raise_on=raise_on)
    except (sume_transport.SumeError, http.HTTPError):
        assert raise_on != "never" or failure == "network"
    (call,) = named(spans, "sume.submit")
    assert call.status.status_code is StatusCode.ERROR
    assert call.attributes.get("sume.error.action") == (
        "retry_later" if failure == "network" else "top_up"
    )
    assert [len(events(span, "exception")) for span in spans.get_finished_spans()].count(1) == 1


def test_run_is_the_parent_of_its_calls_and_alone_reports_the_failure(sandbox, caller, spans):
    sandbox.fail_next("internal")
    with pytest.raises(sume_transport.JobFailed) as raised:
        caller.run()
    *inner, run = spans.get_finished_spans()
    calls = [span for span in inner if span.kind is SpanKind.INTERNAL]
    assert [span.name for span in calls] == ["sume.submit", "sume.status", "sume.events"]
    assert {span.parent.span_id for span in calls} == {run.context.span_id}
    assert (run.name, run.attributes["sume.request_id"]) == ("sume.run", raised.value.request_id)
    assert [event["exception.type"] for event in events(run, "exception")] == [
        "sume_transport.JobFailed"
    ]
    assert not any(events(span, "exception") for span in inner)


def test_every_span_of_one_failure_gives_the_same_next_step(sandbox, caller, spans):
    sandbox.job_seconds = 10
    sandbox.fail_next("queue")
    with pytest.raises(sume_transport.JobFailed):
        caller.run(resubmits=0)
    actions = {span.attributes.get("sume.error.action") for span in spans.get_finished_spans()}
    assert actions == {None, "retry_later"}


@pytest.mark.parametrize(("path", "action"), [(VIDEO, "retry_later"), (MUSIC, "poll_first")])
def test_a_network_error_has_a_next_step_too(sandbox, caller, spans, path, action):
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        caller.submit(path, max_attempts=1)
    assert spans.get_finished_spans()[-1].attributes["sume.error.action"] == action


def test_polls_waits_and_takeovers_link_to_the_submit(sandbox, caller, spans):
    sandbox.play(faults.drop_reply())
    with pytest.raises(http.TransportError):
        caller.submit(max_attempts=1)
    job = job_id(caller.submit())
    caller.get(f"/v1/jobs/{job}/status")
    caller.wait(job)
    lost, rerun = named(spans, "sume.submit")
    assert [link.context.span_id for link in rerun.links] == [lost.context.span_id]
    assert events(rerun, "sume.takeover")[0]["sume.idempotency_key"] == sandbox.ledger[0].key
    for span in (*named(spans, "sume.status"), *named(spans, "sume.wait")):
        assert [link.context.span_id for link in span.links] == [rerun.context.span_id]


def test_a_result_asked_for_too_early_is_no_error(sandbox, caller, spans):
    sandbox.job_seconds = 100
    caller.get(f"/v1/jobs/{job_id(caller.submit())}/result")
    assert named(spans, "sume.result")[0].status.status_code is StatusCode.UNSET


def operations(spans):
    """The name that each INTERNAL span has, by the span's own."""
    internal = [span for span in spans.get_finished_spans() if span.kind is SpanKind.INTERNAL]
    return {(span.name, span.attributes.get("sume.operation")) for span in internal}


def test_every_span_of_a_named_job_has_its_name(sandbox, caller, deliver, spans, tmp_path, portal):
    sandbox.job_seconds = 10
    job = caller.run(operation="acme/order-1")
    deliver(job.id)
    if portal:
        portal.call(sume_transport.download_async, caller.client, job, tmp_path / "fox.mp4")
    else:
        sume_transport.download(caller.client, job, tmp_path / "fox.mp4")

    calls = ("run", "submit", "status", "webhook", "download_file", "download")
    assert operations(spans) == {(f"sume.{call}", "acme/order-1") for call in calls}


@pytest.mark.parametrize("portal", [None])
@pytest.mark.parametrize("seen_by", ["wait", "status"])
def test_a_search_for_an_order_finds_its_failure_in_another_process(
    sandbox, caller, spans, journal_path, seen_by
):
    sandbox.job_seconds = math.inf
    sandbox.fail_next("validation")
    job = job_id(caller.submit(operation="order-1"))
    sandbox.finish()
    with isolated(journal_path), pytest.raises(sume_transport.JobFailed):
        caller.wait(job) if seen_by == "wait" else caller.get(f"/v1/jobs/{job}/status")

    assert {operation for _, operation in operations(spans)} == {"order-1"}
    assert named(spans, f"sume.{seen_by}")[0].status.status_code is StatusCode.ERROR


@pytest.mark.parametrize("portal", [None])
def test_a_submit_that_never_gets_a_key_has_its_name(connect_in_real_time, spans, journal_path):
    journal_path.write_text("my notes")
    with pytest.raises(sume_transport.JournalError), sume_transport.operation("acme"):
        connect_in_real_time(tracer_provider=spans.provider).run(operation="order-1")
    assert operations(spans) == {("sume.run", "acme/order-1"), ("sume.submit", "acme/order-1")}


@pytest.mark.parametrize("portal", [None])
def test_a_submit_from_on_status_is_no_part_of_the_run(caller, spans):
    job = caller.run(operation="order-1", on_status=lambda _: caller.submit(json={"prompt": "hen"}))
    assert ("sume.submit", None) in operations(spans)
    assert named(spans, "sume.run")[0].attributes["gen_ai.response.id"] == job.id


@pytest.mark.parametrize("portal", [None])
@pytest.mark.parametrize("call", ["run", "submit"])
def test_one_span_of_a_job_has_the_gen_ai_attributes_and_none_the_prompt(
    sandbox, caller, spans, call
):
    sandbox.job_seconds = 10
    getattr(caller, call)(json={"model": "kling-4", "prompt": "a private fox"})
    caller.wait(sandbox.ledger[0].id)

    (span,) = [span for span in spans.get_finished_spans() if "gen_ai" in span.to_json()]
    assert span.name == f"sume.{call}"
    assert {name: text for name, text in span.attributes.items() if "gen_ai" in name} == {
        "gen_ai.operation.name": "generate_content",
        "gen_ai.provider.name": "sume",
        "gen_ai.request.model": "kling-4",
        "gen_ai.response.model": "kling-4",
        "gen_ai.response.id": sandbox.ledger[0].id,
    }
    assert not any("private" in span.to_json() for span in spans.get_finished_spans())


@pytest.mark.parametrize("order", ["ours first", "theirs first", "theirs removed", "one client"])
def test_the_httpx_instrumentor_adds_no_second_span(
    sandbox, url, skipping, spans, instrumentor, order
):
    settings = {"base_url": url, "tracer_provider": spans.provider}
    client = httpx.Client(base_url=url, headers=AUTH)
    if order == "ours first":
        sume_transport.install(**settings)
    if order == "one client":
        instrumentor.instrument_client(client, tracer_provider=spans.provider)
    else:
        instrumentor.instrument(tracer_provider=spans.provider)
    if order != "ours first":
        sume_transport.install(**settings)
    if order == "theirs removed":
        instrumentor.uninstrument()
    sandbox.play(faults.drop_reply())
    with client:
        client.post(VIDEO, json=FOX)
        kinds = Counter(span.kind for span in spans.get_finished_spans())
        assert kinds == {SpanKind.INTERNAL: 1, SpanKind.CLIENT: 2}
        assert all("traceparent" in request.headers for request in sandbox.submits)
        assert sandbox.charges == 1

        sume_transport.uninstall()
        spans.clear()
        client.post(VIDEO, json=FOX)
    assert len(spans.get_finished_spans()) == (order != "theirs removed")


@pytest.mark.parametrize("we_trace_too", [False, True])
def test_the_instrumentor_exports_no_link_of_a_transfer(
    url, skipping, spans, instrumentor, we_trace_too
):
    instrumentor.instrument(tracer_provider=spans.provider)
    with httpx.Client(base_url=url, headers=AUTH) as client:
        provider = spans.provider if we_trace_too else None
        sume_transport.enable(client, base_url=url, tracer_provider=provider)
        link = sume_transport.run(client, VIDEO, json=FOX).artifacts[0]["url"]
        file = {"content_type": "image/png", "size_bytes": 6}
        signed = client.post("/v1/files/generate-upload-url", json=file).json()["data"][
            "upload_url"
        ]
        client.get(link).raise_for_status()
        client.put(
            signed, content=b"pixels", headers={"content-type": "image/png"}
        ).raise_for_status()
    exported = "".join(span.to_json() for span in spans.get_finished_spans())
    assert VIDEO in exported
    assert not any(word in exported for word in ("artf_", "asset_", "Signature"))
