"""Logfire, Datadog, Sentry and Langfuse, each with its real SDK and the set-up that the docs give.

Each SDK runs in a process of its own, with its own telemetry off, and exports to a server of the
test's on loopback. So these show what a backend is sent, and not how it draws that.
"""

import json
import os
import re
from typing import NamedTuple

import msgpack
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from sume_transport.testing import Sandbox, faults

from ..redaction.test_tracers import assert_no_secret, exported  # noqa: F401
from ..support import ROOT

pytestmark = [
    pytest.mark.plain_python,
    pytest.mark.skipif(
        not os.environ.get("SUME_TEST_BACKENDS"), reason="`make backends` runs these"
    ),
]

WORK = """
import os, httpx, sume_transport

SUME = os.environ["SUME_API_BASE_URL"]
auth = {"Authorization": f"Bearer {os.environ['SUME_API_KEY']}"}
client = sume_transport.enable(httpx.Client(base_url=SUME, headers=auth))
link = sume_transport.upload(client, b"a photo")
body = {"model": "kling-4", "prompt": "a private fox", "image_url": link}
try:
    sume_transport.run(client, "/v1/video-router/generate", json=body, operation="order-1")
except sume_transport.JobFailed as error:
    failure = error
    print("request", failure.request_id)
job = sume_transport.run(client, "/v1/video-router/generate", json=body, operation="order-2")
sume_transport.download(client, job, os.environ["VIDEO_FILE"])
"""


class Span(NamedTuple):
    name: str
    attributes: dict
    failed: bool


def set_up_of(backend):
    """The code that the manual gives."""
    page = (ROOT / "docs/observability.md").read_text()
    return re.search(rf"### {backend}\n.*?```\w+\n(.*?)```", page, re.DOTALL)[1]


def otlp_spans(posts):
    spans = []
    for body in (body for path, body in posts if path.rstrip("/").endswith("/v1/traces")):
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                attributes = {each.key: each.value.string_value for each in span.attributes}
                if attributes.get("logfire.span_type") != "pending_span":
                    failed = span.status.code == Status.STATUS_CODE_ERROR
                    spans.append(Span(span.name, attributes, failed))
    return spans


def datadog_spans(posts):
    payloads = [msgpack.unpackb(body) for path, body in posts if path == "/v0.4/traces"]
    spans = [span for payload in payloads for trace in payload for span in trace]
    return [Span(span["resource"], span["meta"], bool(span.get("error"))) for span in spans]


@pytest.fixture
def shows_the_failure(sandbox, exported):  # noqa: F811
    """Runs a job that fails after a retry, and one that completes. Returns the spans."""
    sandbox.poll_after, sandbox.job_seconds = 0, 0.1
    sandbox.play(faults.error("rate_limited", retry_after=0))
    sandbox.fail_next("auth")  # a word that scrubbers look for

    def shows_the_failure(*parts, decode=otlp_spans):
        sent, printed = exported(*parts)
        spans = decode(exported.posts)
        (run,) = [span for span in spans if span.name == "sume.run" and span.failed]
        assert run.attributes["sume.request_id"] == re.search(r"request (req_\w+)", printed)[1]
        assert run.attributes["sume.error.action"] == "fix_auth"
        assert run.attributes["sume.operation"] == "order-1"
        assert run.attributes["gen_ai.request.model"] == "kling-4"
        assert "OpenTelemetry's" not in printed  # our warning of an SDK's fault
        assert_no_secret(sent)
        assert Sandbox.API_KEY not in sent
        assert "private" not in str(spans)
        assert sandbox.charges == 1
        return spans

    return shows_the_failure


def attempts(spans):
    """Ours, and any that another instrumentor has added."""
    return [span for span in spans if {"http.method", "http.request.method"} & set(span.attributes)]


def test_logfire(sandbox, shows_the_failure):
    spans = shows_the_failure(set_up_of("Logfire"), "logfire.instrument_httpx()", WORK)
    assert len(attempts(spans)) == len(sandbox.requests)


@pytest.mark.parametrize("adds_its_own", [True, False])
def test_datadog(sandbox, scripts, shows_the_failure, adds_its_own):
    scripts.environment |= dict(re.findall(r"(DD_\w+)=(\w+)", set_up_of("Datadog")))
    scripts.environment["DD_TRACE_API_VERSION"] = "v0.4"  # whose spans are plain maps
    if not adds_its_own:
        scripts.environment["DD_PATCH_MODULES"] = "httpx:false,sqlite3:false"
    spans = shows_the_failure("import ddtrace.auto", WORK, decode=datadog_spans)

    ours = [span for span in spans if "component" not in span.attributes]
    assert len(attempts(ours)) == len(sandbox.requests)
    theirs = {span.attributes.get("component") for span in spans} - {None}
    assert theirs == ({"httpx", "sqlite"} if adds_its_own else set())


def test_sentry(sandbox, scripts, exported, shows_the_failure):  # noqa: F811
    backend = scripts.environment["BACKEND"]
    scripts.environment["SENTRY_DSN"] = backend.replace("//", "//public@") + "/1"
    scripts.environment["SENTRY_SPOTLIGHT"] = "false"
    spans = shows_the_failure(set_up_of("Sentry"), WORK, "sentry_sdk.capture_exception(failure)")
    assert len(attempts(spans)) == len(sandbox.requests)

    (envelope,) = [body for _, body in exported.posts if b'"exception"' in body]
    tags = json.loads(envelope.splitlines()[2])["tags"]
    (run,) = [span for span in spans if span.name == "sume.run" and span.failed]
    assert tags["sume.request_id"] == run.attributes["sume.request_id"]


@pytest.mark.parametrize("is_set_up", [True, False])
def test_langfuse(sandbox, scripts, shows_the_failure, is_set_up):
    scripts.environment |= {
        "LANGFUSE_BASE_URL": scripts.environment["BACKEND"],
        "LANGFUSE_PUBLIC_KEY": "pretend",
        "LANGFUSE_SECRET_KEY": "pretend",
    }
    if is_set_up:
        spans = shows_the_failure(set_up_of("Langfuse"), WORK)
        assert len(attempts(spans)) == len(sandbox.requests)
    else:
        spans = shows_the_failure("import langfuse; langfuse.Langfuse()", WORK)
        assert [span.name for span in spans] == ["sume.run"] * 2
