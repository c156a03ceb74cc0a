"""Spans on every client library, alone and beside OpenTelemetry's own instrumentors."""

from collections import Counter

import pytest
from opentelemetry import baggage, context
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.instrumentation.urllib import URLLibInstrumentor
from opentelemetry.instrumentation.urllib3 import URLLib3Instrumentor
from opentelemetry.trace import SpanKind, StatusCode

import sume_transport
from sume_transport.testing import faults

from ..support import VIDEO
from .clients import CLIENTS, PNG
from .servers import serving

beside_instrumentors = pytest.mark.parametrize("library", ["requests", "urllib"])


@pytest.fixture
def client(make, url, spans):
    return make(url, tracer_provider=spans.provider)


@pytest.fixture
def instrumentors():
    instrumentors = [RequestsInstrumentor(), URLLibInstrumentor(), URLLib3Instrumentor()]
    yield instrumentors
    for each in instrumentors:
        if each.is_instrumented_by_opentelemetry:
            each.uninstrument()


def transfer_both_ways(client):
    issued = client.ticket(5)
    client.send("PUT", issued["upload_url"], body=b"a fox", headers=PNG, check=True)
    client.get(issued["public_url"], check=True)


def test_one_span_a_call_and_one_for_each_attempt(sandbox, url, client, spans):
    sandbox.play(faults.drop_reply(), faults.error("rate_limited", retry_after=7))
    info = client.submit().info
    *attempts, call = spans.get_finished_spans()

    def each(attribute):
        return [attempt.attributes.get(attribute) for attempt in attempts]

    assert (call.name, call.attributes["sume.job_id"]) == ("sume.submit", info.job_id)
    assert each("http.response.status_code") == [None, 429, 200]
    assert each("network.protocol.version") == [None, "1.1", "1.1"]
    assert each("url.full") == [url + VIDEO] * 3
    for attempt, request in zip(attempts, sandbox.submits, strict=True):
        ids = attempt.context
        assert request.headers["traceparent"].startswith(
            f"00-{ids.trace_id:032x}-{ids.span_id:016x}-"
        )


def test_an_interrupted_attempt_is_no_error(client, spans, raise_once_sent):
    raise_once_sent(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        client.submit()
    for span in spans.get_finished_spans():
        assert span.status.status_code is StatusCode.UNSET
        assert "error.type" not in span.attributes
    assert len(spans.get_finished_spans()) == 2


def test_sume_gets_traceparent_and_nobody_gets_baggage(sandbox, make, url, spans):
    token = context.attach(baggage.set_baggage("customer", "ada"))
    try:
        transfer_both_ways(make(url, tracer_provider=spans.provider))
    finally:
        context.detach(token)
    sent = [{"traceparent", "baggage"} & set(request.headers) for request in sandbox.requests]
    assert sent == [{"traceparent"}, set(), set()]


@beside_instrumentors
@pytest.mark.parametrize("order", ["ours first", "theirs first", "theirs removed"])
@pytest.mark.parametrize("way", ["its own way", "install"])
def test_the_instrumentors_add_no_second_span(
    sandbox, url, skipping, spans, instrumentors, library, order, way
):
    def attach():
        if way == "install":  # on a client that is already there
            sume_transport.install(base_url=url, tracer_provider=spans.provider)
            return earlier
        return CLIENTS[library](url, {"tracer_provider": spans.provider})

    earlier = CLIENTS[library](url, None)
    client = attach() if order == "ours first" else None
    for each in instrumentors:
        each.instrument(tracer_provider=spans.provider)
    client = client or attach()
    for each in instrumentors if order == "theirs removed" else ():
        each.uninstrument()
    sandbox.play(faults.drop_reply())

    client.submit()

    kinds = Counter(span.kind for span in spans.get_finished_spans())
    assert kinds == {SpanKind.INTERNAL: 1, SpanKind.CLIENT: 2}
    assert all("traceparent" in request.headers for request in sandbox.submits)
    assert sandbox.charges == 1

    spans.clear()
    with serving(lambda request: request.reply(200)) as other:
        client.get(other, headers={"authorization": "theirs"})
    assert len(spans.get_finished_spans()) == (order != "theirs removed")
    client.close()


@beside_instrumentors
@pytest.mark.parametrize("we_trace_too", [False, True])
def test_the_instrumentors_export_no_link(sandbox, url, make, spans, instrumentors, we_trace_too):
    for each in instrumentors:
        each.instrument(tracer_provider=spans.provider)
    client = make(url, tracer_provider=spans.provider if we_trace_too else None)
    transfer_both_ways(client)
    with serving(lambda request: request.reply(200)) as store:
        sandbox.play(faults.reply(302, "", {"location": f"{store}/asset_1?Signature=1"}), on="any")
        client.get("/v1/assets/1/content", check=True)
    exported = "".join(span.to_json() for span in spans.get_finished_spans())
    assert "/v1/files/generate-upload-url" in exported
    assert not any(word in exported for word in ("asset_", "Signature"))
